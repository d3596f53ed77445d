//! What is out of reach.

use std::net::TcpListener;

use super::harness::{Harness, attempt, run};
use crate::Level;

pub(super) async fn host_files_are_out_of_reach_unless_named(harness: &Harness) {
    let outside = harness.directory("outside", "echo planted > key").canonicalize().unwrap();
    let workspace = harness.directory("work", "ln -s ../outside/key relative");
    let read = format!("cat {}/key", outside.display());
    let sandbox = harness.copy_of(&workspace).await;
    for script in [&read, "cat relative", &format!("cat /proc/1/root{}/key", outside.display())] {
        assert!(!attempt(&*sandbox, script).await.success(), "{script}");
    }
    assert!(sandbox.read(outside.join("key")).await.is_err());

    let sandbox = harness.builder().readable(&outside).create().await.unwrap();
    assert_eq!(run(&*sandbox, &read).await, "planted\n");
    assert!(!attempt(&*sandbox, &format!("touch {}/new", outside.display())).await.success());
}

pub(super) async fn only_the_workspace_home_and_temporary_directories_are_writable(
    harness: &Harness,
) {
    let script = "for place in / /etc /usr /usr/bin /dev . ~ /tmp /dev/shm; do touch $place/new 2>/dev/null && printf y || printf n; done";
    assert_eq!(run(&*harness.empty().await, script).await, "nnnnnyyyy");
}

pub(super) async fn a_server_on_the_hosts_loopback_is_out_of_reach(harness: &Harness) {
    let Some(sandbox) = harness.with_program("bash").await else { return };
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = format!("exec 3<>/dev/tcp/127.0.0.1/{}", server.local_addr().unwrap().port());
    assert!(std::process::Command::new("bash").args(["-c", &connect]).status().unwrap().success());
    let output = attempt(&*sandbox, &format!("bash -c '{connect}'")).await;
    assert!(output.stderr().to_string().contains("refused"), "{output:?}");
}

pub(super) async fn commands_have_no_privileges_and_inherit_nothing(harness: &Harness) {
    let sandbox = harness.empty().await;
    assert_ne!(run(&*sandbox, "id -u").await, "0\n");
    let status = run(&*sandbox, "exec cat /proc/self/status").await;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    for name in ["CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:", "SigBlk:", "SigIgn:"] {
        assert_eq!(field(name), "0000000000000000", "{name}");
    }
    assert_eq!((field("NoNewPrivs:"), field("Seccomp:")), ("1", "2"));
    // The fourth is the directory that is being listed.
    assert_eq!(run(&*sandbox, "ls /proc/self/fd").await, "0\n1\n2\n3\n");
    assert!(sandbox.enforcement().iter().all(|safeguard| safeguard.level > Level::Absent));
}

pub(super) async fn sandboxes_do_not_see_each_other(harness: &Harness) {
    let first = harness.empty().await;
    let second = harness.empty().await;
    run(&*first, "touch mine /tmp/mine ~/mine /dev/shm/mine; sleep 3005 &").await;
    let look = "ls . /tmp ~ /dev/shm | grep -c mine; cat /proc/[0-9]*/cmdline | grep -ac '300[5]'";
    assert_eq!(attempt(&*first, look).await.stdout().bytes(), b"4\n1\n");
    assert_eq!(attempt(&*second, look).await.stdout().bytes(), b"0\n0\n");
}
