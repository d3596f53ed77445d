//! What earlier releases have stored still opens. The samples must never change.

use cofferdam::storage::{ArtifactStore, VolumeStore, WorkState, WorkStore, open_snapshot};
use cofferdam::{Access, ApplyOptions, ByteSize, Workspace};

use crate::support::{builder, on_host, run};

#[tokio::test]
async fn version_1_of_a_snapshot_a_volume_and_a_set_of_artifacts_opens() {
    let directory = tempfile::tempdir().unwrap();
    on_host(directory.path(), "mkdir -p cache/data build/files; echo a > build/files/a");
    for (path, content) in [
        ("snapshot", &include_bytes!("samples/snapshot-v1.tar")[..]),
        ("cache/volume.json", include_bytes!("samples/volume-v1.json")),
        ("build/manifest.json", include_bytes!("samples/artifacts-v1.json")),
    ] {
        std::fs::write(directory.path().join(path), content).unwrap();
    }
    let snapshot = open_snapshot(directory.path().join("snapshot")).await.unwrap();
    let sandbox = builder().workspace(Workspace::from_snapshot(&snapshot)).create().await.unwrap();
    assert_eq!(run(&*sandbox, "ls -A; cat link d/edited").await, "d\nkept\nlink\nkept\nnew\n");
    assert_eq!(
        sandbox.changed_files().await.unwrap().iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["M d/edited", "D gone", "A link"]
    );
    assert_eq!(sandbox.hidden(), [std::path::PathBuf::from(".env")]);

    let volume = VolumeStore::open(directory.path()).unwrap().get("cache").unwrap();
    assert_eq!(volume.size_limit().unwrap(), ByteSize::gib(1));
    let access =
        ["builder", "reviewer", "tester", "other"].map(|agent| volume.access(agent).unwrap());
    assert_eq!(access, [Some(Access::Write), Some(Access::Read), Some(Access::Write), None]);
    assert_eq!(
        ArtifactStore::open(directory.path()).unwrap().verify("build").await.unwrap().task,
        "task-1"
    );
}

/// The sample holds a project and a store with three pieces of work: one that was applied, one with a
/// commit, and one whose application was killed before it had sealed the work.
#[tokio::test]
async fn version_1_of_saved_work_can_be_applied_merged_and_undone() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("sample"), include_bytes!("samples/work-v1.tar")).unwrap();
    on_host(directory.path(), "tar -xf sample");
    let project = directory.path().join("project");
    let store = WorkStore::open(directory.path().join("store")).unwrap();
    let [killed, committed, applied] = &store.list().await.unwrap()[..] else {
        panic!("the store does not hold three pieces of work")
    };
    let states = [killed, committed, applied].map(|work| work.state());
    assert_eq!(states, [WorkState::Saved, WorkState::Saved, WorkState::Applied]);

    on_host(&project, "sed -i 's/^28$/user/' text");
    let merging = ApplyOptions::new().include_ignored(true);
    committed.changes().await.unwrap().apply(&project, &merging).await.unwrap();
    assert_eq!(
        on_host(&project, "grep '[a-z]' link; git log -1 --format=%s"),
        "sandbox\nuser\nAdd a file\n"
    );

    killed
        .changes()
        .await
        .unwrap()
        .apply(&project, &ApplyOptions::new().include_ignored(true))
        .await
        .unwrap();
    applied.undo(&project, &ApplyOptions::new()).await.unwrap();
    assert_eq!(
        on_host(&project, "git fsck; cat left applied built; test ! -e gone"),
        "unsealed\nold\nb\n"
    );
}
