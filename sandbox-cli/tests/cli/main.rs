//! The `cofferdam` binary, as a user runs it.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "these are tests")]

mod backends;
mod faults;
mod git_url;
mod governance;
mod hosts;
mod mcp;
mod network;
mod run;
mod terminal;
mod toolchains;
mod vault;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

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
        shell.env_remove("CARGO_HOME").env_remove("RUSTUP_HOME");
        shell.env("PATH", path).env("HOME", self.path("home")).env("TMPDIR", self.path("scratch"));
        shell
    }

    fn sh(&self, script: &str) -> Ran {
        let output = self.shell(script).output().unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into();
        Ran {
            code: output.status.code().unwrap_or(-1),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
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
    fn says(self, part: &str) -> Self {
        assert!(self.stderr.contains(part), "{part:?} is not in {:?}", self.stderr);
        self
    }
}
