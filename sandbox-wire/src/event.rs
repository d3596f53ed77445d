//! What the guest says. The host trusts none of it.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::OsBytes;
use crate::contained::Findings;
use crate::sudo::Sudo;

/// A message from the guest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The first message. It keeps this place and form in every version.
    Hello(u32),
    /// The sandbox is isolated, and commands may start.
    Ready,
    /// The lifetime is over, and every process has been killed. Files can still be read.
    Expired(Usage),
    /// The command is running.
    Started,
    /// Flow-control credit.
    Credit(u32),
    /// Final: the command has ended and its output has been sent.
    Exited(Exit),
    /// Final: the request succeeded.
    Done,
    /// Final: the request failed. On the control stream, the whole sandbox did.
    Failed(Failure),
    /// Final: what the sandbox has used.
    Usage(Usage),
    /// Final: the paths that were asked for.
    Paths(Vec<OsBytes>),
    /// A process waits to run a program; answered by `Verdict`.
    Exec(Exec),
    /// The process behind the `Exec` with this id has died.
    Withdrawn(u64),
    /// No process of any command is left.
    Idle,
    /// A DNS message has arrived; answered by `Answer`, or not at all.
    Query {
        /// Who asks.
        client: SocketAddr,
        /// The message.
        packet: Vec<u8>,
    },
    /// A client has connected; answered by `Accept`.
    Connection {
        /// The number by which the host names this connection.
        id: u64,
        /// The address that it dialled.
        to: SocketAddr,
    },
    /// A connection's client sends no more.
    EndOfOutput,
    /// What a contained guest has found; it comes before `Ready`.
    Found(Findings),
    /// No process is left of the commands on these streams, though others still run.
    Finished(Vec<u32>),
    /// Final: what the sandbox is using now.
    CurrentUsage {
        /// Bytes of memory.
        memory: u64,
        /// Bytes that count towards the disk limit.
        disk: u64,
        /// Live processes.
        processes: u32,
    },
    /// A process asks to run a program as another user; answered by `Elevate`, or by a `Verdict` that
    /// refuses. It can be `Withdrawn`.
    Sudo(Sudo),
    /// The command has stopped itself as a job.
    Suspended,
    /// The shell that was the `Exec` with this id has ended. An older kernel may not say how.
    ShellEnded(u64, Option<Status>),
}

/// A program that is about to run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exec {
    /// The number by which the verdict names this request.
    pub id: u64,
    /// The command that it descends from, which may have ended.
    pub stream: u32,
    /// The process.
    pub origin: Origin,
    /// Whether it is the command's first process.
    pub is_first: bool,
    /// Whether it is a shell with a script, whose end `ShellEnded` will report.
    pub is_shell: bool,
    /// The path as given, then the target of each link on the way to the file.
    pub names: Vec<OsBytes>,
    /// The arguments.
    pub args: Vec<OsBytes>,
    /// The working directory.
    pub directory: OsBytes,
}

/// The programs that count as shells, by name.
pub const SHELLS: [&str; 6] = ["ash", "bash", "dash", "fish", "sh", "zsh"];

/// Whether a shell with these arguments has its script among them.
pub fn takes_a_script<'a>(arguments: impl Iterator<Item = &'a [u8]>) -> bool {
    let mut options = arguments.map_while(|argument| argument.strip_prefix(b"-"));
    options.any(|letters| !letters.starts_with(b"-") && letters.contains(&b'c'))
}

/// A process that asks for something.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// Its id.
    pub pid: u32,
    /// Its parent's id.
    pub parent: u32,
    /// When it started, in clock ticks. That tells apart two that have had the same id.
    pub started: u64,
}

/// How a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// What `wait` reported.
    pub status: Status,
    /// The limit that it ran into.
    pub limit: Option<Limit>,
    /// What it used.
    pub usage: Usage,
}

/// A wait status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    /// The command exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
}

/// A limit that a command can run into.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    /// The command's time-out.
    Time,
    /// The sandbox's lifetime.
    Lifetime,
    /// Memory.
    Memory,
    /// Processes or threads.
    Processes,
    /// Disk space.
    Disk,
}

/// Resources used by a command or by the sandbox.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Time on the clock.
    pub elapsed: Duration,
    /// User and system time.
    pub cpu: Duration,
    /// The most resident memory seen at once, in bytes.
    pub peak_memory: u64,
    /// Bytes written to storage.
    pub written: u64,
}

/// Why a request failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The cause, for programs.
    pub fault: Fault,
    /// The cause, for people.
    pub message: String,
}

/// The kind of a [`Failure`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// A system call failed with this Linux error number.
    Errno(i32),
    /// No such program, or no interpreter for it.
    ProgramNotFound,
    /// The program exists and cannot be run.
    NotExecutable,
    /// A limit leaves no room for the request.
    Limit(Limit),
    /// The kernel refused the namespaces.
    Namespaces,
    /// The kernel refused an overlay or an id mapping; copying the tree may still work.
    Layering,
    /// The kernel cannot refer system calls to the guest.
    Watching,
    /// Anything else.
    Other,
}
