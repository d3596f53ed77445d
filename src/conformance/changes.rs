//! Changes, patches and apply.

use std::path::PathBuf;

use super::harness::{FINGERPRINT, Harness, attempt, changed, on_host, run};
use crate::{ApplyOptions, ByteSize, Error, Limits, Withheld, Workspace};

const BEFORE: &str = r"mkdir -p gone/deep to-file remade; seq 30 > text; printf 'a\0b' > binary; ln -s text link
    for name in mode touched deleted to-dir to-link gone/deep/a to-file/a remade/old remade/same; do echo $name > $name; done";

const EDITS: &str = r#"sed -i 's/^2$/two/; s/^29$/x/' text; seq 9999 | gzip -n >> binary; chmod +x mode; ln -sf binary link
    touch touched; rm deleted; : > empty; printf 'no end' > "odd \" name"; rm -r gone
    rm to-dir; mkdir to-dir; echo a > to-dir/a; rm -r to-file; echo a > to-file; ln -sf text to-link
    rm -r remade; mkdir remade; echo remade/same > remade/same"#;

pub(super) async fn apply_and_the_patch_both_reproduce_the_tree(harness: &Harness) {
    let work = harness.directory("work", BEFORE);
    let twin = harness.directory("twin", BEFORE);
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, EDITS).await;
    let expected = [
        "M binary",
        "D deleted",
        "A empty",
        "D gone/deep/a",
        "M link",
        "M mode",
        "A odd \" name",
        "D remade/old",
        "M text",
        "D to-dir",
        "A to-dir/a",
        "A to-file",
        "D to-file/a",
        "M to-link",
    ];
    assert_eq!(changed(&*sandbox).await, expected);
    sandbox.changes().await.unwrap().save_patch(twin.with_file_name("patch")).await.unwrap();
    on_host(&twin, "git apply ../patch");
    assert_eq!(on_host(&twin, FINGERPRINT), run(&*sandbox, FINGERPRINT).await);

    // A patch cannot say these.
    run(&*sandbox, "mkdir -p new/empty; chmod 750 remade; chmod 600 text").await;
    let changes = sandbox.changes().await.unwrap();
    let inside = run(&*sandbox, FINGERPRINT).await;
    sandbox.destroy().await.unwrap();
    for _ in 0..2 {
        changes.apply_to(&work).await.unwrap();
        assert_eq!(on_host(&work, FINGERPRINT), inside);
    }
}

pub(super) async fn looking_and_touching_change_nothing(harness: &Harness) {
    let work = harness.repository("work", "mkdir d; echo a > d/a; echo b > b");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "touch -d 2001-01-01 d/a; cp b c; mv c b; touch x; rm x; git status").await;
    on_host(&work, "echo own > own; git add own");
    assert_eq!(changed(&*sandbox).await, [""; 0]);
}

pub(super) async fn a_directory_that_was_there_before_can_be_renamed(harness: &Harness) {
    let setup = "mkdir -p src/deep one two; echo a > src/a; echo b > src/deep/b; echo 1 > one/n; echo 2 > two/n; chmod 750 src/deep";
    let work = harness.repository("work", setup);
    let sandbox = harness.copy_of(&work).await;
    // Unlike mv, git has no way out if rename(2) fails.
    run(&*sandbox, "git mv src lib; git mv one spare; git mv two one; git mv spare two").await;
    let mut listed = changed(&*sandbox).await;
    listed.retain(|change| !change.contains(".git/"));
    assert_eq!(
        listed,
        ["A lib/a", "A lib/deep/b", "M one/n", "D src/a", "D src/deep/b", "M two/n"]
    );
    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(
        on_host(&work, "ls; cat one/n; stat -c %a lib/deep; git diff"),
        "lib\none\ntwo\n2\n750\n"
    );
}

pub(super) async fn a_conflict_is_named_and_changes_nothing(harness: &Harness) {
    for (name, users_edit) in [
        ("edited", "echo user > both"),
        ("removed", "rm both"),
        ("replaced", "echo user > n; mv n both"),
    ] {
        for is_before_collecting in [true, false] {
            let work = harness.directory(
                &format!("{name}-{is_before_collecting}"),
                "echo start | tee both other",
            );
            let sandbox = harness.copy_of(&work).await;
            run(&*sandbox, "echo sandbox | tee both other added").await;
            on_host(&work, if is_before_collecting { users_edit } else { "" });
            let changes = sandbox.changes().await.unwrap();
            on_host(&work, if is_before_collecting { "" } else { users_edit });

            let before = on_host(&work, FINGERPRINT);
            let paths = conflicts(changes.apply_to(&work).await);
            assert_eq!(
                (paths, on_host(&work, FINGERPRINT)),
                (vec![PathBuf::from("both")], before),
                "{name}"
            );
            let patch = String::from_utf8(changes.patch().await.unwrap()).unwrap();
            assert_eq!(patch.matches("+sandbox\n").count(), 3);
        }
    }
}

pub(super) async fn the_users_other_edits_are_no_conflict_and_survive(harness: &Harness) {
    let work = harness.directory("work", "mkdir d; touch theirs ours d/old");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "echo sandbox > ours; rm -r d").await;
    on_host(&work, "echo user | tee theirs new d/new");
    assert_eq!(changed(&*sandbox).await, ["D d/old", "M ours"]);
    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, "cat ours theirs new d/*"), "sandbox\nuser\nuser\nuser\n");
}

pub(super) async fn a_live_sandbox_can_apply_again(harness: &Harness) {
    let work = harness.directory("work", "echo 0 | tee a b");
    let sandbox = harness.copy_of(&work).await;
    for script in ["echo 1 > a; rm b; mkdir d; touch d/new", "echo 2 > a; echo back > b", "rm -r d"]
    {
        run(&*sandbox, script).await;
        let inside = run(&*sandbox, FINGERPRINT).await;
        sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
        assert_eq!(on_host(&work, FINGERPRINT), inside, "{script}");
        assert_eq!(changed(&*sandbox).await, [""; 0]);
    }
}

pub(super) async fn apply_follows_no_link_and_drops_set_id_bits(harness: &Harness) {
    let outside = harness.directory("outside", "echo planted > key");
    let work = harness.directory("work", "mkdir d; touch d/key; ln -s ../outside was-link");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "rm -r d was-link; ln -s ../outside d; mkdir was-link; echo new > was-link/key; : > tool; chmod 6755 tool; mkfifo pipe").await;
    let changes = sandbox.changes().await.unwrap();
    assert!(!String::from_utf8(changes.patch().await.unwrap()).unwrap().contains("planted"));
    assert_eq!(
        changes.withheld().map(|change| change.withheld).collect::<Vec<_>>(),
        [Some(Withheld::SpecialFile)]
    );
    changes.apply_to(&work).await.unwrap();
    assert_eq!(
        on_host(&work, "readlink d; cat was-link/key; stat -c %a tool"),
        "../outside\nnew\n755\n"
    );
    assert_eq!(on_host(&outside, "ls -A; cat key"), "key\nplanted\n");
}

pub(super) async fn gits_hooks_and_configuration_are_applied_only_on_request(harness: &Harness) {
    let work = harness.repository("work", "mkdir -p .git/hooks; touch a");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "echo b > a; git commit -qam second; echo : > .git/hooks/pre-push; git config core.pager evil").await;
    let changes = sandbox.changes().await.unwrap();
    assert_eq!(
        changes.withheld().map(ToString::to_string).collect::<Vec<_>>(),
        ["M .git/config", "A .git/hooks/pre-push"]
    );
    let look = "git log -1 --format=%s; git config core.pager || :; cat .git/hooks/pre-push 2>/dev/null || :";
    changes.apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, look), "second\n");
    changes.apply(&work, &ApplyOptions::new().include_git_control_files(true)).await.unwrap();
    assert_eq!(on_host(&work, look), "second\nevil\n:\n");
}

pub(super) async fn all_of_an_empty_workspace_is_a_change(harness: &Harness) {
    let sandbox = harness.empty().await;
    let out = harness.directory("out", "");
    run(&*sandbox, "mkdir -p a b; echo c > a/c; touch ${TMPDIR:-/tmp}/x ~/x").await;
    assert_eq!(changed(&*sandbox).await, ["A a/c", "A b/"]);
    sandbox.changes().await.unwrap().apply_to(&out).await.unwrap();
    assert_eq!(on_host(&out, FINGERPRINT), run(&*sandbox, FINGERPRINT).await);
}

/// The paths in conflict.
fn conflicts<T: std::fmt::Debug>(result: crate::Result<T>) -> Vec<PathBuf> {
    let Err(Error::Conflict { paths }) = result else { panic!("no conflict: {result:?}") };
    paths
}

pub(super) async fn edits_of_one_file_are_merged_and_the_patch_holds_only_the_sandboxs(
    harness: &Harness,
) {
    let dirty = harness.repository("dirty", "touch text");
    on_host(&dirty, "seq 30 > text");
    let merging = ApplyOptions::new();
    for work in [
        harness.directory("plain", "seq 30 > text"),
        harness.repository("clean", "seq 30 > text"),
        dirty,
    ] {
        let sandbox = harness.copy_of(&work).await;
        run(&*sandbox, "sed -i 's/^2$/sandbox/' text").await;
        on_host(&work, "sed -i 's/^28$/user/' text");
        let changes = sandbox.changes().await.unwrap();
        let patch = String::from_utf8(changes.patch().await.unwrap()).unwrap();
        assert!(patch.ends_with("@@ -1,5 +1,5 @@\n 1\n-2\n+sandbox\n 3\n 4\n 5\n"), "{patch}");

        let whole_files = ApplyOptions::new().merge(false);
        assert_eq!(conflicts(changes.apply(&work, &whole_files).await), [PathBuf::from("text")]);
        assert_eq!(changes.apply(&work, &merging).await.unwrap().merged, [PathBuf::from("text")]);
        assert_eq!(
            on_host(&work, "grep -n '[a-z]' text; wc -l < text"),
            "2:sandbox\n28:user\n30\n"
        );

        run(&*sandbox, "sed -i 's/^15$/sandbox/' text").await;
        on_host(&work, "sed -i 's/^15$/user/' text");
        let overlapping = sandbox.changes().await.unwrap().apply(&work, &merging).await;
        assert_eq!(conflicts(overlapping), [PathBuf::from("text")]);
    }
}

pub(super) async fn a_file_in_a_directory_that_the_user_has_replaced_is_a_conflict(
    harness: &Harness,
) {
    let work = harness
        .directory("work", "mkdir config prod; seq 30 > config/app.toml; seq 31 > prod/app.toml");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "sed -i 's/^2$/sandbox/' config/app.toml").await;
    let before = on_host(&work, &format!("mv config old; mv prod config; {FINGERPRINT}"));
    for merges in [false, true] {
        let applied =
            sandbox.changes().await.unwrap().apply(&work, &ApplyOptions::new().merge(merges)).await;
        assert_eq!(conflicts(applied), [PathBuf::from("config/app.toml")]);
    }
    assert_eq!(on_host(&work, FINGERPRINT), before);
}

pub(super) async fn an_ignored_file_never_conflicts(harness: &Harness) {
    let work = harness.repository("work", "echo '*.pyc' > .gitignore; echo old > calc.py");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "mkdir cache; echo sandbox | tee calc.py cache/calc.pyc cache/own.pyc").await;
    on_host(&work, "mkdir cache; echo user > cache/calc.pyc");
    let changes = sandbox.changes().await.unwrap();
    changes.apply(&work, &ApplyOptions::new()).await.unwrap();
    assert_eq!(on_host(&work, "cat calc.py cache/*"), "sandbox\nuser\n");
    let applied = changes.apply(&work, &ApplyOptions::new().include_ignored(true)).await.unwrap();
    assert_eq!(applied.kept, [PathBuf::from("cache/calc.pyc")]);
    assert_eq!(on_host(&work, "cat cache/*"), "user\nsandbox\n");
}

pub(super) async fn changes_without_the_ignored_files_lose_nothing(harness: &Harness) {
    let work = harness.repository("work", "echo built > .gitignore; echo old > text");
    let sandbox = harness.copy_of(&work).await;
    run(
        &*sandbox,
        "echo new > text; mkdir built; for n in $(seq 300); do echo $n > built/$n; done",
    )
    .await;
    let changes = sandbox.changes_without_ignored().await.unwrap();
    assert_eq!(changes.iter().filter(|change| change.is_ignored).count(), 300);
    changes.apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, "ls; cat text"), "text\nnew\n");

    run(&*sandbox, "git add --force built/7").await;
    sandbox.changes_without_ignored().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, "cat built/*"), "7\n");

    // A backend may have copied them after all.
    let with_ignored = ApplyOptions::new().include_ignored(true);
    if let Err(error) = changes.apply(&work, &with_ignored).await {
        assert!(error.to_string().contains("without the files that git ignores"), "{error}");
        sandbox.changes().await.unwrap().apply(&work, &with_ignored).await.unwrap();
    }
    assert_eq!(on_host(&work, "cat built/* | sort -n"), on_host(&work, "seq 300"));
}

pub(super) async fn what_only_the_user_has_removed_is_no_change(harness: &Harness) {
    let work = harness.directory("work", "mkdir -p build/deep; touch build/deep/out a");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "echo new > a").await;
    on_host(&work, "rm -r build");
    assert_eq!(changed(&*sandbox).await, ["M a"]);
    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, "ls"), "a\n");
}

pub(super) async fn links_holes_and_depth_cost_no_other_work(harness: &Harness) {
    let out = harness.directory("out", "");
    let builder = harness.builder().limits(Limits::new().with_disk(ByteSize::mib(10)));
    let sandbox = builder.workspace(Workspace::copy_on_write(&out)).create().await.unwrap();
    let script = "echo kept > small; head -c 3M /dev/urandom > link-0; for n in $(seq 9); do ln link-0 link-$n; done
        for n in $(seq 40); do echo $n > hole-$n; truncate -s 9M hole-$n; done";
    run(&*sandbox, script).await;
    let sum = run(&*sandbox, "cksum < link-0").await;
    // A tree that cannot be measured counts as a full disk, so the command may be ended for it.
    attempt(&*sandbox, "mkdir -p $(printf 'd/%.0s' $(seq 300))").await;

    let changes = sandbox.changes().await.unwrap();
    let withheld =
        |reason| changes.withheld().filter(|change| change.withheld == Some(reason)).count();
    assert_eq!(withheld(Withheld::TooDeep), 1);
    assert!((1..30).contains(&withheld(Withheld::TooLarge)), "{changes:?}");
    changes.apply_to(&out).await.unwrap();
    let kept: usize = on_host(&out, "ls | wc -l").trim().parse().unwrap();
    assert_eq!(kept + withheld(Withheld::TooLarge), 51);
    assert_eq!(on_host(&out, "cat small; stat -c %s hole-* | uniq"), "kept\n9437184\n");
    assert_eq!(on_host(&out, "for n in 0 9; do cksum < link-$n; done"), sum.repeat(2));
}

pub(super) async fn a_patch_applies_in_a_sha_256_repository_and_in_a_subdirectory(
    harness: &Harness,
) {
    let setup = r"git init -q --object-format=sha256; mkdir sub; printf 'a\0' > sub/binary; echo a > sub/text";
    for (name, inside, way_down) in [("top", "", "sub"), ("below", "sub", ".")] {
        let work = harness.directory(name, setup).join(inside);
        let patch = harness.directory("patches", "").join(name);
        let sandbox = harness.copy_of(&work).await;
        run(&*sandbox, &format!("cd {way_down}; echo b >> binary; echo b >> text")).await;
        sandbox.changes().await.unwrap().save_patch(&patch).await.unwrap();
        let look = format!("git apply {patch:?}; cd {way_down}; cat binary text");
        assert_eq!(on_host(&work, &look), "a\0b\na\nb\n");
    }
}
