//! Snapshots, forks and rolling back.

use super::harness::{FINGERPRINT, Harness, attempt, changed, on_host, run};
use crate::storage::open_snapshot;
use crate::{Error, Workspace};

const TREE: &str = "mkdir -p src/deep gone turned; echo a | tee src/a src/deep/b gone/c turned/d file kept; ln -s kept link; touch .env";
/// It comes after the commit, so that git cannot show it.
const SECRET: &str = "echo TOKEN=HUSH-1234 > .env";
const WORK: &str = "echo more >> src/a; rm -r gone turned file; echo t > turned; mkdir file; echo f > file/f; chmod 750 src/deep
    ln -sf /etc/passwd link; mkdir -p locked/empty; echo l > locked/l; chmod 555 locked; touch -d @1000000000.5 src/a";
const LOOK: &str = "stat -c %y src/a; git status --short";

fn project(harness: &Harness) -> std::path::PathBuf {
    let work = harness.repository("work", TREE);
    on_host(&work, SECRET);
    work
}

fn look() -> String {
    format!("{LOOK}; {FINGERPRINT} | grep -v .git/index")
}

pub(super) async fn a_fork_has_the_workspace_and_shares_no_later_write(harness: &Harness) {
    let work = project(harness);
    let parent = harness.copy_of(&work).await;
    run(&*parent, WORK).await;
    let fork = parent.fork().await.unwrap();
    assert_ne!(fork.id(), parent.id());
    assert_eq!(run(&*fork, &look()).await, run(&*parent, &look()).await);
    assert_eq!(changed(&*fork).await, changed(&*parent).await);

    run(&*parent, "echo parent > src/a; touch only").await;
    run(&*fork, "test ! -e only; test ! -e .env; chmod 755 locked; echo fork >> src/a").await;
    assert_eq!(run(&*parent, "cat src/a").await, "parent\n");
    parent.destroy().await.unwrap();
    fork.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(
        on_host(&work, "cat src/a file/f .env; test ! -e gone"),
        "a\nmore\nfork\nf\nTOKEN=HUSH-1234\n"
    );
}

pub(super) async fn restoring_undoes_all_that_came_after(harness: &Harness) {
    let sandbox = harness.copy_of(&project(harness)).await;
    let start = sandbox.snapshot().await.unwrap();
    let at_start = run(&*sandbox, &look()).await;
    run(&*sandbox, WORK).await;
    let middle = sandbox.snapshot().await.unwrap();
    let at_middle = run(&*sandbox, &look()).await;
    let wreck = "git add -A; git commit -qm later; rm locked/l || chmod 0 locked; mv src moved; ln -s /tmp src; rm -rf .git kept; mkdir gone kept; touch .env gone/x";
    for (snapshot, expected) in [(&middle, &at_middle), (&start, &at_start), (&middle, &at_middle)]
    {
        attempt(&*sandbox, wreck).await;
        sandbox.restore(snapshot).await.unwrap();
        assert_eq!(run(&*sandbox, &look()).await, *expected);
    }
    sandbox.restore(&start).await.unwrap();
    assert_eq!(changed(&*sandbox).await, [""; 0]);
    assert!(matches!(harness.empty().await.restore(&start).await, Err(Error::Invalid { .. })));
}

pub(super) async fn a_saved_snapshot_stands_alone_and_has_no_secret(harness: &Harness) {
    let work = project(harness);
    let file = harness.directory("saved", "").join("s.tar");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, WORK).await;
    let snapshot = sandbox.snapshot().await.unwrap();
    let seen = run(&*sandbox, &look()).await;
    sandbox.destroy().await.unwrap();
    snapshot.save(&file).await.unwrap();
    assert_eq!(
        on_host(file.parent().unwrap(), "grep -ac HUSH s.tar || :; tar -xOf s.tar layer/src/a"),
        "0\na\nmore\n"
    );

    on_host(&work, "echo later > kept");
    assert_eq!(run(&*harness.on(Workspace::from_snapshot(&snapshot)).await, &look()).await, seen);
    let restored = harness.on(Workspace::from_snapshot(&open_snapshot(&file).await.unwrap())).await;
    assert_eq!(run(&*restored, &look()).await, seen);
    run(&*restored, "chmod 755 locked; git add -A; git commit -qm second").await;
    let fork = restored.fork().await.unwrap();
    drop(restored);
    fork.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(
        on_host(&work, "cat src/a .env; echo x > .env; git status --short"),
        "a\nmore\nTOKEN=HUSH-1234\n M .env\n M kept\n"
    );
}

pub(super) async fn a_fork_keeps_the_conflicts_and_hides_what_its_policy_hides(harness: &Harness) {
    let work = harness.directory("work", "echo a | tee a private");
    let parent = harness.copy_of(&work).await;
    run(&*parent, "echo sandbox | tee a private").await;
    on_host(&work, "echo user > a");
    let fork = parent.fork().await.unwrap();
    let applied = fork.changes().await.unwrap().apply_to(&work).await;
    let Err(Error::Conflict { paths }) = applied else { panic!("{applied:?}") };
    assert_eq!((paths, on_host(&work, "cat a")), (vec!["a".into()], "user\n".into()));

    let stricter = Workspace::from_snapshot(&parent.snapshot().await.unwrap()).hide("private");
    assert_eq!(run(&*harness.on(stricter).await, "ls").await, "a\n");
}

pub(super) async fn every_mode_but_read_write_can_be_forked(harness: &Harness) {
    let work = harness.repository("work", "echo a > a");
    let url = format!("file://{}", work.display());
    for (workspace, expected) in [
        (Workspace::empty(), "b\n"),
        (Workspace::git(url), "a\nb\n"),
        (Workspace::read_only(&work), "a\n"),
    ] {
        let parent = harness.on(workspace).await;
        attempt(&*parent, "echo b >> a").await;
        let snapshot = parent.snapshot().await.unwrap();
        let fork = parent.fork().await.unwrap();
        parent.destroy().await.unwrap();
        attempt(&*fork, "echo c >> a").await;
        fork.restore(&snapshot).await.unwrap();
        assert_eq!(run(&*fork, "cat a").await, expected);
    }
    let refusal = harness.on(Workspace::read_write(&work)).await.fork().await.unwrap_err();
    assert!(refusal.to_string().contains("use copy-on-write"), "{refusal}");
}
