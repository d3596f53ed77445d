//! The spare that a process backend keeps for its next sandbox, and removal that is deferred.

use std::fs;
use std::path::Path;
use std::time::Duration;

use cofferdam::backend::Spec;
use cofferdam::storage::WorkStore;
use cofferdam::{Backend, ProcessBackend, Result, Sandbox, SandboxBuilder, Workspace, async_trait};
use rustix::process::{Pid, Resource, Rlimit, Signal, geteuid, kill_process, setrlimit};
use tempfile::tempdir;

use crate::process::{cgroups_of, is_empty, marked_process, on_host_with, status_field};
use crate::support::{eventually, on_host, run, run_again, runs_as};

/// Runs a test where no other test starts a supervisor or mounts anything.
fn alone(test: &str, variables: &[(&'static str, &Path)]) {
    let wrapper: &[&str] =
        if geteuid().is_root() { &["unshare", "-m"] } else { &["unshare", "-c", "-m"] };
    run_again(test, wrapper, variables.iter().copied());
}

fn guests_started_by(parent: i32) -> Vec<i32> {
    let line = format!("\nPPid:\t{parent}\n");
    let is_child = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains(&line))
    };
    on_host_with("cofferdam-guest").into_iter().filter(is_child).collect()
}

/// The supervisors that this process has started, and that still run.
fn supervisors() -> Vec<i32> {
    guests_started_by(std::process::id() as i32)
}

async fn supervisor_of(sandbox: &dyn Sandbox) -> i32 {
    let parent = |pid| status_field(pid, "PPid:").parse().unwrap();
    parent(parent(marked_process(sandbox).await.1))
}

/// Makes one sandbox, and returns its supervisor once that has ended.
async fn use_once(builder: &SandboxBuilder) -> i32 {
    let sandbox = builder.create().await.unwrap();
    let supervisor = supervisor_of(&*sandbox).await;
    let marks = "/tmp/mark /dev/shm/mark ~/mark mark";
    run(&*sandbox, &format!("for it in {marks}; do test ! -e $it; touch $it; done")).await;
    sandbox.destroy().await.unwrap();
    eventually("its supervisor ends", || !supervisors().contains(&supervisor)).await;
    supervisor
}

/// Returns the spare's supervisor. A short pause lets the backend put the spare in its place.
async fn the_spare() -> i32 {
    eventually("there is one spare", || supervisors().len() == 1).await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    supervisors()[0]
}

async fn with_a_spare() -> (SandboxBuilder, i32) {
    let builder = SandboxBuilder::new(ProcessBackend::new());
    use_once(&builder).await;
    use_once(&builder).await;
    (builder, the_spare().await)
}

#[test]
fn a_spare_serves_one_sandbox_and_ends_with_its_backend() {
    alone("spare::serves_one", &[]);
}

#[tokio::test]
#[ignore = "a part of the test above"]
async fn serves_one() {
    let without = SandboxBuilder::new(ProcessBackend::new().keep_spare(false));
    let builder = SandboxBuilder::new(ProcessBackend::new());
    for builder in [&without, &without, &without, &builder] {
        use_once(builder).await;
        assert_eq!(supervisors(), [0; 0]);
    }
    use_once(&builder).await;
    let mut used = Vec::new();
    for _ in 0..3 {
        let spare = the_spare().await;
        assert!(!used.contains(&spare));
        assert_eq!(use_once(&builder).await, spare);
        used.push(spare);
    }

    let guest = guests_started_by(the_spare().await)[0];
    drop(builder);
    eventually("the spare ends", || supervisors().is_empty()).await;
    assert!(!on_host_with("cofferdam-guest").contains(&guest));
}

#[test]
fn a_spare_is_dropped_if_it_has_died_or_the_application_or_host_has_changed() {
    alone("spare::goes_stale", &[]);
}

#[tokio::test]
#[ignore = "a part of the test above"]
async fn goes_stale() {
    let (builder, spare) = with_a_spare().await;
    kill_process(Pid::from_raw(spare).unwrap(), Signal::TERM).unwrap();
    eventually("it has died", || supervisors().is_empty()).await;
    assert_ne!(use_once(&builder).await, spare);

    let spare = the_spare().await;
    setrlimit(Resource::Msgqueue, Rlimit { current: Some(1), maximum: Some(1) }).unwrap();
    assert_ne!(use_once(&builder).await, spare);

    if !runs_as(true) {
        return;
    }
    // From here on, only this process sees what is written in /etc.
    let layers = tempdir().unwrap();
    let spare = the_spare().await;
    on_host(
        layers.path(),
        "mount -t tmpfs layers $PWD; cd $PWD; mkdir upper work
         mount -t overlay etc -o lowerdir=/etc,upperdir=$PWD/upper,workdir=$PWD/work /etc",
    );
    assert_ne!(use_once(&builder).await, spare);

    the_spare().await;
    on_host("/etc".as_ref(), "echo upgraded > services.new; mv services.new services");
    assert_eq!(run(&*builder.create().await.unwrap(), "cat /etc/services").await, "upgraded\n");
    on_host("/".as_ref(), &format!("umount -l /etc {}", layers.path().display()));
}

#[test]
fn a_spare_ends_when_it_has_waited_too_long_and_with_its_application() {
    let directory = tempdir().unwrap();
    let file = directory.path().join("spare");
    alone("spare::is_left_unused", &[("SPARE_FILE", &file)]);
    let spare: i32 = fs::read_to_string(file).unwrap().parse().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(eventually("it ends", || !on_host_with("cofferdam-guest").contains(&spare)));
}

#[tokio::test]
#[ignore = "a part of the test above"]
async fn is_left_unused() {
    let (builder, spare) = with_a_spare().await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(31)).await;
    tokio::time::resume();
    let began = std::time::Instant::now();
    eventually("it ends", || supervisors().is_empty()).await;
    assert!(began.elapsed() < Duration::from_secs(20), "only the clock should have moved");

    assert_ne!(use_once(&builder).await, spare);
    fs::write(std::env::var("SPARE_FILE").unwrap(), the_spare().await.to_string()).unwrap();
    std::mem::forget(builder);
}

#[tokio::test]
async fn with_removal_deferred_the_processes_end_first_and_the_files_later() {
    let scratch = tempdir().unwrap();
    let backend = ProcessBackend::new().scratch_dir(&scratch).defer_removal(true);
    let state = tempdir().unwrap();
    let store = WorkStore::open(state.path().join("store")).unwrap();
    let work = tempdir().unwrap();
    let builder = SandboxBuilder::new(backend).workspace(Workspace::copy_on_write(&work));
    let sandbox = builder.save_work_in(&store).create().await.unwrap();
    // Empty files have no blocks. Some disks discard each freed block at once, which takes milliseconds.
    run(&*sandbox, "echo work > kept; cd /tmp; seq 40000 | xargs touch").await;
    let (mark, _) = marked_process(&*sandbox).await;
    let find_cgroups = cgroups_of(&*sandbox);

    sandbox.destroy().await.unwrap();
    assert!(!is_empty(scratch.path()));
    assert!(on_host_with(&mark).is_empty());
    assert_eq!(store.list().await.unwrap()[0].file_count(), 1);
    eventually("the files are gone", || is_empty(scratch.path())).await;
    assert_eq!(on_host(scratch.path(), &find_cgroups), "");
}

/// Makes each sandbox after two others, and checks that it came of the spare that they left.
#[derive(Debug)]
struct OnSpare;

#[async_trait]
impl Backend for OnSpare {
    fn name(&self) -> &str {
        "process"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        let earlier = supervisors();
        let new_supervisors = || supervisors().into_iter().filter(|pid| !earlier.contains(pid));
        let backend = ProcessBackend::new().defer_removal(true);
        for _ in 0..2 {
            SandboxBuilder::new(backend.clone()).create().await?.destroy().await?;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
        let new_guests = || new_supervisors().flat_map(guests_started_by).collect::<Vec<_>>();
        eventually("the spare has a guest", || new_guests().len() == 1).await;
        let guest = new_guests()[0];
        let filters_before = seccomp_filters(guest);

        let sandbox = backend.create(spec).await?;
        assert!(seccomp_filters(guest) > filters_before, "the spare was not used");
        Ok(sandbox)
    }
}

/// A spare's guest gets its filters only when it becomes a sandbox. One that has ended has none.
fn seccomp_filters(guest: i32) -> u32 {
    let status = fs::read_to_string(format!("/proc/{guest}/status")).unwrap_or_default();
    let count = status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:"));
    count.map_or(0, |count| count.trim().parse().unwrap())
}

#[test]
fn a_sandbox_made_of_a_spare_is_confined_and_limited_like_any_other() {
    alone("spare::conforms", &[]);
}

/// The cases that depend on what a spare builds ahead, or on what comes before a deferred removal.
#[test]
#[ignore = "a part of the test above"]
fn conforms() {
    for case in [
        "the_memory_limit_is_named_and_the_next_command_runs",
        "the_process_limit_is_named_and_the_next_command_runs",
        "the_cpu_limit_holds_and_is_what_programs_see",
        "host_files_are_out_of_reach_unless_named",
        "only_the_workspace_home_and_temporary_directories_are_writable",
        "a_server_on_the_hosts_loopback_is_out_of_reach",
        "commands_have_no_privileges_and_inherit_nothing",
        "sandboxes_do_not_see_each_other",
        "python_multiprocessing_works",
        "work_is_saved_however_the_sandbox_ends",
        "any_client_reaches_an_allowed_host_and_port_and_no_other",
    ] {
        println!("{case}");
        cofferdam::conformance::__run(OnSpare, case);
    }
}
