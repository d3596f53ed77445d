//! The kernel gives an ended process's id to a later one, which must inherit nothing with it.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cofferdam::approval::from_fn;
use cofferdam::{Approval, Command, Rules, Workspace};
use tempfile::tempdir;

use crate::process::marked_process;
use crate::support::{builder, eventually, on_host, runs_as};

/// Notes its id. The first time, it leaves a process behind that runs it again once `go` exists. That
/// one has a session of its own, because the id of a live session is not given out.
const DEPLOY: &str = r#"#!/bin/sh
echo $$ >> ids
test -e waiting || setsid sh -c ': > waiting; until test -e go; do :; done; ./deploy; : > done' &
"#;

/// Has the next process in the PID namespace of `member` take this id, which spares the wait for a wrap.
fn give_out_next(member: i32, id: u32) {
    let namespace = fs::read_link(format!("/proc/{member}/ns/pid")).unwrap();
    assert_ne!(namespace, fs::read_link("/proc/self/ns/pid").unwrap());
    let set_last = format!("echo {} > /proc/sys/kernel/ns_last_pid", id - 1);
    on_host("/".as_ref(), &format!("nsenter --target {member} --pid sh -c '{set_last}'"));
}

/// Runs `deploy` twice under one process id, and returns how often the approver was asked.
async fn approvals_asked_for(command: Command) -> usize {
    let work = tempdir().unwrap();
    let file = |name| work.path().join(name);
    fs::write(file("deploy"), DEPLOY).unwrap();
    on_host(work.path(), "chmod +x deploy");
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = asked.clone();
    let approver = from_fn(move |_request| {
        counter.fetch_add(1, SeqCst);
        async { Ok(Approval::once("test")) }
    });
    let sandbox = builder()
        .workspace(Workspace::read_write(&work))
        .policy(Rules::from_toml("[commands]\nask = ['deploy']").unwrap())
        .approver(approver)
        .create()
        .await
        .unwrap();
    let (_, member) = marked_process(&*sandbox).await;

    assert!(sandbox.exec(command).await.unwrap().success());
    eventually("a process is left behind", || file("waiting").exists()).await;
    assert_eq!(asked.load(SeqCst), 1);
    let id: u32 = fs::read_to_string(file("ids")).unwrap().trim().parse().unwrap();

    // A real wrap takes longer than a tick of the clock by which processes are dated.
    tokio::time::sleep(Duration::from_millis(20)).await;
    give_out_next(member, id);
    fs::write(file("go"), "").unwrap();
    eventually("it has run again", || file("done").exists()).await;
    assert_eq!(fs::read_to_string(file("ids")).unwrap(), format!("{id}\n{id}\n"));
    asked.load(SeqCst)
}

#[tokio::test]
async fn an_approval_ends_with_its_process() {
    if runs_as(true) {
        assert_eq!(approvals_asked_for(Command::shell("./deploy; true")).await, 2);
    }
}

#[tokio::test]
async fn the_approval_of_a_command_ends_with_its_first_process() {
    if runs_as(true) {
        assert_eq!(approvals_asked_for(Command::new("./deploy")).await, 2);
    }
}
