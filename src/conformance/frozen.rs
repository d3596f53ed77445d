//! What the user does after the start does not show inside.

use super::harness::{FINGERPRINT, Harness, changed, on_host, run};
use crate::storage::WorkStore;
use crate::{ApplyOptions, ByteSize, Error, Workspace};

const TREE: &str = "mkdir src; seq 30 > src/text; echo old | tee src/only-on-main in-place; echo built > .gitignore; echo old > built";

pub(super) async fn nothing_that_the_user_does_after_the_start_shows_inside(harness: &Harness) {
    for (name, mode) in
        [("cow", Workspace::copy_on_write as fn(_) -> _), ("ro", Workspace::read_only)]
    {
        let work = harness.repository(name, TREE);
        on_host(
            &work,
            "git checkout -qb other; git rm -qr src; git commit -qm other; git checkout -q main",
        );
        let look =
            format!("{FINGERPRINT} | grep -v .git/; git log --all --format=%s; git status --short");
        let before = on_host(&work, &look);
        let sandbox = harness.on(mode(work.clone())).await;
        let users_day = "git checkout -q other; git branch -qD main; echo new | tee in-place built added; echo HUSH > .env
            git reflog expire --expire=now --all; git gc -q --prune=now";
        on_host(&work, users_day);
        assert_eq!(run(&*sandbox, &look).await, before, "{name}");
        assert_eq!(changed(&*sandbox).await, [""; 0]);
    }
}

pub(super) async fn a_stash_and_its_pop_on_the_host_cost_the_user_no_edit(harness: &Harness) {
    let work = harness.repository("work", TREE);
    let sandbox = harness.copy_of(&work).await;
    on_host(&work, "sed -i 's/^28$/user/' src/text; git stash -q");
    run(&*sandbox, "sed -i 's/^2$/sandbox/' src/text").await;
    on_host(&work, "git stash pop -q");
    sandbox.changes().await.unwrap().apply(&work, &ApplyOptions::new().merge(true)).await.unwrap();
    assert_eq!(on_host(&work, "grep '[a-z]' src/text"), "sandbox\nuser\n");
}

pub(super) async fn each_sandbox_has_the_directory_as_it_was_at_its_own_start(harness: &Harness) {
    let store = WorkStore::open(harness.directory("store", "")).unwrap();
    let work = harness.directory("work", &format!("{TREE}; touch -d @1000000000.25 in-place"));
    let builder = harness.builder().workspace(Workspace::copy_on_write(&work)).save_work_in(&store);
    let look = format!("{FINGERPRINT}; stat -c %y in-place");
    let mut sandboxes = Vec::new();
    for edit in [
        "true",
        "echo new > in-place; touch -d @1000000000.25 in-place",
        "rm -r src; echo file > src; rm built; mkdir built",
        "rm src; mkdir src; ln -s ../in-place src/link; chmod 700 built",
    ] {
        let expected = on_host(&work, &format!("{edit}; {look}"));
        sandboxes.push((builder.create().await.unwrap(), expected));
    }
    store.prune(std::time::Duration::ZERO, ByteSize::bytes(0)).await.unwrap();
    for (sandbox, expected) in sandboxes {
        assert_eq!(run(&*sandbox, &look).await, expected);
    }
}

pub(super) async fn a_directory_past_the_copy_limit_is_refused_before_it_is_copied(
    harness: &Harness,
) {
    let store = WorkStore::open(harness.directory("store", "")).unwrap();
    let work =
        harness.directory("work", "mkdir data; head -c 3M /dev/urandom > data/set; echo a > a");
    let create = async |workspace: Workspace| {
        let limited = workspace.copy_limit(ByteSize::mib(2));
        harness.builder().save_work_in(&store).workspace(limited).create().await
    };
    // Where the file system has reflinks, nothing is really copied.
    if !on_host(&work, "cp --reflink=always data/set ../probe 2> /dev/null || echo none").is_empty()
    {
        let refusal = create(Workspace::copy_on_write(&work)).await.unwrap_err();
        assert!(
            matches!(&refusal, Error::TooLargeToCopy { largest, .. } if largest[0].0.ends_with("data")),
            "{refusal}"
        );
        assert_eq!(on_host(store.path(), "find . -size +1M"), "");
    }
    let without_data = create(Workspace::copy_on_write(&work).hide("data")).await.unwrap();
    assert_eq!(run(&*without_data, "ls").await, "a\n");
}
