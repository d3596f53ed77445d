//! The parts of an error that serde does not know, so that another process gets the same variant with the
//! same message.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::BoxError;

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

/// An error holds some words as `&'static str`. There are few of those, so each is kept once and for good.
pub(crate) fn word<'de, D: Deserializer<'de>>(input: D) -> Result<&'static str, D::Error> {
    static KEPT: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let word = String::deserialize(input)?;
    let mut kept = KEPT.lock();
    if let Some(known) = kept.get(&*word) {
        return Ok(known);
    }
    if kept.len() >= MOST_WORDS || word.len() > LONGEST_WORD || word.contains(char::is_control) {
        return Ok("use");
    }
    let word = word.leak();
    kept.insert(word);
    Ok(word)
}

pub(crate) mod cause {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(error: &io::Error, out: S) -> Result<S::Ok, S::Error> {
        (KINDS.iter().position(|kind| *kind == error.kind()), error.to_string()).serialize(out)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<io::Error, D::Error> {
        let (position, message) = <(Option<usize>, String)>::deserialize(input)?;
        let kind = position.and_then(|position| KINDS.get(position));
        Ok(io::Error::new(*kind.unwrap_or(&ErrorKind::Other), message))
    }
}

pub(crate) mod message {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(error: &BoxError, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(error)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<BoxError, D::Error> {
        String::deserialize(input).map(Into::into)
    }
}
