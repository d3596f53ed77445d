//! What the host says.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::OsBytes;
use crate::contained::Contained;

/// A message from the host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// The first message. It keeps this place and form in every version.
    Hello(u32),
    /// The second message; answered by `Ready`.
    Configure(Config),
    /// Starts a command; answered by `Started`, output, then `Exited`.
    Spawn(Spawn),
    /// Sends a signal to a command's process group.
    Signal(i32),
    /// Resizes a command's terminal.
    Resize(TerminalSize),
    /// No more data follows on this stream.
    EndOfInput,
    /// Abandons the stream and kills its command. Nothing more is sent on it.
    Cancel,
    /// Flow-control credit.
    Credit(u32),
    /// Sends part of a regular file, following links.
    Read {
        /// The file.
        path: OsBytes,
        /// Where to start.
        offset: u64,
        /// The most to send.
        length: u64,
    },
    /// Replaces a file with the data that follows, making its parents.
    Write(OsBytes),
    /// Removes a file or a whole tree.
    Remove(OsBytes),
    /// Sends the entries of a tree.
    Walk(Walk),
    /// Sends named entries with their content, following no link beneath `root`.
    Fetch {
        /// The directory that the paths are relative to.
        root: OsBytes,
        /// The entries.
        paths: Vec<OsBytes>,
    },
    /// Unpacks the entries that follow at this path. `Removed` removes what is there, and
    /// `WholeDirectory` is a directory that takes the place of any file, and its mode even if it exists.
    Unpack(OsBytes),
    /// From here on, what is written to this tree, the workspace or a volume, is a change.
    MarkUnchanged(OsBytes),
    /// Sends the entries of this tree that may have changed, with no content.
    Changes {
        /// The tree.
        root: OsBytes,
        /// The directories in it whose content is of no interest.
        skipped: Vec<OsBytes>,
    },
    /// Answered by `Usage`.
    Usage,
    /// Kills every process; answered by `Usage`, after which the guest exits.
    Shutdown,
    /// Answered by `Paths`: this path with its links resolved, as far as it exists.
    Resolve(OsBytes),
    /// Answered by `Paths`: the targets of the links on the way to this command's program.
    Aliases(Spawn),
    /// Lets an `Exec` go on, or fails it.
    Verdict {
        /// Which one.
        id: u64,
        /// If it is refused, a line for the process's standard error.
        refusal: Option<String>,
    },
    /// Answers a `Query`, once the guest listens where the answer leads.
    Answer {
        /// Who asked.
        client: SocketAddr,
        /// The DNS message.
        packet: Vec<u8>,
        /// The name's address, and the ports to listen on there.
        listen: Option<(Ipv4Addr, Vec<u16>)>,
    },
    /// Takes the `Connection` with this id. Its bytes then flow on this stream, in both directions.
    Accept(u64),
    /// Whether a connection waits for a person, which stops the clock of its command.
    Waiting(bool),
    /// Closes a connection once our data has been delivered; answered by `Done`.
    Close,
    /// Moves the end of the lifetime later; answered by `Usage`.
    ExtendLifetime(Duration),
    /// Connects to this port on loopback. Bytes then flow as after `Accept`.
    Dial(u16),
    /// Works like `Unpack`, for what does not count towards the disk limit.
    Load(OsBytes),
    /// Gives a volume a disk limit of its own, in bytes; answered by `Done`.
    LimitVolume(OsBytes, u64),
    /// Makes what was loaded into a machine read-only; answered by `Done`. No command starts before it.
    Seal,
    /// Kills every process, and starts no more; answered by `Usage`. Files can still be read.
    Stop,
    /// Answered by `Paths`: the directory that a command would reach by this path, with no link in it.
    ResolveDirectory(OsBytes),
    /// Answered by `CurrentUsage`.
    CurrentUsage,
    /// Stops the command on this stream as a job; answered by `Done`. It fails if the command
    /// manages jobs itself.
    Suspend(u32),
    /// Grants the `Sudo` with this id, as this command.
    Elevate(u64, Spawn),
    /// Sends all that is in this directory or, with none, in the system layer, as a layer.
    PackLayer(Option<OsBytes>),
    /// Lays the entries that follow over this directory or, with none, over the system.
    UnpackLayer(Option<OsBytes>),
    /// Adds the data that follows to the end of a file, making the file and its parents.
    Append(OsBytes),
    /// Makes a directory and its parents, unless it exists; answered by `Done`.
    CreateDirectory(OsBytes),
    /// Gives the first path the name of the second; answered by `Done`.
    Rename(OsBytes, OsBytes),
    /// Sets the permission bits of what a path leads to; answered by `Done`.
    SetMode(OsBytes, u32),
    /// Works like `Resolve`, with no more rights than a command has.
    RealPath(OsBytes),
    /// Asks every process to end; answered by `Done` once all have, or after this long.
    Terminate(Duration),
    /// Replaces the addresses and ports that rules name; answered by `Done`.
    Addresses(Vec<(RangeInclusive<IpAddr>, u16)>),
}

impl Request {
    /// Whether a sandbox that has been stopped must refuse this.
    pub fn needs_a_live_sandbox(&self) -> bool {
        matches!(
            self,
            Self::Spawn(_)
                | Self::Aliases(_)
                | Self::Write(_)
                | Self::Append(_)
                | Self::CreateDirectory(_)
                | Self::Rename(..)
                | Self::SetMode(..)
                | Self::Unpack(_)
                | Self::UnpackLayer(_)
                | Self::Remove(_)
                | Self::Dial(_)
                | Self::ExtendLifetime(_)
        )
    }
}

/// What the guest must know before the first command.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    /// Where the workspace is.
    pub workspace: OsBytes,
    /// Bytes of memory.
    pub memory: u64,
    /// Bytes written to disk.
    pub disk: u64,
    /// Live processes.
    pub processes: u32,
    /// How long the sandbox lives.
    pub lifetime: Option<Duration>,
    /// The addresses and ports that rules name, if the sandbox has a gateway.
    pub gateway: Option<Vec<(RangeInclusive<IpAddr>, u16)>>,
    /// The plan for a guest that did not build its own isolation.
    pub contained: Option<Contained>,
}

/// A command.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    /// The program, then its arguments.
    pub argv: Vec<OsBytes>,
    /// The whole environment, as `NAME=value`.
    pub env: Vec<OsBytes>,
    /// The working directory.
    pub directory: OsBytes,
    /// When to stop it.
    pub timeout: Option<Duration>,
    /// Whether input follows. Otherwise it reads end of file.
    pub has_input: bool,
    /// Runs it on a terminal of this size.
    pub terminal: Option<TerminalSize>,
    /// Whether it may stop itself as a job.
    pub is_suspendable: bool,
    /// The user to run as, by name or id, unless that is the sandbox's own.
    pub user: Option<String>,
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Height.
    pub rows: u16,
    /// Width.
    pub columns: u16,
}

/// Which entries to send.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Walk {
    /// The first entry.
    pub root: OsBytes,
    /// Whether to look through `root` if it is a link. Links beneath it are never followed.
    pub follow_root: bool,
    /// How many levels beneath the root to send; all of them if absent.
    pub depth: Option<u16>,
    /// Whether files are followed by their bytes.
    pub content: bool,
    /// Whether to fail where a command would lack permission. Otherwise, everything is read.
    pub as_command: bool,
}
