use cofferdam_core::Error;

use super::*;

/// git counts a file as clean only if its index is from a later second.
const CLEAN: &str =
    "git init -q; git add -A; git commit -qm first; touch -d '+2 seconds' .git/index";

#[test]
fn the_base_of_a_clean_file_comes_from_git_and_is_not_copied() {
    for is_pruned in [false, true] {
        let scene = Scene::new(&format!("seq 30 > text; {CLEAN}"));
        scene.sandbox("sed -i 's/^2$/sandbox/' text");
        if is_pruned {
            scene.user("rm -f .git/objects/$(git rev-parse HEAD:text | sed 's|..|&/|')");
        }
        scene.user("sed -i 's/^28$/user/' text");
        assert!(!scene.patch().contains("user"));
        assert_eq!(scene.apply(&ApplyOptions::new().merge(true)).is_ok(), !is_pruned);
    }
}

#[test]
fn a_file_that_git_filters_is_copied_and_not_taken_from_git() {
    let filter = "git init -q; git config filter.up.clean 'tr a-z A-Z'; echo 'text filter=up' > .gitattributes";
    let scene = Scene::new(&format!("{filter}; seq 30 | sed 's/^/line /' > text; {CLEAN}"));
    scene.sandbox("sed -i 's/^line 2$/sandbox/' text");
    scene.user("sed -i 's/^line 28$/user/' text");
    scene.apply(&ApplyOptions::new().merge(true)).unwrap();
    assert_eq!(scene.user("grep -c ^line text; grep -v ^line text"), "28\nsandbox\nuser\n");
}

#[test]
fn an_unknown_base_is_a_conflict_and_the_patch_does_not_undo_the_users_edit() {
    let scene = Scene::new("seq 1000000 > large");
    scene.sandbox("echo sandbox >> large");
    scene.user("sed -i 's/^1$/user/' large");
    assert!(scene.changes().changeset.manifest.notes[0].contains("large"));
    assert!(!scene.patch().contains("-user"));
    assert!(matches!(scene.apply(&ApplyOptions::new().merge(true)), Err(Error::Conflict { .. })));
}

#[test]
fn each_version_of_a_file_is_fetched_once_and_old_versions_do_not_pile_up() {
    let scene = Scene::new("");
    scene.sandbox("echo a > a; echo b > b; ln b c");
    scene.changes();
    scene.changes();
    assert_eq!(scene.fetched.load(Relaxed), 2);
    for round in 0..12 {
        scene.sandbox(&format!("echo {round} > a; truncate -s 20M a"));
        scene.changes();
    }
    assert_eq!(scene.fetched.load(Relaxed), 14);
    assert!(scene.collector.state().spool.length() < 150 << 20);
    scene.apply(&ApplyOptions::new()).unwrap();
    assert_eq!(scene.user(FINGERPRINT), scene.sandbox(FINGERPRINT));
}

#[test]
fn ignored_means_untracked_and_ignored_by_the_rules_of_the_start() {
    let rules = r"printf '\357\273\277*.log\r\n!keep.log\r\nbuild/\r\n' > .gitignore; mkdir sub; echo /local > sub/.gitignore";
    let scene = Scene::new(&format!(
        "{rules}; touch tracked.log; git init -q; git add -f tracked.log; echo private > .git/info/exclude; {CLEAN}"
    ));
    scene.sandbox("mkdir build; echo x | tee a.log keep.log tracked.log build/out sub/local local private hidden forced.log; git add -f forced.log; echo hidden >> .gitignore");
    assert_eq!(scene.changes().changeset.manifest.notes, [""; 0]);
    let listed = scene.changes().changeset.list();
    let ignored: Vec<_> =
        listed.iter().filter(|change| change.is_ignored).map(ToString::to_string).collect();
    assert_eq!(ignored, ["A a.log", "A build/out", "A private", "A sub/local"]);
}

#[test]
fn a_forged_object_brings_no_commit_and_costs_no_file() {
    let scene = Scene::new(&format!("echo a > a; {CLEAN}"));
    scene.sandbox(
        r#"echo honest > a; git commit -qam second; path() { echo .git/objects/$(echo $1 | sed 's|..|&/|'); }
        cp -f $(path $(echo forged | git hash-object -w --stdin)) $(path $(git rev-parse HEAD:a))"#,
    );
    assert!(scene.changes().changeset.manifest.notes[0].contains("no commits are taken"));
    scene.apply(&ApplyOptions::new()).unwrap();
    assert_eq!(scene.user("git fsck --strict; git log --format=%s; cat a"), "first\nhonest\n");
}
