//! What a policy decides on.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Push;
use crate::network::{Endpoint, HttpRequest};
use crate::text::{command_line, printable};

/// Something that a sandbox is about to do. It displays exactly, and safely for a terminal.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Run a program.
    Run(Invocation),
    /// Use a file through the sandbox's API.
    File(FileUse),
    /// Use one of the host application's tools.
    Tool(ToolUse),
    /// Use the credential of this name.
    Credential(String),
    /// Apply changes to a host directory.
    Apply(Apply),
    /// Look up this name. Nothing leaves the host for it before a connection is let through.
    Resolve(String),
    /// Open a TCP connection.
    Connect(Endpoint),
    /// Send an HTTP request that the gateway can see.
    Request(HttpRequest),
    /// Run a program as root, or as any other user than the sandbox's own. Only a policy that says
    /// so in [`Policy::root`](crate::Policy::root) is asked; with any other, this is denied.
    RunAs(RunAs),
    /// Make a sandbox from an image.
    Image(ImageUse),
    /// Fetch from the git remote of this name, through the host.
    Fetch(String),
    /// Move one branch or tag of a git remote, through the host.
    Push(Push),
}

impl Action {
    /// Running a program with these arguments.
    pub fn run(
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Self {
        Self::Run(Invocation::new(program, args))
    }

    /// Running a program with these arguments as this user.
    pub fn run_as(
        user: impl Into<String>,
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Self {
        Self::RunAs(RunAs::new(user, Invocation::new(program, args)))
    }

    /// Using the image of this name, which also goes by these other spellings.
    pub fn image(name: impl Into<String>, spellings: Vec<String>) -> Self {
        Self::Image(ImageUse { name: name.into(), spellings })
    }

    /// Using the file at this absolute path, in a sandbox whose workspace is at that one.
    pub fn file(access: Access, path: impl AsRef<Path>, workspace: impl AsRef<Path>) -> Self {
        let in_workspace = path.as_ref().strip_prefix(workspace).ok().map(Into::into);
        Self::File(FileUse { access, path: path.as_ref().into(), real_path: None, in_workspace })
    }

    /// Using the application's tool of this name.
    pub fn tool(name: impl Into<String>) -> Self {
        Self::Tool(ToolUse { name: name.into(), input: None })
    }

    /// Gives the use of a tool an input that the approver and the audit trail should see, such as code.
    /// Any other action stays as it is.
    #[must_use]
    pub fn with_input(mut self, input: impl Into<String>) -> Self {
        if let Self::Tool(tool) = &mut self {
            tool.input = Some(input.into());
        }
        self
    }

    /// Applying changes to these relative paths in a host directory.
    pub fn apply(
        directory: impl AsRef<Path>,
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
    ) -> Self {
        let paths = paths.into_iter().map(Into::into).collect();
        Self::Apply(Apply { directory: directory.as_ref().into(), paths })
    }
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run(invocation) => write!(formatter, "run {invocation}"),
            Self::File(FileUse { access, path, .. }) => {
                write!(formatter, "{access} {}", printable(path))
            }
            Self::Tool(tool) => write!(formatter, "use the tool {}", printable(&tool.name)),
            Self::Credential(name) => write!(formatter, "use the credential {}", printable(name)),
            Self::Resolve(name) => write!(formatter, "look up {}", printable(name)),
            Self::Connect(endpoint) => write!(formatter, "connect to {endpoint}"),
            Self::Request(request) => request.fmt(formatter),
            Self::RunAs(RunAs { user, invocation, .. }) => {
                write!(formatter, "run {invocation} as {}", printable(user))
            }
            Self::Image(image) => write!(formatter, "use the image {}", printable(&image.name)),
            Self::Fetch(remote) => write!(formatter, "fetch from {}", printable(remote)),
            Self::Push(push) => push.fmt(formatter),
            Self::Apply(Apply { directory, paths }) => {
                let plural = if paths.len() == 1 { "" } else { "s" };
                write!(
                    formatter,
                    "apply {} change{plural} to {}",
                    paths.len(),
                    printable(directory)
                )
            }
        }
    }
}

/// A program with its arguments.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Invocation {
    /// The program, as it was named.
    #[serde(with = "crate::encoding")]
    pub program: PathBuf,
    /// If it is a link, the target of each link on the way to the file.
    #[serde(with = "crate::encoding")]
    pub aliases: Vec<PathBuf>,
    /// The program's arguments.
    #[serde(with = "crate::encoding")]
    pub args: Vec<OsString>,
    /// The working directory, if it is known.
    #[serde(with = "crate::encoding")]
    pub directory: Option<PathBuf>,
}

impl Invocation {
    /// A program with these arguments.
    pub fn new(
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Self {
        let args = args.into_iter().map(|argument| argument.as_ref().into()).collect();
        Self { program: program.as_ref().into(), aliases: Vec::new(), args, directory: None }
    }

    /// The program, then its arguments.
    pub fn words(&self) -> impl Iterator<Item = &OsStr> {
        [self.program.as_os_str()].into_iter().chain(self.args.iter().map(OsString::as_os_str))
    }
}

/// The command line, quoted as for a shell.
impl fmt::Display for Invocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&command_line(self.words()))
    }
}

/// The running of a program as another user.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunAs {
    /// The user's name or id, as it was given.
    pub user: String,
    /// The program.
    pub invocation: Invocation,
    /// The variables that `sudo` was asked to pass on, each as `NAME=value`. They can change what the
    /// program does.
    pub env: Vec<String>,
}

impl RunAs {
    /// Running a program as this user, with no variables passed on.
    pub fn new(user: impl Into<String>, invocation: Invocation) -> Self {
        Self { user: user.into(), invocation, env: Vec::new() }
    }
}

/// The use of an image.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageUse {
    /// The image's name or path, as it was given.
    pub name: String,
    /// All that a rule may know it by: its registry, its repository with and without the registry and
    /// the tag, and its digests.
    pub spellings: Vec<String>,
}

/// Whether a file is looked at or changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Access {
    /// Read, list, describe or copy out.
    Read,
    /// Write, remove or copy in.
    Write,
}

crate::display_as_stored!(Access);

/// The use of a file through the sandbox's API.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileUse {
    /// How it is used.
    pub access: Access,
    /// The file's absolute path in the sandbox, with no `.` or `..`. Wherever the workspace and the home
    /// are, this knows them as `/workspace` and `/home/sandbox`, unless the caller has chosen a path.
    #[serde(with = "crate::encoding")]
    pub path: PathBuf,
    /// The path that the file really has, if that is another.
    #[serde(with = "crate::encoding")]
    pub real_path: Option<PathBuf>,
    /// The file's path relative to the workspace, if it is in there.
    #[serde(with = "crate::encoding")]
    pub in_workspace: Option<PathBuf>,
}

/// The use of one of the application's tools.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolUse {
    /// The name that rules match.
    pub name: String,
    /// What the tool is given, if no other action would show that.
    pub input: Option<String>,
}

/// The applying of changes.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Apply {
    /// The host directory.
    #[serde(with = "crate::encoding")]
    pub directory: PathBuf,
    /// What changes in it.
    #[serde(with = "crate::encoding")]
    pub paths: Vec<PathBuf>,
}
