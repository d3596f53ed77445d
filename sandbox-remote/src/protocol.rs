//! The messages. A call is one request and one reply, unless its request says that more follow.
//!
//! The client ends a call by dropping its stream. That cancels the work, and frees what the reply named.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use cofferdam_runtime::backend::{CopyOptions, FileOperation};
use cofferdam_runtime::encoding::{self, Encoded};
use cofferdam_runtime::{
    Action, ApplyOptions, Approval, Command, Ending, Exit, LineCounts, Outcome, SyncOptions,
    TerminalSize,
};
use serde::{Deserialize, Serialize};

/// Names something that the server holds for as long as the call that returned it stays open.
pub(crate) type Handle = u64;

#[derive(Serialize, Deserialize)]
pub(crate) struct Call {
    /// The fork that is meant, or `None` for the served sandbox itself.
    pub(crate) fork: Option<Handle>,
    pub(crate) request: Request,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reply<T> {
    pub(crate) result: cofferdam_runtime::Result<T>,
    pub(crate) ending: Option<Ending>,
    pub(crate) time_remaining: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Describe,
    /// The reply comes when the sandbox has ended.
    AwaitEnding,
    Report,
    CurrentUsage,
    ExtendLifetime(Duration),
    Revoke(String),
    Amend(crate::Amendment),
    Stop,
    Destroy,
    ForwardPort {
        port: u16,
        host_port: u16,
    },
    Fork(CopyOptions),
    Process(ProcessRequest),
    /// The reply is the answer. To `OpenReader` the first reply is empty, and each further one has a piece
    /// of the file, until one has none. To `OpenWriter` it is a handle for [`Request::Piece`].
    File(#[serde(with = "encoding")] PathBuf, FileOperation),
    Work(WorkRequest),
    Gate(GateRequest),
    /// The first reply is empty. Each further one has an event in JSON, until one has none.
    Events,
    /// Adds a piece to the file that `OpenWriter` has opened or, with none, finishes it.
    Piece(Handle, Option<Bytes>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ProcessRequest {
    /// The first reply has the process's id, and each further one an event.
    Spawn {
        command: Box<Command>,
        is_background: bool,
    },
    /// Works like `Spawn`, and begins with the process's recent output.
    Attach(u64),
    List,
    RecentOutput(u64),
    Control(u64, ControlRequest),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ControlRequest {
    Write(Bytes),
    CloseInput,
    Signal(i32),
    Resize(TerminalSize),
    Suspend,
    Detach,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum WorkRequest {
    /// The reply has the handle, the changes, the refs and the notes.
    Changes,
    /// The reply is as to `Changes`.
    ChangesWithoutIgnored,
    ChangedFiles,
    /// Each reply is a piece of the patch, and an empty one ends it.
    Patch(Handle, ApplyOptions),
    Commits(Handle),
    Digests(Handle),
    LineCounts(Handle, ApplyOptions),
    Apply(Handle, #[serde(with = "encoding")] PathBuf, ApplyOptions),
    /// The reply has the handle, and the files that were left out.
    Snapshot(CopyOptions),
    /// The reply is JSON, as are those to `Rewind` and `Revert`, because audit records have no other form.
    History,
    /// The reply is as to `Changes`.
    ChangesIn(u64),
    Rewind(u64),
    Revert(u64),
    /// The reply is the id of the new work.
    SaveFork(Option<u64>),
    SaveSystemLayer(#[serde(with = "encoding")] PathBuf),
    LoadSystemLayer(#[serde(with = "encoding")] PathBuf),
    /// The replies are pieces, as for a patch.
    DownloadSnapshot(Handle),
    Restore(Handle),
    Sync(SyncOptions),
    NeedsSync,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum GateRequest {
    /// The reply is the handle of a permit.
    Admit(Action),
    Finish(Handle, Outcome),
    Consult(Action),
    Redact(String),
    /// Each reply lists all that waits for approval, and another follows whenever that changes.
    WatchApprovals,
    /// For as long as this call is open, a person is there to answer.
    Attend,
    Answer(u64, Approval),
}

pub(crate) type LineCountsByPath = Vec<(Encoded, LineCounts)>;

/// A command that runs on, or has ended, whether or not a client is watching it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BackgroundProcess {
    /// The number by which to attach to it.
    pub id: u64,
    /// Its command line, quoted as for a shell.
    pub command: String,
    /// Whether it runs on a terminal.
    pub has_terminal: bool,
    /// When it started.
    pub started: SystemTime,
    /// Whether it is still running.
    pub is_running: bool,
    /// How it ended, if that is known.
    pub exit: Option<Exit>,
}
