//! The `cofferdam` binary, as a user runs it.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "these are tests")]

mod agents;
mod amendments;
mod backends;
mod build;
mod ceiling;
mod collectors;
mod configuration;
mod content;
mod day;
mod faults;
mod front_ends;
mod git_url;
mod github;
mod governance;
mod hosts;
mod http;
mod images;
mod landlock;
mod limits;
mod mcp;
mod migration;
mod model;
mod named;
mod network;
mod ordinary;
mod paths;
mod questions;
mod remotes;
mod review;
mod run;
mod secrets;
mod spelling;
mod ssh;
mod state;
mod stores;
mod subscriptions;
mod system_calls;
mod terminal;
mod timeline;
mod tmux;
mod toolchains;
mod twin;
mod users_tools;
mod vault;
mod work;

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use tempfile::TempDir;

/// Makes a repository with one commit.
const REPOSITORY: &str = "git init -q -b main; echo one > a.txt; git add -A; git commit -qm first";

/// A home, a workspace in it and a scratch directory, all of the test's own.
struct Place(TempDir);

struct Ran {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Place {
    fn new(setup: &str) -> Self {
        let place = Self(TempDir::new().unwrap());
        for directory in ["home/work", "scratch"] {
            std::fs::create_dir_all(place.path(directory)).unwrap();
        }
        place.sh(setup).expect(0);
        place
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    /// A shell in the workspace, with `cofferdam` on its `PATH`.
    fn shell(&self, script: &str) -> Command {
        // Set when the tests run as a user who cannot reach the build directory.
        let binary =
            std::env::var("COFFERDAM").unwrap_or_else(|_| env!("CARGO_BIN_EXE_cofferdam").into());
        let path = format!(
            "/usr/local/bin:/usr/bin:/bin:{}",
            Path::new(&binary).parent().unwrap().display()
        );
        let mut shell = Command::new("bash");
        shell.args(["-ec", script]).current_dir(self.path("home/work")).stdin(Stdio::null());
        shell.env_remove("CARGO_HOME").env_remove("RUSTUP_HOME").env_remove("XDG_STATE_HOME");
        shell.env_remove("XDG_CONFIG_HOME").env_remove("XDG_CACHE_HOME");
        for role in ["AUTHOR", "COMMITTER"] {
            shell.env(format!("GIT_{role}_NAME"), "test");
            shell.env(format!("GIT_{role}_EMAIL"), "test@example.test");
        }
        shell.env("PATH", path).env("HOME", self.path("home")).env("TMPDIR", self.path("scratch"));
        shell
    }

    fn sh(&self, script: &str) -> Ran {
        Ran::from(self.shell(script).output().unwrap())
    }

    /// Starts a script, and returns once it has printed a line. Closing its input lets it go on.
    fn started(&self, script: &str) -> Child {
        let mut shell = self.shell(script);
        let mut child = shell
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        child
    }

    /// Runs a script again and again, until it succeeds.
    #[track_caller]
    fn wait_until(&self, script: &str) {
        for _ in 0..600 {
            if self.sh(script).code == 0 {
                return;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        self.sh(script).expect(0);
    }

    fn wait_until_clean(&self) {
        for _ in 0..3000 {
            if std::fs::read_dir(self.path("scratch")).unwrap().next().is_none() {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("the scratch directory is not empty");
    }
}

/// A named sandbox would outlive its test.
impl Drop for Place {
    fn drop(&mut self) {
        let sandboxes = self.path("home/.local/state/cofferdam/sandboxes");
        for entry in std::fs::read_dir(sandboxes).into_iter().flatten().flatten() {
            self.sh(&format!("cofferdam rm {:?}", entry.file_name()));
        }
    }
}

/// Whether a program is on the tests' `PATH`. If not, a note says so, and in CI the test fails.
fn is_installed(program: &str) -> bool {
    if Place::new("").sh(&format!("command -v {program}")).code == 0 {
        return true;
    }
    assert!(std::env::var_os("CI").is_none(), "{program} is missing");
    let test = std::thread::current();
    writeln!(std::io::stderr(), "NOT RUN: {} needs {program}", test.name().unwrap()).ok();
    false
}

/// A line of shell that sets `USR` to the directory that has this path of Debian's `/usr`, if `scripts/tools` has fetched it or the
/// machine has it. If not, a note says so, and in CI the test fails.
fn from_debian(program: &str) -> Option<String> {
    let top =
        Path::new(&std::env::var_os("COFFERDAM_TOOLS").unwrap_or_default()).join("debian/usr");
    let is_fetched = top.join(program).exists();
    if !is_fetched && !is_installed(&format!("/usr/{program}")) {
        return None;
    }
    Some(format!(
        "export USR={}",
        if is_fetched { top.display() } else { Path::new("/usr").display() }
    ))
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

/// A number that a longer run sets in the environment.
fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |value| value.parse().unwrap())
}

/// A seeded source of choices.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % bound
    }
}

impl Ran {
    #[track_caller]
    fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    fn prints(self, stdout: &str) -> Self {
        assert_eq!(self.stdout, stdout, "{}", self.stderr);
        self
    }

    #[track_caller]
    fn shows(self, part: &str) -> Self {
        assert!(
            self.stdout.contains(part),
            "{part:?} is not in {:?}; {}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    fn never_says(self, part: &str) -> Self {
        assert!(!self.stderr.contains(part), "{part:?} is in {:?}", self.stderr);
        self
    }

    #[track_caller]
    fn says(self, part: &str) -> Self {
        assert!(self.stderr.contains(part), "{part:?} is not in {:?}", self.stderr);
        self
    }
}
