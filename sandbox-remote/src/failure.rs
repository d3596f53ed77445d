//! An error on its way to a client, which gets the same variant with the same message.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use cofferdam_core::{Denial, Error, Limit, PlatformProblem, Restriction, encoding};
use serde::{Deserialize, Serialize};

/// A kind travels as its position here. Any other becomes `Other`.
const KINDS: [ErrorKind; 18] = [
    ErrorKind::NotFound,
    ErrorKind::PermissionDenied,
    ErrorKind::AlreadyExists,
    ErrorKind::AddrInUse,
    ErrorKind::BrokenPipe,
    ErrorKind::NotADirectory,
    ErrorKind::IsADirectory,
    ErrorKind::DirectoryNotEmpty,
    ErrorKind::ReadOnlyFilesystem,
    ErrorKind::InvalidInput,
    ErrorKind::InvalidData,
    ErrorKind::TimedOut,
    ErrorKind::StorageFull,
    ErrorKind::FileTooLarge,
    ErrorKind::ResourceBusy,
    ErrorKind::InvalidFilename,
    ErrorKind::ConnectionRefused,
    ErrorKind::Unsupported,
];
const MOST_WORDS: usize = 512;
const LONGEST_WORD: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Failure {
    Invalid {
        what: String,
        reason: String,
    },
    Workspace {
        location: String,
        reason: String,
    },
    Unavailable {
        reason: String,
        fix: String,
    },
    Unenforceable {
        restriction: Restriction,
        reason: String,
        fix: String,
    },
    ProgramNotFound(#[serde(with = "encoding")] PathBuf, String),
    NotExecutable(#[serde(with = "encoding")] PathBuf, String),
    LimitReached(Limit),
    Io {
        action: String,
        #[serde(with = "encoding")]
        path: PathBuf,
        kind: Option<usize>,
        cause: String,
    },
    Denied(Box<Denial>),
    Conflict(#[serde(with = "encoding")] Vec<PathBuf>, #[serde(with = "encoding")] PathBuf),
    Audit(String),
    Protocol(String),
    Expired,
    Ended(String),
    Platform(PlatformProblem, String),
    Other(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid { what, reason } => Self::Invalid { what: what.into(), reason },
            Error::Workspace { location, reason } => Self::Workspace { location, reason },
            Error::Unavailable { reason, fix } => Self::Unavailable { reason, fix },
            Error::Unenforceable { restriction, reason, fix } => {
                Self::Unenforceable { restriction, reason, fix }
            }
            Error::ProgramNotFound { program, reason } => Self::ProgramNotFound(program, reason),
            Error::NotExecutable { program, reason } => Self::NotExecutable(program, reason),
            Error::LimitReached(limit) => Self::LimitReached(limit),
            Error::Io { action, path, source } => Self::Io {
                action: action.into(),
                path,
                kind: KINDS.iter().position(|kind| *kind == source.kind()),
                cause: source.to_string(),
            },
            Error::Denied(denial) => Self::Denied(denial),
            Error::Conflict { paths, patch } => Self::Conflict(paths, patch),
            Error::Audit(cause) => Self::Audit(cause.to_string()),
            Error::Protocol(what) => Self::Protocol(what),
            Error::Expired => Self::Expired,
            Error::Ended(reason) => Self::Ended(reason),
            Error::Platform { problem, reason } => Self::Platform(problem, reason),
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Invalid { what, reason } => Self::invalid(intern(what, "value"), reason),
            Failure::Workspace { location, reason } => Self::Workspace { location, reason },
            Failure::Unavailable { reason, fix } => Self::Unavailable { reason, fix },
            Failure::Unenforceable { restriction, reason, fix } => {
                Self::Unenforceable { restriction, reason, fix }
            }
            Failure::ProgramNotFound(program, reason) => Self::ProgramNotFound { program, reason },
            Failure::NotExecutable(program, reason) => Self::NotExecutable { program, reason },
            Failure::LimitReached(limit) => Self::LimitReached(limit),
            Failure::Io { action, path, kind, cause } => {
                let kind =
                    kind.and_then(|position| KINDS.get(position)).unwrap_or(&ErrorKind::Other);
                Self::io(intern(action, "use"), path, io::Error::new(*kind, cause))
            }
            Failure::Denied(denial) => Self::Denied(denial),
            Failure::Conflict(paths, patch) => Self::Conflict { paths, patch },
            Failure::Audit(cause) => Self::Audit(cause.into()),
            Failure::Protocol(what) => Self::Protocol(what),
            Failure::Expired => Self::Expired,
            Failure::Ended(reason) => Self::Ended(reason),
            Failure::Platform(problem, reason) => Self::Platform { problem, reason },
            Failure::Other(message) => Self::Other(message.into()),
        }
    }
}

/// `Error` holds some words as `&'static str`. There are few of those, so each is kept once and for good.
fn intern(word: String, fallback: &'static str) -> &'static str {
    static KEPT: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = kept.get(&*word) {
        return known;
    }
    if kept.len() >= MOST_WORDS || word.len() > LONGEST_WORD || word.contains(char::is_control) {
        return fallback;
    }
    let word = word.leak();
    kept.insert(word);
    word
}
