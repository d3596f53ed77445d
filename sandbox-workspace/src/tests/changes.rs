use super::*;

const CLEAN: &str = "git init -q; git add -A; git commit -qm first";

#[test]
fn the_base_of_a_file_outlasts_the_users_edit_and_its_object_in_git() {
    let scene = Scene::new(&format!("seq 30 > text; {CLEAN}"));
    scene.sandbox("sed -i 's/^2$/sandbox/' text");
    scene.user("rm -f .git/objects/$(git rev-parse HEAD:text | sed 's|..|&/|')");
    scene.user("sed -i 's/^28$/user/' text");
    assert!(!scene.patch().contains("user"));
    scene.apply(&ApplyOptions::new().merge(true)).unwrap();
    assert_eq!(scene.user("grep '[a-z]' text"), "sandbox\nuser\n");
}

#[test]
fn a_file_that_git_filters_is_merged_as_the_work_tree_has_it() {
    let filter = "git init -q; git config filter.up.clean 'tr a-z A-Z'; echo 'text filter=up' > .gitattributes";
    let scene = Scene::new(&format!("{filter}; seq 30 | sed 's/^/line /' > text; {CLEAN}"));
    scene.sandbox("sed -i 's/^line 2$/sandbox/' text");
    scene.user("sed -i 's/^line 28$/user/' text");
    scene.apply(&ApplyOptions::new().merge(true)).unwrap();
    assert_eq!(scene.user("grep -c ^line text; grep -v ^line text"), "28\nsandbox\nuser\n");
}

#[test]
fn a_large_file_has_a_base_too_and_the_patch_does_not_undo_the_users_edit() {
    let scene = Scene::new("seq 1000000 > large");
    scene.sandbox("echo sandbox >> large");
    scene.user("sed -i 's/^1$/user/' large");
    assert!(!scene.patch().contains("user"));
    scene.apply(&ApplyOptions::new().merge(true)).unwrap();
    assert_eq!(scene.user("grep '[a-z]' large"), "user\nsandbox\n");
}

#[test]
fn each_version_of_a_file_is_fetched_once_and_old_versions_do_not_pile_up() {
    let scene = Scene::new("");
    scene.sandbox("echo a > a; echo b > b; ln b c");
    scene.changes();
    scene.changes();
    assert_eq!(scene.stand_in.fetched.load(Relaxed), 2);
    for round in 0..12 {
        scene.sandbox(&format!("echo {round} > a; truncate -s 20M a"));
        scene.changes();
    }
    assert_eq!(scene.stand_in.fetched.load(Relaxed), 14);
    let stored = sh(scene.work.store(), "du -s --apparent-size --block-size=1M layers | cut -f1");
    assert!(stored.trim().parse::<u32>().unwrap() < 150, "{stored}");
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
    assert_eq!(scene.changes().changeset.notes, [""; 0]);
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
    assert!(scene.changes().changeset.notes[0].contains("no commits are taken"));
    scene.apply(&ApplyOptions::new()).unwrap();
    assert_eq!(scene.user("git fsck --strict; git log --format=%s; cat a"), "first\nhonest\n");
}
