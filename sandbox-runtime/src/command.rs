//! What to run.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::gate::Lineage;
use crate::text::command_line;
use crate::{ByteSize, Error, Result, check_duration};

/// Linux's limit for one argument or variable.
const LONGEST_WORD: usize = 128 << 10;
/// Linux's usual limit for all of them.
const LONGEST_COMMAND: usize = 2 << 20;
/// The name of the user that commands run as by default.
const OWN_USER: &str = "sandbox";
const LONGEST_USER: usize = 256;

/// A command to run in a sandbox. It reads like [`std::process::Command`], but is passed by value.
///
/// ```
/// # use {cofferdam_runtime::Command, std::time::Duration};
/// let command = Command::new("cargo").arg("test").current_dir("api").timeout(Duration::from_secs(60));
/// assert_eq!(command.to_string(), "cargo test");
/// ```
#[derive(Clone, Serialize, Deserialize)]
#[must_use]
pub struct Command {
    #[serde(with = "crate::encoding")]
    argv: Vec<OsString>,
    #[serde(with = "crate::encoding")]
    env: BTreeMap<OsString, OsString>,
    #[serde(with = "crate::encoding")]
    directory: Option<PathBuf>,
    timeout: Option<Duration>,
    has_input: bool,
    pub(crate) input: Option<Bytes>,
    terminal: Option<TerminalSize>,
    is_suspendable: bool,
    pub(crate) capture_limit: ByteSize,
    user: Option<String>,
    #[serde(skip)]
    pub(crate) lineage: Option<Lineage>,
}

impl Command {
    /// Runs a program, looked up on the sandbox's `PATH`. Its input is empty.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            argv: vec![program.as_ref().into()],
            env: BTreeMap::new(),
            directory: None,
            timeout: None,
            has_input: false,
            input: None,
            terminal: None,
            is_suspendable: false,
            capture_limit: ByteSize::mib(8),
            user: None,
            lineage: None,
        }
    }

    /// Runs a script with `/bin/sh -c`.
    pub fn shell(script: impl AsRef<OsStr>) -> Self {
        Self::new("/bin/sh").arg("-c").arg(script)
    }

    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.argv.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Sets a variable, on top of the sandbox's own.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Sets the working directory. A relative one starts from the workspace, which is the default.
    pub fn current_dir(self, directory: impl AsRef<Path>) -> Self {
        Self { directory: Some(directory.as_ref().into()), ..self }
    }

    /// Runs it as a user of the image, such as `root`, given by name or id. For any user but the
    /// sandbox's own, which is `sandbox`, the policy must [grant root](crate::Policy::root).
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()).filter(|user| user != OWN_USER), ..self }
    }

    /// Sets a time-out. After it, all of the command's processes get SIGTERM, and SIGKILL a second
    /// later.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Gives it these bytes as its whole input.
    pub fn stdin(self, input: impl Into<Bytes>) -> Self {
        Self { has_input: true, input: Some(input.into()), ..self }
    }

    /// Keeps its input open, for [`ChildHandle::write`](crate::ChildHandle::write).
    pub fn stdin_piped(self) -> Self {
        Self { has_input: true, input: None, ..self }
    }

    /// Runs it on a terminal, with its input open. All output then arrives as standard output.
    pub fn terminal(self, size: TerminalSize) -> Self {
        Self { has_input: true, terminal: Some(size), ..self }
    }

    /// Lets a command on a terminal stop itself, as an editor does for its `suspend`. The caller then gets
    /// [`Event::Suspended`](crate::Event::Suspended), and must continue it. Otherwise such a command runs on.
    pub fn suspendable(self) -> Self {
        Self { is_suspendable: true, ..self }
    }

    /// How much of each output to keep when capturing: the first and the last half. 8 MiB by default.
    pub fn capture_limit(self, capture_limit: ByteSize) -> Self {
        Self { capture_limit, ..self }
    }

    /// The program, then its arguments.
    pub fn get_argv(&self) -> &[OsString] {
        &self.argv
    }

    /// The variables that were set.
    pub fn get_envs(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.env.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()))
    }

    /// The working directory, if one was set.
    pub fn get_current_dir(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    /// The user, unless it is the sandbox's own.
    pub fn get_user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The time-out, if one was set.
    pub fn get_timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// The terminal's size, if it runs on one.
    pub fn get_terminal(&self) -> Option<TerminalSize> {
        self.terminal
    }

    /// How much of each output is kept when capturing.
    pub fn get_capture_limit(&self) -> ByteSize {
        self.capture_limit
    }

    /// Whether it may stop itself.
    pub fn is_suspendable(&self) -> bool {
        self.is_suspendable
    }

    /// Whether input will be written to it.
    pub fn has_input(&self) -> bool {
        self.has_input
    }

    /// Where to take the programs that it starts, if the gate is watching. This is for backends.
    pub fn get_lineage(&self) -> Option<&Lineage> {
        self.lineage.as_ref()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.argv.first().is_none_or(|program| program.is_empty()) {
            return Err(Error::invalid("command", "the program's name is empty"));
        }
        if self.user.as_ref().is_some_and(|user| !(1..=LONGEST_USER).contains(&user.len())) {
            return Err(Error::invalid("user", "the name must have from 1 to 256 bytes"));
        }
        for (name, value) in self.get_envs() {
            check_variable(name, value)?;
        }
        for argument in &self.argv {
            check_word("argument", argument)?;
        }
        let words = self.argv.iter().chain(self.env.keys()).chain(self.env.values());
        if words.map(|word| word.len() + 1).sum::<usize>() > LONGEST_COMMAND {
            return Err(Error::invalid("command", "its arguments and variables exceed 2 MiB"));
        }
        self.timeout.map_or(Ok(()), |timeout| check_duration("time-out", timeout))
    }
}

pub(crate) fn check_variable(name: &OsStr, value: &OsStr) -> Result<()> {
    if name.is_empty() || name.as_encoded_bytes().contains(&b'=') {
        return Err(Error::invalid(
            "variable",
            format!("the name {name:?} is empty or holds \"=\""),
        ));
    }
    check_word("variable", name).and_then(|()| check_word("variable", value))
}

fn check_word(what: &'static str, word: &OsStr) -> Result<()> {
    if word.as_encoded_bytes().contains(&0) {
        Err(Error::invalid(what, "it holds a NUL byte"))
    } else if word.len() >= LONGEST_WORD {
        Err(Error::invalid(what, "it exceeds 128 KiB; pass it as input or in a file"))
    } else {
        Ok(())
    }
}

/// The command line, quoted as for a shell.
impl fmt::Display for Command {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&command_line(&self.argv))
    }
}

/// Leaves out the input and the values of variables, which may be secret.
impl fmt::Debug for Command {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Command").field("argv", &self.argv))
            .field("env", &self.env.keys())
            .field("directory", &self.directory)
            .field("user", &self.user)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    rows: u16,
    columns: u16,
}

impl TerminalSize {
    /// A terminal of this height and width.
    pub const fn new(rows: u16, columns: u16) -> Self {
        Self { rows, columns }
    }

    /// The height.
    pub const fn rows(self) -> u16 {
        self.rows
    }

    /// The width.
    pub const fn columns(self) -> u16 {
        self.columns
    }
}

/// A signal, numbered as on Linux.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signal(u8);

impl Signal {
    /// SIGHUP.
    pub const HANG_UP: Self = Self(1);
    /// SIGINT.
    pub const INTERRUPT: Self = Self(2);
    /// SIGQUIT.
    pub const QUIT: Self = Self(3);
    /// SIGKILL. It ends every process of the command, even those that left its group.
    pub const KILL: Self = Self(9);
    /// SIGUSR1.
    pub const USER_1: Self = Self(10);
    /// SIGUSR2.
    pub const USER_2: Self = Self(12);
    /// SIGTERM.
    pub const TERMINATE: Self = Self(15);
    /// SIGCONT.
    pub const CONTINUE: Self = Self(18);
    /// SIGSTOP.
    pub const STOP: Self = Self(19);

    /// The signal with this number, from 1 to 64.
    pub fn from_number(number: i32) -> Option<Self> {
        (1..=64).contains(&number).then_some(Self(number as u8))
    }

    /// The signal's number.
    pub fn number(self) -> i32 {
        self.0.into()
    }
}
