//! Runs the host's git so that nothing of a sandbox's can make it run code: no hook, no monitor, no
//! attribute from the work tree, and no lazy fetch.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::spool::Spool;

/// The most that is read of one command's output. A crafted tree can list without end.
const LARGEST_OUTPUT: u64 = 512 << 20;
const LONGEST_STDERR: u64 = 1000;
const SETTINGS: [&str; 5] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "gc.auto=0",
    "log.showSignature=false",
    "protocol.allow=never",
];
const EMPTY_TREE_SHA1: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";
const EMPTY_TREE_SHA256: &str = "6ef19b41225c5369f1c104d45d8d85efa9b057b53b14b4b9b939dd74decc5321";

pub(super) fn is_empty_blob(id: &str) -> bool {
    id == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
        || id == "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813"
}

pub(crate) fn is_installed() -> bool {
    static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| host_git().is_ok());
    *IS_INSTALLED
}

/// A command that starts the git on `PATH`, by its absolute path.
///
/// Given a bare name and a new environment, the standard library would fork the application to search for it,
/// which takes longer the more memory that has. A relative directory of `PATH` would lead into a work tree.
pub fn host_git() -> io::Result<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).filter(|directory| directory.is_absolute());
    let is_program = |file: &PathBuf| file.is_file() && access(file, Access::EXEC_OK).is_ok();
    let program = directories.map(|directory| directory.join("git")).find(is_program);
    Ok(Command::new(program.ok_or(Errno::NOENT)?))
}

/// One repository to run git in.
#[derive(Clone)]
pub(crate) struct Git {
    directory: PathBuf,
    work_tree: PathBuf,
    is_sha256: bool,
    variables: Vec<(&'static str, OsString)>,
}

impl Git {
    /// A repository of the user's, with the user's own configuration.
    pub(crate) fn of_user(git_directory: &Path, work_tree: &Path, is_sha256: bool) -> Self {
        let mut git = Self::new(git_directory, work_tree, is_sha256);
        git.variables.push(("GIT_ATTR_SOURCE", git.empty_tree().into()));
        for name in ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM"] {
            git.variables.extend(std::env::var_os(name).map(|value| (name, value)));
        }
        git
    }

    /// A repository that we have put together, with no configuration but its own.
    pub(crate) fn isolated(git_directory: &Path, work_tree: &Path, is_sha256: bool) -> Self {
        let git = Self::new(git_directory, work_tree, is_sha256);
        git.with("GIT_CONFIG_GLOBAL", "/dev/null").with("GIT_CONFIG_NOSYSTEM", "1")
    }

    fn new(git_directory: &Path, work_tree: &Path, is_sha256: bool) -> Self {
        let directory = git_directory.into();
        let variables = Vec::new();
        Self { directory, work_tree: work_tree.into(), is_sha256, variables }
            .with("GIT_LITERAL_PATHSPECS", "1")
            .with("GIT_DIR", git_directory)
            .with("GIT_WORK_TREE", work_tree)
            .with("GIT_NO_LAZY_FETCH", "1")
            .with("GIT_NO_REPLACE_OBJECTS", "1")
            .with("LC_ALL", "C")
            .with("PATH", std::env::var_os("PATH").unwrap_or_default())
    }

    pub(crate) fn with(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name, value.as_ref().into()));
        self
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    pub(crate) fn work_tree(&self) -> &Path {
        &self.work_tree
    }

    pub(crate) fn empty_tree(&self) -> &'static str {
        if self.is_sha256 { EMPTY_TREE_SHA256 } else { EMPTY_TREE_SHA1 }
    }

    /// The id that stands for no object.
    pub(crate) fn null_id(&self) -> String {
        "0".repeat(self.empty_tree().len())
    }

    /// False as well if git cannot tell, as for a tag of a tree.
    pub(crate) fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        self.text(&["merge-base", "--is-ancestor", older, newer]).is_ok()
    }

    /// Returns the output as text, without its last line break.
    pub(crate) fn text(&self, args: &[&str]) -> io::Result<String> {
        let output = String::from_utf8(self.bytes(args, io::empty())?).map_err(io::Error::other)?;
        Ok(output.trim_end_matches('\n').into())
    }

    /// Asks a question to which git answers "none" with status 1 and no message.
    pub(crate) fn optional_text(&self, args: &[&str]) -> io::Result<Option<String>> {
        let ended = self.run(args, io::empty(), |stdout| io::read_to_string(stdout))?;
        if ended.code == Some(1) && ended.complaint.is_empty() {
            return Ok(None);
        }
        ended.check(args).map(|()| Some(ended.value.trim_end_matches('\n').into()))
    }

    /// Runs a listing that must be whole. git only warns about what it leaves out.
    pub(crate) fn whole_listing(&self, args: &[&str]) -> io::Result<String> {
        let ended = self.run(args, io::empty(), |stdout| io::read_to_string(stdout))?;
        if !ended.complaint.is_empty() {
            return Err(ended.error(args));
        }
        ended.check(args).map(|()| ended.value)
    }

    /// Runs a command that answers each line of its input with one of its own.
    pub(crate) fn answers(
        &self,
        args: &[&str],
        asked: impl Iterator<Item = impl Display>,
    ) -> io::Result<Vec<String>> {
        let input: String = asked.map(|line| format!("{line}\n")).collect();
        let output = self.bytes(args, input.as_bytes())?;
        Ok(String::from_utf8_lossy(&output).lines().map(str::to_owned).collect())
    }

    pub(crate) fn bytes(&self, args: &[&str], input: impl Read) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        self.stream(args, input, |stdout| {
            if stdout.take(LARGEST_OUTPUT).read_to_end(&mut output)? as u64 == LARGEST_OUTPUT {
                return Err(io::Error::other("git's output exceeds 512 MiB"));
            }
            Ok(())
        })?;
        Ok(output)
    }

    /// Hands the output to `consume`, which must read all of it.
    pub(crate) fn stream<T>(
        &self,
        args: &[&str],
        input: impl Read,
        consume: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> io::Result<T> {
        let ended = self.run(args, input, consume)?;
        ended.check(args).map(|()| ended.value)
    }

    fn run<T>(
        &self,
        args: &[&str],
        mut input: impl Read,
        consume: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> io::Result<Ended<T>> {
        // With files for its input and its errors, git can never wait for us while we wait for it.
        let mut stdin = Spool::new()?;
        io::copy(&mut input, &mut stdin.file)?;
        stdin.file.rewind()?;
        let mut stderr = Spool::new()?;

        let mut command = host_git()?;
        for setting in SETTINGS {
            command.args(["-c", setting]);
        }
        command.args(args).env_clear().envs(self.variables.clone()).current_dir(&self.work_tree);
        // Out of reach of Ctrl-C, so that git is never cut off between two of its steps.
        command.process_group(0);
        command
            .stdin(stdin.file.try_clone()?)
            .stdout(Stdio::piped())
            .stderr(stderr.file.try_clone()?);
        let mut child = command.spawn()?;
        let consumed = match child.stdout.take() {
            Some(mut stdout) => consume(&mut stdout),
            None => Err(io::ErrorKind::BrokenPipe.into()),
        };
        // If we have stopped reading, git ends at its next write.
        let status = child.wait()?;

        let mut complaint = Vec::new();
        stderr.file.rewind()?;
        stderr.take(LONGEST_STDERR).read_to_end(&mut complaint)?;
        let complaint = String::from_utf8_lossy(&complaint);
        let complaint = complaint.split_whitespace().collect::<Vec<_>>().join(" ");
        Ok(Ended { value: consumed?, code: status.code(), complaint })
    }
}

struct Ended<T> {
    value: T,
    code: Option<i32>,
    complaint: String,
}

impl<T> Ended<T> {
    fn check(&self, args: &[&str]) -> io::Result<()> {
        if self.code == Some(0) { Ok(()) } else { Err(self.error(args)) }
    }

    fn error(&self, args: &[&str]) -> io::Error {
        let name = args.first().unwrap_or(&"");
        io::Error::other(format!("git {name} failed: {}", self.complaint))
    }
}
