//! The user's newer files and commits, on their way into a sandbox.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::harness::{FINGERPRINT, Harness, changed, on_host, run, until};
use crate::{ApplyOptions, Error, Sandbox, SyncOptions, Synced, Workspace};

const TREE: &str = "seq 30 > text; echo old | tee other gone; echo built > .gitignore";

async fn sync(sandbox: &dyn Sandbox) -> Synced {
    sandbox.sync(&SyncOptions::new()).await.unwrap()
}

pub(super) async fn a_sync_merges_the_users_files_and_they_are_no_change_of_the_sandboxs(
    harness: &Harness,
) {
    let work = harness.repository("work", TREE);
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "sed -i 's/^2$/sandbox/' text").await;
    let users_day = "rm gone; git commit -qam second; sed -i 's/^28$/user/' text; mkdir new; echo new | tee new/a built; echo HUSH > .env";
    on_host(&work, users_day);

    let synced = sync(&*sandbox).await;
    assert_eq!(synced.files, ["gone", "new/a", "text"].map(PathBuf::from));
    assert_eq!((synced.merged, synced.branches), (vec!["text".into()], vec!["main".into()]));
    let look = "grep '[a-z]' text; git log --format=%s; git status --short --ignored";
    assert_eq!(run(&*sandbox, look).await, "sandbox\nuser\nsecond\nfirst\n M text\n?? new/\n");
    assert_eq!(changed(&*sandbox).await, ["M text"]);
    assert!(sync(&*sandbox).await.is_empty());
    let with_ignored = sandbox.sync(&SyncOptions::new().include_ignored(true)).await.unwrap();
    assert_eq!(with_ignored.files, [PathBuf::from("built")]);

    run(&*sandbox, "echo sandbox > .env").await;
    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, "grep '[a-z]' text; cat .env"), "sandbox\nuser\nHUSH\n");
}

pub(super) async fn a_conflict_in_a_sync_names_its_files_and_changes_nothing(harness: &Harness) {
    let work = harness.repository("work", TREE);
    let sandbox = harness.copy_of(&work).await;
    let before =
        run(&*sandbox, &format!("echo sandbox | tee other gone > /dev/null; {FINGERPRINT}")).await;
    on_host(&work, "echo user | tee other text; rm gone; git commit -qam second");
    let refusal = sandbox.sync(&SyncOptions::new()).await;
    let Err(Error::SyncConflict { paths }) = refusal else { panic!("{refusal:?}") };
    assert_eq!(paths, ["gone", "other"].map(PathBuf::from));
    assert_eq!(run(&*sandbox, FINGERPRINT).await, before);

    run(&*sandbox, "git checkout -q other; rm gone").await;
    sync(&*sandbox).await;
    assert_eq!(run(&*sandbox, "cat other text; git status --short").await, "user\nuser\n");
}

pub(super) async fn a_branch_that_both_sides_have_moved_arrives_ready_for_a_rebase(
    harness: &Harness,
) {
    let work = harness.repository("work", TREE);
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "sed -i 's/^2$/sandbox/' text; git commit -qam sandbox").await;
    on_host(&work, "sed -i 's/^28$/user/' text; git commit -qam user");
    let synced = sync(&*sandbox).await;
    assert!(
        synced.files.is_empty() && synced.notes[0].contains("git rebase host/main"),
        "{synced:?}"
    );

    run(&*sandbox, "git rebase -q host/main").await;
    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(
        on_host(&work, "git status --short; git log --format=%s; git branch"),
        "sandbox\nuser\nfirst\n* main\n"
    );
}

pub(super) async fn the_files_that_wait_for_a_rebase_are_named(harness: &Harness) {
    let work = harness.repository("work", TREE);
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "echo sandbox > other; git commit -qam sandbox").await;
    on_host(&work, "echo user >> text; git commit -qam user; mv gone text");
    for _ in 0..2 {
        let synced = sync(&*sandbox).await;
        assert!(synced.notes.last().is_some_and(|note| note.ends_with("gone, text")), "{synced:?}");
    }
    assert_eq!(run(&*sandbox, "cat gone").await, "old\n");
}

pub(super) async fn going_back_keeps_what_was_synced_and_takes_back_what_was_applied(
    harness: &Harness,
) {
    let work = harness.directory("work", TREE);
    let sandbox = harness.copy_of(&work).await;
    let start = sandbox.snapshot().await.unwrap();
    run(&*sandbox, "echo sandbox > applied").await;
    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    on_host(&work, "echo user | tee synced other");
    sync(&*sandbox).await;

    sandbox.restore(&start).await.unwrap();
    assert_eq!(changed(&*sandbox).await, ["D applied"]);
    sandbox.changes().await.unwrap().apply(&work, &ApplyOptions::new()).await.unwrap();
    assert_eq!(on_host(&work, "cat synced other; test ! -e applied"), "user\nuser\n");
    assert_eq!(sync(&*sandbox).await.files, ["other", "synced"].map(PathBuf::from));
}

pub(super) async fn a_sandbox_is_kept_in_sync_past_a_conflict_until_it_ends(harness: &Harness) {
    let work = harness.directory("work", TREE);
    let sandbox = harness.copy_of(&work).await;
    let conflicts = AtomicU32::new(0);
    let count = || conflicts.load(Relaxed);
    let options = SyncOptions::new();
    let watching = sandbox.keep_in_sync(&options, |synced| {
        conflicts.fetch_add(synced.is_err().into(), Relaxed);
    });
    let working = async {
        on_host(&work, "echo user > ../draft; mv ../draft other");
        until(async || sandbox.read("other").await.unwrap() == b"user\n").await;
        run(&*sandbox, "echo sandbox > text").await;
        on_host(&work, "echo user > ../draft; mv ../draft text");
        until(async || count() > 0).await;
        run(&*sandbox, "seq 30 > draft; mv draft text").await;
        until(async || sandbox.read("text").await.unwrap() == b"user\n").await;
        sandbox.stop().await.unwrap();
    };
    tokio::join!(watching, working).0.unwrap();
    assert_eq!(count(), 1);
}

pub(super) async fn only_a_copy_on_write_workspace_is_synced(harness: &Harness) {
    let work = harness.directory("work", TREE);
    for (workspace, cause) in [
        (Workspace::empty(), "did not start on a directory"),
        (Workspace::read_only(&work), "read-only"),
        (Workspace::read_write(&work), "needs no sync"),
    ] {
        let refusal = harness.on(workspace).await.sync(&SyncOptions::new()).await.unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
}
