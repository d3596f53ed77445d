//! The store of saved work.

use std::sync::Arc;
use std::time::Duration;

use cofferdam::audit::MemorySink;
use cofferdam::storage::{SavedWork, WorkState, WorkStore};
use cofferdam::{ByteSize, ProcessBackend, SandboxBuilder, Tier, Workspace};
use tempfile::{TempDir, tempdir};

use crate::support::{assert_has, builder, on_host, run};

const FORTNIGHT: Duration = Duration::from_secs(14 * 24 * 3600);

struct Project {
    root: TempDir,
    store: WorkStore,
}

impl Project {
    fn new(setup: &str) -> Self {
        let root = tempdir().unwrap();
        on_host(root.path(), &format!("mkdir work; cd work; {setup}"));
        Self { store: WorkStore::open(root.path().join("store")).unwrap(), root }
    }

    fn directory(&self) -> std::path::PathBuf {
        self.root.path().join("work")
    }

    async fn save(&self, builder: SandboxBuilder, script: &str) -> SavedWork {
        let builder = builder.workspace(Workspace::copy_on_write(self.directory()));
        let sandbox = builder.save_work_in(&self.store).create().await.unwrap();
        run(&*sandbox, script).await;
        sandbox.destroy().await.unwrap();
        self.store.find(sandbox.id()).await.unwrap().unwrap()
    }
}

#[tokio::test]
async fn pruning_takes_only_what_is_old_and_applied_or_ignored_and_nothing_for_its_size() {
    for backend in [ProcessBackend::new(), ProcessBackend::new().copy_workspace(true)] {
        let project = Project::new("echo built > .gitignore");
        let builder = SandboxBuilder::new(backend);
        let applied = project.save(builder.clone(), "echo a > a").await;
        applied.changes().await.unwrap().apply_to(project.directory()).await.unwrap();
        let waiting = project.save(builder, "echo b > b; head -c 3M /dev/urandom > built").await;
        assert_eq!(project.store.prune(FORTNIGHT, ByteSize::mib(10)).await.unwrap(), [""; 0]);
        assert!(project.store.size().await.unwrap() > ByteSize::mib(3));

        let removed = project.store.prune(FORTNIGHT, ByteSize::bytes(1)).await.unwrap();
        assert_eq!(removed, [format!("the base of {}", project.directory().display())]);
        assert!(project.store.find(applied.id()).await.unwrap().unwrap().can_be_undone());

        let mut removed = project.store.prune(Duration::ZERO, ByteSize::bytes(1)).await.unwrap();
        removed.sort();
        assert_eq!(
            removed,
            [
                format!("the ignored files of {}", waiting.id()),
                format!("the old work {}", applied.id())
            ]
        );
        assert_eq!(on_host(project.store.path(), "find . -size +1M"), "");
        assert_eq!(project.store.prune(Duration::ZERO, ByteSize::bytes(1)).await.unwrap(), [""; 0]);
        waiting.changes().await.unwrap().apply_to(project.directory()).await.unwrap();
        assert_eq!(on_host(&project.directory(), "ls; cat b"), "a\nb\nb\n");

        project.store.prune(Duration::ZERO, ByteSize::mib(10)).await.unwrap();
        assert_eq!(on_host(project.store.path(), "find . ! -type d"), "");
    }
}

/// A copy of our descriptor for this file, such as a child has between its fork and its exec.
fn copy_of_descriptor_for(file: &std::path::Path) -> std::os::fd::OwnedFd {
    use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

    let is_the_file =
        |entry: &std::fs::DirEntry| entry.path().read_link().is_ok_and(|target| target == file);
    let entry = std::fs::read_dir("/proc/self/fd").unwrap().flatten().find(is_the_file).unwrap();
    let number = entry.file_name().to_str().unwrap().parse().unwrap();
    let ourselves = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
    pidfd_getfd(ourselves, number, PidfdGetfdFlags::empty()).unwrap()
}

#[tokio::test]
async fn work_can_be_applied_at_once_though_another_thread_is_starting_a_child() {
    let project = Project::new("echo old > a");
    let builder = builder().workspace(Workspace::copy_on_write(project.directory()));
    let sandbox = builder.save_work_in(&project.store).create().await.unwrap();
    run(&*sandbox, "echo new > a").await;
    let running = project.store.find(sandbox.id()).await.unwrap().unwrap();
    let _in_the_child = copy_of_descriptor_for(&running.location().join("live"));
    assert_has(&running.changes().await.unwrap_err().to_string(), "still running");

    sandbox.destroy().await.unwrap();
    let saved = project.store.find(sandbox.id()).await.unwrap().unwrap();
    saved.changes().await.unwrap().apply_to(project.directory()).await.unwrap();
    assert_eq!(on_host(&project.directory(), "cat a"), "new\n");
}

#[tokio::test]
async fn damaged_work_is_refused_with_its_cause_and_hides_no_other() {
    let project = Project::new("echo old > a");
    let sound = project.save(builder(), "echo sound > b").await;
    for (damage, cause) in [
        ("echo >> state", "checksum"),
        ("truncate -s 20 record", "checksum"),
        ("sed -i '1s/ 1$/ 2/' state", "version 2"),
        ("echo >> $LAYER/index", "checksum"),
        ("echo bad > $LAYER/files/a", "damaged"),
        ("rm $LAYER/files/a; ln -s /etc/passwd $LAYER/files/a", "damaged"),
        ("rm $LAYER/files/a", "damaged"),
        ("rm -r $LAYER", "missing"),
    ] {
        let saved = project.save(builder(), "echo new > a").await;
        on_host(saved.location(), &format!("LAYER=../../layers/{}files; {damage}", saved.id()));
        let saved = project.store.find(saved.id()).await.unwrap().unwrap();
        let applied = async { saved.changes().await?.apply_to(project.directory()).await };
        let refusal = match saved.problem() {
            Some(problem) => problem.to_owned(),
            None => applied.await.unwrap_err().to_string(),
        };
        assert_has(&refusal, cause);
        assert_eq!(on_host(&project.directory(), "ls -A; cat a"), "a\nold\n");
        assert_eq!(project.store.list().await.unwrap().len(), 2);
        saved.remove().await.unwrap();
    }
    assert_eq!(project.store.find(sound.id()).await.unwrap().unwrap().state(), WorkState::Saved);
}

#[tokio::test]
async fn saved_work_is_merged_against_the_base_of_its_start_in_a_renamed_project() {
    let project = Project::new("seq 30 > text");
    let builder = builder().workspace(Workspace::copy_on_write(project.directory()));
    let sandbox = builder.save_work_in(&project.store).create().await.unwrap();
    run(&*sandbox, "sed -i 's/^2$/sandbox/' text; mkdir many; cd many; touch $(seq 2500)").await;
    sandbox.destroy().await.unwrap();
    on_host(project.root.path(), "sed -i 's/^28$/user/' work/text; mv work renamed");

    let saved = project.store.find(sandbox.id()).await.unwrap().unwrap();
    let renamed = saved.directory().unwrap();
    saved
        .changes()
        .await
        .unwrap()
        .apply(renamed, &cofferdam::ApplyOptions::new().merge(true))
        .await
        .unwrap();
    assert_eq!(
        on_host(renamed, "basename $PWD; grep '[a-z]' text; ls many | wc -l"),
        "renamed\nsandbox\nuser\n2500\n"
    );
}

#[tokio::test]
async fn the_landlock_tier_saves_only_what_changed_and_not_what_the_user_removed() {
    let project = Project::new("mkdir build; head -c 2M /dev/urandom > build/out; echo old > a");
    let builder = SandboxBuilder::new(ProcessBackend::new().tier(Tier::Landlock));
    let builder = builder.workspace(Workspace::copy_on_write(project.directory()));
    let sandbox = builder.save_work_in(&project.store).create().await.unwrap();
    run(&*sandbox, "echo new > a").await;
    on_host(&project.directory(), "rm -r build");
    sandbox.destroy().await.unwrap();
    assert!(!sandbox.workspace().parent().unwrap().exists());
    assert_eq!(on_host(project.store.path(), "find . -size +1M | wc -l"), "1\n");
    sandbox.changes().await.unwrap().apply_to(project.directory()).await.unwrap();
    assert_eq!(on_host(&project.directory(), "ls; cat a"), "a\nnew\n");
}

#[tokio::test]
async fn the_trail_of_a_destroy_copies_nothing_a_second_time() {
    let log = Arc::new(MemorySink::new());
    // A step would make a copy of its own, which is not the trail's.
    let builder = builder().step_budget(ByteSize::bytes(0));
    let sandbox = builder.audit(log.clone()).create().await.unwrap();
    run(&*sandbox, "head -c 4M /dev/urandom > a").await;
    sandbox.changes().await.unwrap();
    run(&*sandbox, "echo b > b").await;
    let copied = sandbox.destroy().await.unwrap().bytes_out;
    assert!((ByteSize::mib(4)..ByteSize::mib(5)).contains(&copied), "{copied}");
    assert_eq!(log.records().iter().filter(|record| record.event == "change").count(), 2);
}
