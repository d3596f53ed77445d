//! What all cases share.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Backend, Child, Command, Event, Limits, Output, Sandbox, SandboxBuilder, Workspace};

/// This limit only turns a hang into a failure, so it is long enough even for emulation.
pub(super) const CASE_TIMEOUT: Duration = Duration::from_secs(280);

pub(crate) struct Harness {
    backend: Arc<dyn Backend>,
    case: &'static str,
    temporary: TempDir,
}

impl Harness {
    pub(super) fn new(backend: Arc<dyn Backend>, case: &'static str) -> Self {
        Self { backend, case, temporary: TempDir::new().unwrap() }
    }

    pub(super) fn builder(&self) -> SandboxBuilder {
        SandboxBuilder::new(self.backend.clone())
    }

    pub(super) async fn empty(&self) -> Box<dyn Sandbox> {
        self.on(Workspace::empty()).await
    }

    pub(super) async fn on(&self, workspace: Workspace) -> Box<dyn Sandbox> {
        self.builder().workspace(workspace).create().await.unwrap()
    }

    pub(super) async fn copy_of(&self, directory: &Path) -> Box<dyn Sandbox> {
        self.on(Workspace::copy_on_write(directory)).await
    }

    pub(super) async fn limited(&self, limits: Limits) -> Box<dyn Sandbox> {
        self.builder().limits(limits).create().await.unwrap()
    }

    /// A new host directory, set up by a script.
    pub(super) fn directory(&self, name: &str, script: &str) -> PathBuf {
        let directory = self.temporary.path().join(name);
        std::fs::create_dir_all(&directory).unwrap();
        on_host(&directory, script);
        directory
    }

    /// Works like [`directory`](Self::directory), with everything committed.
    pub(super) fn repository(&self, name: &str, script: &str) -> PathBuf {
        self.directory(
            name,
            &format!("git init -q -b main\n{script}\ngit add -A; git commit -qm first"),
        )
    }

    /// A sandbox that has this program, unless the case cannot be run.
    pub(super) async fn with_program(&self, program: &str) -> Option<Box<dyn Sandbox>> {
        let sandbox = self.empty().await;
        if attempt(&*sandbox, &format!("command -v {program}")).await.success() {
            return Some(sandbox);
        }
        assert!(std::env::var_os("CI").is_none(), "the sandbox has no {program}");
        // Written directly, because the test runner swallows what a passing test prints.
        writeln!(std::io::stderr(), "NOT RUN: {} needs {program}", self.case).ok();
        None
    }
}

/// Runs a script on the host, with none of the user's git configuration, and returns its output.
pub(super) fn on_host(directory: &Path, script: &str) -> String {
    let mut shell = std::process::Command::new("sh");
    shell.args(["-ec", &format!("umask 022\n{script}")]).current_dir(directory);
    shell.envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1"), ("LC_ALL", "C")]);
    for role in ["AUTHOR", "COMMITTER"] {
        shell
            .env(format!("GIT_{role}_NAME"), "test")
            .env(format!("GIT_{role}_EMAIL"), "test@example.test");
    }
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

/// Prints the type, mode, link target and checksum of everything beneath the current directory.
pub(super) const FINGERPRINT: &str = r"{ find . -mindepth 1 -printf '%p %y %m %l\n'; find . -type f -exec cksum {} +; } | LC_ALL=C sort";

pub(super) async fn attempt(sandbox: &dyn Sandbox, script: &str) -> Output {
    sandbox.exec(Command::shell(script)).await.unwrap()
}

/// Runs a script in which every step must succeed, and returns its output.
pub(super) async fn run(sandbox: &dyn Sandbox, script: &str) -> String {
    let output = attempt(sandbox, &format!("set -e\n{script}")).await;
    assert!(output.success(), "{script}: {output:?}");
    output.stdout().to_string()
}

/// A time for `sleep` that no other process has among its arguments, since a sandbox may see the host's.
pub(super) fn unique_seconds(about: u32) -> String {
    format!("{about}.{}", RandomState::new().hash_one(about) as u32)
}

/// How many processes have this word among their arguments.
pub(super) async fn processes_with(sandbox: &dyn Sandbox, word: &str) -> usize {
    let arguments = attempt(sandbox, "cat /proc/[0-9]*/cmdline").await;
    arguments.stdout().to_string().split('\0').filter(|argument| *argument == word).count()
}

/// Reads standard output until it holds this text.
pub(super) async fn wait_for(child: &mut Child, text: &str) {
    let mut seen = String::new();
    while !seen.contains(text) {
        match child.next_event().await.unwrap() {
            Event::Stdout(data) => seen += &String::from_utf8_lossy(&data),
            other => panic!("{other:?} came before {text:?}, after {seen:?}"),
        }
    }
}

pub(super) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    while !holds().await {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The changes, withheld or not, as they display. Both ways of listing them must agree.
pub(super) async fn changed(sandbox: &dyn Sandbox) -> Vec<String> {
    let changes = sandbox.changes().await.unwrap();
    let mut all: Vec<_> = changes.iter().chain(changes.withheld()).cloned().collect();
    all.sort_by(|first, second| first.path.cmp(&second.path));
    assert_eq!(all, sandbox.changed_files().await.unwrap());
    all.iter().map(ToString::to_string).collect()
}

pub(super) fn noise(length: usize) -> Vec<u8> {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// Whether the sandbox has namespaces. Without them, its workspace cannot be at the usual path, and the
/// host's files are in sight but closed.
pub(super) fn has_namespaces(sandbox: &dyn Sandbox) -> bool {
    sandbox.workspace() == Workspace::empty().path()
}
