//! What only the process backend has: its isolation, its fallbacks and its clean-up.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use cofferdam::{
    Command, Error, Event, Level, Limits, ProcessBackend, Restriction, Sandbox, SandboxBuilder,
    Tier, Workspace,
};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::tempdir;

use crate::support::{assert_has, builder, eventually, on_host, runs_as, shell};

/// The host's ids of the processes that have this argument.
pub(crate) fn on_host_with(argument: &str) -> Vec<i32> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let has_it = |pid: &i32| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.split(|&byte| byte == 0).any(|word| word == argument.as_bytes()))
    };
    pids.filter(has_it).collect()
}

pub(crate) fn status_field(pid: i32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
}

/// Starts a sleep that can be told from all others. Returns its argument and its id on the host.
pub(crate) async fn marked_process(sandbox: &dyn Sandbox) -> (String, i32) {
    let mark = format!("300.{}", sandbox.id().as_u64());
    sandbox.spawn(Command::new("sleep").arg(&mark)).await.unwrap().detach();
    eventually("it runs", || on_host_with(&mark).len() == 1).await;
    let pid = on_host_with(&mark)[0];
    (mark, pid)
}

pub(crate) fn cgroups_of(sandbox: &dyn Sandbox) -> String {
    format!("find /sys/fs/cgroup -name 'cofferdam-{}*' 2>/dev/null || :", sandbox.id())
}

pub(crate) fn is_empty(directory: &Path) -> bool {
    fs::read_dir(directory).unwrap().next().is_none()
}

#[tokio::test]
async fn every_namespace_is_new_and_the_host_user_is_never_root() {
    let sandbox = builder().create().await.unwrap();
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let link = format!("readlink /proc/self/ns/{kind}");
        let inside = shell(&*sandbox, &link).await.stdout().to_string();
        assert!(inside.starts_with(kind) && inside != on_host("/".as_ref(), &link), "{kind}");
    }
    let (_, pid) = marked_process(&*sandbox).await;
    assert!(status_field(pid, "Uid:").split('\t').all(|uid| uid != "0"));
    if rustix::process::geteuid().is_root() {
        assert!(
            status_field(pid, "Gid:").split('\t').all(|gid| gid != "0")
                && status_field(pid, "Groups:").is_empty()
        );
    }
}

#[tokio::test]
async fn dangerous_system_calls_fail_inside_and_reach_the_kernel_outside() {
    let work = tempdir().unwrap();
    fs::write(work.path().join("syscalls.c"), include_str!("syscalls.c")).unwrap();
    let outside = on_host(work.path(), "cc syscalls.c && ./a.out");
    let sandbox = builder().workspace(Workspace::copy_on_write(&work)).create().await.unwrap();
    let inside = shell(&*sandbox, "./a.out").await.stdout().to_string();
    assert_eq!(inside.lines().count(), 15);
    for (inside, outside) in inside.lines().zip(outside.lines()) {
        let (name, error) = inside.split_once(' ').unwrap();
        let expected = [("clone3", "ENOSYS"), ("vsock", "EAFNOSUPPORT")]
            .into_iter()
            .find(|(known, _)| *known == name);
        assert_eq!(error, expected.map_or("EPERM", |(_, error)| error), "{name}");
        // The kernel checks these callers' rights before their arguments.
        assert!(inside != outside || ["mount", "bpf", "io_uring"].contains(&name), "{name}");
    }
    if cfg!(target_arch = "x86_64") && on_host(work.path(), "./a.out foreign; echo $?") == "0\n" {
        assert_eq!(
            sandbox.exec(Command::new("./a.out").arg("foreign")).await.unwrap().signal(),
            Some(31)
        );
    }
}

#[tokio::test]
async fn landlock_refuses_a_descriptor_that_got_past_the_mounts() {
    let shared = tempdir().unwrap();
    let outside = tempdir().unwrap();
    on_host(outside.path(), "echo planted > key; chmod -R a+rX .");
    let sandbox = builder().workspace(Workspace::read_write(&shared)).create().await.unwrap();
    // The sandbox listens in its workspace, and we hand it a directory that it must not use.
    let receive = "import os, socket
server = socket.socket(socket.AF_UNIX); server.bind('socket'); server.listen(); print(flush=True)
directory = socket.recv_fds(server.accept()[0], 1, 1)[1][0]
print(os.stat('key', dir_fd=directory).st_size, flush=True)
os.open('key', os.O_RDONLY, dir_fd=directory)";
    let mut child = sandbox.spawn(Command::new("python3").args(["-c", receive])).await.unwrap();
    child.next_event().await.unwrap();
    let send = "import os, socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('socket'); socket.send_fds(s, [b'x'], [os.open(sys.argv[1], 0)])";
    on_host(shared.path(), &format!("python3 -c \"{send}\" {}", outside.path().display()));
    let output = child.wait_with_output().await.unwrap();
    assert!(
        output.stdout().bytes() == b"8\n"
            && output.stderr().to_string().contains("PermissionError"),
        "{output:?}"
    );
}

#[tokio::test]
async fn the_guests_descriptors_and_memory_are_out_of_reach() {
    let sandbox = builder().create().await.unwrap();
    assert!(
        !shell(&*sandbox, "cat /proc/1/environ || ls /proc/1/fd/ || cat /proc/1/syscall")
            .await
            .success()
    );
    assert!(
        sandbox.read("/proc/1/mem").await.is_err()
            && sandbox.write("/proc/self/mem", "x").await.is_err()
    );
    for descriptor in 0..16 {
        assert!(sandbox.list(format!("/proc/1/fd/{descriptor}")).await.is_err());
    }
    assert!(!sandbox.list("/proc/1").await.unwrap().is_empty());
}

#[tokio::test]
async fn a_hosts_socket_in_the_workspace_cannot_be_reached() {
    let work = tempdir().unwrap();
    let _server = UnixListener::bind(work.path().join("socket")).unwrap();
    let connect = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"socket\")'";
    on_host(work.path(), connect);
    for workspace in
        [Workspace::copy_on_write(&work), Workspace::read_only(&work), Workspace::read_write(&work)]
    {
        let output = shell(&*builder().workspace(workspace).create().await.unwrap(), connect).await;
        assert!(output.stderr().to_string().contains("Errno"), "{output:?}");
    }
}

#[tokio::test]
async fn nothing_is_left_however_the_sandbox_ends() {
    for ending in ["destroy", "drop", "guest killed", "supervisor killed"] {
        let scratch = tempdir().unwrap();
        let sandbox = SandboxBuilder::new(ProcessBackend::new().scratch_dir(&scratch))
            .create()
            .await
            .unwrap();
        shell(&*sandbox, "mkdir -p a/b; touch a/b/c; chmod 0 a/b a").await;
        let (mark, pid) = marked_process(&*sandbox).await;
        let find_cgroups = cgroups_of(&*sandbox);
        let has_cgroup = sandbox.enforcement().level(Restriction::Memory) == Level::Kernel;
        assert!(
            !is_empty(scratch.path())
                && has_cgroup != on_host(scratch.path(), &find_cgroups).is_empty()
        );

        let parent = |pid| status_field(pid, "PPid:").parse().unwrap();
        match ending {
            "destroy" => {
                shell(&*sandbox, "mkdir -p $(printf 'deep/%.0s' $(seq 3000))").await;
                sandbox.destroy().await.unwrap();
                assert!(is_empty(scratch.path()) && on_host_with(&mark).is_empty());
            }
            "drop" => drop(sandbox),
            _ => {
                let victim =
                    if ending == "guest killed" { parent(pid) } else { parent(parent(pid)) };
                kill_process(Pid::from_raw(victim).unwrap(), Signal::KILL).unwrap();
                eventually(ending, || on_host_with(&mark).is_empty()).await;
                assert!(matches!(sandbox.exec(Command::new("true")).await, Err(Error::Ended(_))));
                sandbox.destroy().await.unwrap();
            }
        }
        eventually(ending, || is_empty(scratch.path()) && on_host_with(&mark).is_empty()).await;
        eventually(ending, || on_host(scratch.path(), &find_cgroups).is_empty()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_that_is_cancelled_or_fails_leaves_nothing() {
    let scratch = tempdir().unwrap();
    let work = tempdir().unwrap();
    let builder = SandboxBuilder::new(ProcessBackend::new().scratch_dir(&scratch))
        .workspace(Workspace::copy_on_write(&work));
    for micros in (0..12_000).step_by(300) {
        let pause =
            tokio::task::spawn_blocking(move || std::thread::sleep(Duration::from_micros(micros)));
        tokio::select! { _ = builder.create() => {}, _ = pause => {} }
    }
    for path in ["/usr/src/app", "/tmp", "/proc/x", "relative"] {
        let error =
            builder.clone().workspace(Workspace::empty().at(path)).create().await.unwrap_err();
        assert!(matches!(error, Error::Invalid { what: "workspace path", .. }), "{error}");
    }
    tokio::time::sleep(Duration::from_millis(200)).await;
    eventually("all is cleared away", || is_empty(scratch.path())).await;
}

#[tokio::test]
async fn what_cannot_be_enforced_is_an_error_unless_waived() {
    let plain = SandboxBuilder::new(ProcessBackend::new().cgroups(false));
    assert_eq!(
        plain.create().await.unwrap().enforcement().level(Restriction::Memory),
        Level::Monitored
    );
    let error = plain.clone().require_kernel(Restriction::Memory).create().await.unwrap_err();
    assert!(
        matches!(&error, Error::Unenforceable { restriction: Restriction::Memory, fix, .. } if fix.contains("Delegate"))
    );

    let half = plain.limits(Limits::new().with_cpus(0.5));
    assert!(matches!(
        half.create().await,
        Err(Error::Unenforceable { restriction: Restriction::Cpu, .. })
    ));
    assert_eq!(
        half.waive(Restriction::Cpu).create().await.unwrap().enforcement().level(Restriction::Cpu),
        Level::Absent
    );
}

#[tokio::test]
async fn a_cgroup_limits_to_a_fraction_of_a_cpu() {
    let created = builder().limits(Limits::new().with_cpus(0.2)).create().await;
    if created.is_err() && !runs_as(true) {
        return;
    }
    let spin = Command::shell("while :; do :; done").timeout(Duration::from_secs(2));
    let usage = *created.unwrap().exec(spin).await.unwrap().usage();
    assert!(!usage.cpu.is_zero() && usage.cpu < usage.duration.mul_f64(0.3), "{usage:?}");
}

#[tokio::test]
async fn root_can_work_on_other_users_files_and_leaves_them_theirs() {
    if !runs_as(true) {
        return;
    }
    for mixing in ["", "chown 4322 d/a"] {
        let work = tempdir().unwrap();
        on_host(
            work.path(),
            &format!("mkdir d; echo a > d/a; chmod -R go= .; chown -R 4321:4321 .; {mixing}"),
        );
        let sandbox = builder().workspace(Workspace::copy_on_write(&work)).create().await.unwrap();
        assert_eq!(sandbox.notes(), [""; 0]);
        assert!(shell(&*sandbox, "echo b >> d/a && touch d/new").await.success());
        sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
        assert_eq!(on_host(work.path(), "cat d/a; find . -user 0"), "a\nb\n");
    }
}

#[tokio::test]
async fn an_apply_that_fails_midway_is_undone() {
    if !runs_as(false) {
        return;
    }
    let work = tempdir().unwrap();
    on_host(work.path(), "mkdir gone z; echo old | tee a gone/b z/c");
    let sandbox = builder().workspace(Workspace::copy_on_write(&work)).create().await.unwrap();
    shell(&*sandbox, "rm -r gone; mkdir made; echo new | tee a made/d z/c").await;
    let changes = sandbox.changes().await.unwrap();
    let look = "ls -AR; grep -r . . | sort";
    let before = on_host(work.path(), &format!("chmod 555 z; {look}"));
    assert_eq!(
        changes.apply_to(&work).await.unwrap_err().io_kind(),
        Some(std::io::ErrorKind::PermissionDenied)
    );
    assert_eq!(on_host(work.path(), &format!("{look}; chmod 755 z")), before);
    changes.apply_to(&work).await.unwrap();
    assert_eq!(on_host(work.path(), "cat a made/d z/c"), "new\nnew\nnew\n");
}

#[tokio::test]
async fn a_command_that_is_killed_as_it_starts_still_ends() {
    let sandbox = SandboxBuilder::new(ProcessBackend::new().tier(Tier::Namespaces));
    let sandbox = sandbox.create().await.unwrap();
    // The script makes sure that it has a PID namespace of its own, so that it kills nothing else.
    let script = "test $PPID = 1 && echo ready && while :; do kill -9 -1 2>/dev/null; done";
    let mut killer = sandbox.spawn(Command::shell(script)).await.unwrap();
    assert!(matches!(killer.next_event().await.unwrap(), Event::Stdout(_)));

    for round in 0..300 {
        let running = sandbox.exec(Command::new("sleep").arg("300"));
        let ended = tokio::time::timeout(Duration::from_secs(30), running).await;
        let output = ended.unwrap_or_else(|_| panic!("command {round} has no end")).unwrap();
        assert_eq!(output.exit().signal(), Some(9));
    }
}

#[tokio::test]
async fn a_slow_leak_is_killed_and_not_the_larger_process_beside_it() {
    let limits = cofferdam::Limits::new().with_memory(cofferdam::ByteSize::mib(160));
    let sandbox = builder().limits(limits).create().await.unwrap();
    let leak = "import time; [(bytearray(b'x') * 200_000, time.sleep(0.01)) for _ in range(500)]";
    let script = format!(
        "{{ head -c 110M /dev/zero; python3 -c \"{leak}\"; echo leak $? >&2; }} | tail -n 1 | wc -c"
    );
    let output = sandbox.exec(Command::shell(script)).await.unwrap();
    assert_has(&output.stderr().to_string(), "leak 137");
    assert_eq!(output.stdout().to_string().trim(), "115343360");
}
