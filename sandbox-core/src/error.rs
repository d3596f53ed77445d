//! What can go wrong. A command's own failure is not here: that is an [`Exit`](crate::Exit).

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::text::{first_few, printable};
use crate::{ByteSize, Denial, Limit, Restriction, carried};

/// The result of asking something of a sandbox.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from an application's own sink, approver, broker or backend.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The sandbox could not do what was asked. Names in messages are safe to print on a terminal.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// A value from the caller makes no sense.
    #[error("invalid {what}: {}", printable(reason))]
    Invalid {
        /// Which value, such as "memory limit".
        #[serde(deserialize_with = "carried::word")]
        what: &'static std::primitive::str,
        /// What is wrong with it.
        reason: String,
    },
    /// The workspace cannot be used.
    #[error("cannot use {} as the workspace: {}", printable(location), printable(reason))]
    Workspace {
        /// The directory or URL.
        location: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The backend cannot work on this host.
    #[error("{}; {fix}", printable(reason))]
    Unavailable {
        /// What is missing.
        reason: String,
        /// What to do about it.
        fix: String,
    },
    /// The host refuses namespaces, and nobody has agreed to what the Landlock tier would show.
    #[error(
        "{}, and the weaker Landlock tier would show the sandbox this machine's processes and their arguments; \
     {fix}; or accept that with --tier landlock",
        printable(reason)
    )]
    WeakerTier {
        /// How the host has refused.
        reason: String,
        /// What would let it make namespaces.
        fix: String,
    },

    /// A restriction cannot be enforced as strictly as required.
    #[error("cannot enforce the \"{restriction}\" restriction: {reason}; {fix}")]
    Unenforceable {
        /// The restriction.
        restriction: Restriction,
        /// Why not.
        reason: String,
        /// What to do about it.
        fix: String,
    },
    /// The sandbox has no such program.
    #[error("cannot find {} in the sandbox: {}", printable(program), printable(reason))]
    ProgramNotFound {
        /// The program as it was named.
        #[serde(with = "crate::encoding")]
        program: PathBuf,
        /// What exactly is missing.
        reason: String,
    },
    /// The program exists, but cannot be run.
    #[error("cannot run {}: {}", printable(program), printable(reason))]
    NotExecutable {
        /// The program as it was named.
        #[serde(with = "crate::encoding")]
        program: PathBuf,
        /// Why not.
        reason: String,
    },
    /// A limit leaves no room for the request.
    #[error("the sandbox has reached its {0} limit; free some of it, or raise the limit")]
    LimitReached(Limit),
    /// An operation on a file failed, in the sandbox or on the host.
    #[error("cannot {action} {}: {}", printable(path), printable(source.to_string()))]
    Io {
        /// What was being done, such as "read".
        #[serde(deserialize_with = "carried::word")]
        action: &'static std::primitive::str,
        /// The path that the operation failed on.
        #[serde(with = "crate::encoding")]
        path: PathBuf,
        /// The cause.
        #[serde(with = "carried::cause")]
        source: io::Error,
    },
    /// The policy or an approver refused.
    #[error("{0}")]
    Denied(Box<Denial>),
    /// The host's files changed too. Nothing was applied.
    #[error(
        "nothing was applied, because of a conflict with changes on the host in {}",
        first_few(paths)
    )]
    Conflict {
        /// The files that changed on both sides.
        #[serde(with = "crate::encoding")]
        paths: Vec<PathBuf>,
    },
    /// The sandbox has changed the same files as the user. Nothing was synced.
    #[error(
        "nothing was synced, because of a conflict with the sandbox's changes in {}; make them agree on either side",
        first_few(paths)
    )]
    SyncConflict {
        /// The files that changed on both sides.
        #[serde(with = "crate::encoding")]
        paths: Vec<PathBuf>,
    },
    /// Later steps have changed the same lines as the one to take out. Nothing was reverted.
    #[error(
        "nothing was reverted, because of a conflict with later changes in {}; revert those first, or rewind",
        first_few(paths)
    )]
    RevertConflict {
        /// The files that both have changed.
        #[serde(with = "crate::encoding")]
        paths: Vec<PathBuf>,
    },
    /// A merge, a rebase or the like is unfinished, so nothing was done. This says whose it is.
    #[error("{}", printable(.0))]
    Unfinished(String),
    /// Freezing the directory would copy more than `Workspace::copy_limit`.
    /// Nothing has been copied.
    #[error(
        "a sandbox on {} would first copy {size}, most of it in {}; show a large directory live \
         with --read, leave it out with --hide, or allow the copy with --copy-limit",
        printable(directory),
        sizes(largest)
    )]
    TooLargeToCopy {
        /// The user's directory.
        #[serde(with = "crate::encoding")]
        directory: PathBuf,
        /// How much would be copied.
        size: ByteSize,
        /// The largest of its entries, the largest first.
        #[serde(with = "crate::encoding")]
        largest: Vec<(PathBuf, ByteSize)>,
    },
    /// The audit sink failed, so the action was refused or its end went unrecorded.
    #[error("cannot write the audit record: {0}")]
    Audit(
        #[source]
        #[serde(with = "carried::message")]
        BoxError,
    ),
    /// The guest sent something that it must not. The sandbox has been ended.
    #[error("the sandbox broke the protocol and was ended: {}", printable(.0))]
    Protocol(String),
    /// The sandbox has outlived its lifetime.
    #[error("the sandbox has reached the end of its lifetime; create a new one, with a longer one")]
    Expired,
    /// The sandbox is gone, for this reason.
    #[error("the sandbox has ended: {}", printable(.0))]
    Ended(String),
    /// What the backend runs on, such as a cluster, has refused or ended the sandbox.
    #[error("{problem}: {}; {}", printable(reason), problem.fix())]
    Platform {
        /// What kind of trouble it is.
        problem: PlatformProblem,
        /// What the platform says.
        reason: String,
    },
    /// Any other failure of a backend or a broker.
    #[error(transparent)]
    Other(#[serde(with = "carried::message")] BoxError),
}

/// The kind of an [`Error::Platform`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PlatformProblem {
    /// A quota has no room for it now.
    #[error("the quota is full")]
    QuotaFull,
    /// No machine has taken it in time.
    #[error("the sandbox has not been placed")]
    Unschedulable,
    /// An image cannot be fetched.
    #[error("an image cannot be pulled")]
    ImagePull,
    /// The sandbox has been ended to make room, or for using too much.
    #[error("the sandbox was evicted")]
    Evicted,
    /// The connection to it has broken, which ends it.
    #[error("the connection to the sandbox was lost")]
    ConnectionLost,
    /// The platform still asked for patience after several tries.
    #[error("the platform is throttling requests")]
    Throttled,
    /// The platform's own rules forbid it.
    #[error("the platform has refused")]
    Refused,
}

impl PlatformProblem {
    fn fix(self) -> &'static str {
        match self {
            Self::QuotaFull => "destroy other sandboxes, lower the limits or raise the quota",
            Self::Unschedulable => "lower the limits, check where it may run, or wait longer",
            Self::ImagePull => "check its name, that it has been pushed, and the pull secrets",
            Self::Evicted | Self::ConnectionLost => "create a new one",
            Self::Throttled => "try again later, with fewer at once",
            Self::Refused => "\"cofferdam doctor\" checks the set-up",
        }
    }
}

impl Error {
    /// An [`Error::Other`].
    pub fn other(cause: impl Into<BoxError>) -> Self {
        Self::Other(cause.into())
    }

    /// An [`Error::Invalid`].
    pub fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { what, reason: reason.into() }
    }

    /// An [`Error::Io`].
    pub fn io(action: &'static str, path: impl AsRef<Path>, source: impl Into<io::Error>) -> Self {
        Self::Io { action, path: path.as_ref().into(), source: source.into() }
    }

    /// The kind of a failed file operation, such as `NotFound`.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { source, .. } => Some(source.kind()),
            _ => None,
        }
    }
}

/// The result has the nearest kind, and `downcast` gets the error itself back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Io { source, .. } => source.kind(),
            Error::Invalid { .. } => io::ErrorKind::InvalidInput,
            Error::ProgramNotFound { .. } => io::ErrorKind::NotFound,
            Error::Denied(_) | Error::NotExecutable { .. } => io::ErrorKind::PermissionDenied,
            Error::LimitReached(Limit::Disk) => io::ErrorKind::StorageFull,
            Error::Expired | Error::Ended(_) => io::ErrorKind::BrokenPipe,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

fn sizes(entries: &[(PathBuf, ByteSize)]) -> String {
    let entries = entries.iter().map(|(path, size)| format!("{} ({size})", printable(path)));
    entries.collect::<Vec<_>>().join(", ")
}
