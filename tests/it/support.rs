use std::io::Write;
use std::path::Path;
use std::time::Duration;

use cofferdam::{Command, Output, ProcessBackend, Sandbox, SandboxBuilder};

pub(crate) fn builder() -> SandboxBuilder {
    SandboxBuilder::new(ProcessBackend::new())
}

pub(crate) async fn shell(sandbox: &dyn Sandbox, script: &str) -> Output {
    sandbox.exec(Command::shell(script)).await.unwrap()
}

pub(crate) fn on_host(directory: &Path, script: &str) -> String {
    let output = std::process::Command::new("sh")
        .args(["-ec", script])
        .current_dir(directory)
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) async fn eventually(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..3000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("never happened: {what}");
}

/// CI runs everything both as root and as an ordinary user, so each such test runs in one of them.
pub(crate) fn runs_as(wants_root: bool) -> bool {
    let matches = rustix::process::geteuid().is_root() == wants_root;
    if !matches {
        let who = if wants_root { "root" } else { "an ordinary user" };
        writeln!(
            std::io::stderr(),
            "NOT RUN: {} needs {who}",
            std::thread::current().name().unwrap()
        )
        .ok();
    }
    matches
}

/// Every step must succeed.
pub(crate) async fn run(sandbox: &dyn Sandbox, script: &str) -> String {
    let output = shell(sandbox, &format!("set -e\n{script}")).await;
    assert!(output.success(), "{script}: {output:?}");
    output.stdout().to_string()
}

/// Returns all that the script printed, and what it was refused.
pub(crate) async fn fail(sandbox: &dyn Sandbox, script: &str) -> String {
    let output = shell(sandbox, script).await;
    assert!(!output.success(), "{script}: {output:?}");
    let denials: String = output.denials().iter().map(|denial| format!("{denial}\n")).collect();
    format!("{}{}{denials}", output.stdout(), output.stderr())
}

#[track_caller]
pub(crate) fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part} is not in {text}");
}

/// Runs one ignored test in a process of its own, behind a wrapper and with more variables.
pub(crate) fn run_again(
    test: &str,
    wrapper: &[&str],
    variables: impl IntoIterator<Item = (&'static str, impl AsRef<std::ffi::OsStr>)>,
) {
    let mut command = std::process::Command::new("env");
    command
        .args(wrapper)
        .arg(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", test])
        .envs(variables);
    let output = command.output().unwrap();
    assert_has(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()), "ok. 1 passed");
}
