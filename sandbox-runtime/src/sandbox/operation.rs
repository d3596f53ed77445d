//! The calls on files, as values. The gate, the backends and the remote protocol all take these, so one
//! that is missing anywhere is a compile error.

use std::path::PathBuf;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::file_streams::{FileSink, FileSource};
use crate::{Access, Command, Error, Metadata, Result, Transfer, encoding};

/// What to do with a path. See the methods of `dyn Sandbox` that have the same names.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FileOperation {
    /// Reads at most `length` bytes from `offset`, and answers with the content.
    Read {
        /// Where to begin.
        offset: u64,
        /// The most to read.
        length: u64,
    },
    /// Creates or replaces a file.
    Write(Bytes),
    /// Adds to the end of a file.
    Append(Bytes),
    /// Answers with the path's one entry.
    Stat,
    /// Answers with the entries of a directory.
    List,
    /// Removes a file or a tree.
    Remove,
    /// Makes a directory and its parents.
    CreateDirectory,
    /// Gives a file or a tree this path.
    Rename(#[serde(with = "encoding")] PathBuf),
    /// Sets permission bits.
    SetMode(u32),
    /// Answers with the one path that is left when the links are resolved. It may be given `..`.
    RealPath,
    /// Works like `RealPath`, and fails unless a command could enter that directory.
    ResolveDirectory,
    /// Answers with the target of each link on the way to the program of a command that runs here.
    FindProgram(Box<Command>),
    /// Copies from this host path, and answers with the transfer.
    CopyIn(#[serde(with = "encoding")] PathBuf),
    /// Copies to this host path, and answers with the transfer.
    CopyOut(#[serde(with = "encoding")] PathBuf),
    /// Works like `CopyOut`, for the files that match one of the patterns.
    Collect(Vec<String>, #[serde(with = "encoding")] PathBuf),
    /// Answers with a source of the file's content.
    OpenReader,
    /// Answers with a sink for a new content.
    OpenWriter,
}

impl FileOperation {
    /// Its name in the audit trail, and whether it changes anything.
    pub fn kind(&self) -> (&'static str, Access) {
        match self {
            Self::Read { .. } | Self::OpenReader => ("read", Access::Read),
            Self::Write(_) | Self::OpenWriter => ("write", Access::Write),
            Self::Append(_) => ("append", Access::Write),
            Self::Stat => ("stat", Access::Read),
            Self::List => ("list", Access::Read),
            Self::Remove => ("remove", Access::Write),
            Self::CreateDirectory => ("create_dir", Access::Write),
            Self::Rename(_) => ("rename", Access::Write),
            Self::SetMode(_) => ("set_mode", Access::Write),
            Self::RealPath | Self::ResolveDirectory => ("real_path", Access::Read),
            Self::FindProgram(_) => ("find_program", Access::Read),
            Self::CopyIn(_) => ("copy_in", Access::Write),
            Self::CopyOut(_) => ("copy_out", Access::Read),
            Self::Collect(..) => ("collect", Access::Read),
        }
    }

    /// The path of the host's that it names, if it names one.
    pub fn host_path(&mut self) -> Option<&mut PathBuf> {
        match self {
            Self::CopyIn(host) | Self::CopyOut(host) | Self::Collect(_, host) => Some(host),
            _ => None,
        }
    }
}

/// What a [`FileOperation`] gives.
#[derive(Serialize, Deserialize)]
pub enum FileAnswer {
    /// Nothing but success.
    Done,
    /// Bytes of a file.
    Content(Bytes),
    /// Facts about files.
    Entries(Vec<Metadata>),
    /// Absolute paths.
    Paths(#[serde(with = "encoding")] Vec<PathBuf>),
    /// What a copy has moved.
    Transfer(Transfer),
    /// An open file to read. It cannot be serialized.
    #[serde(skip)]
    Source(Box<dyn FileSource>),
    /// An open file to write. It cannot be serialized.
    #[serde(skip)]
    Sink(Box<dyn FileSink>),
}

impl FileAnswer {
    /// The content, or an error if this is another answer.
    pub fn into_content(self) -> Result<Vec<u8>> {
        let Self::Content(content) = self else { return Err(Self::unexpected()) };
        Ok(content.into())
    }

    pub(crate) fn into_entries(self) -> Result<Vec<Metadata>> {
        let Self::Entries(entries) = self else { return Err(Self::unexpected()) };
        Ok(entries)
    }

    pub(crate) fn into_entry(self) -> Result<Metadata> {
        self.into_entries()?.pop().ok_or_else(Self::unexpected)
    }

    pub(crate) fn into_paths(self) -> Result<Vec<PathBuf>> {
        let Self::Paths(paths) = self else { return Err(Self::unexpected()) };
        Ok(paths)
    }

    pub(crate) fn into_path(self) -> Result<PathBuf> {
        self.into_paths()?.pop().ok_or_else(Self::unexpected)
    }

    pub(crate) fn into_transfer(self) -> Result<Transfer> {
        let Self::Transfer(transfer) = self else { return Err(Self::unexpected()) };
        Ok(transfer)
    }

    pub(crate) fn unexpected() -> Error {
        Error::Other("the backend's answer does not fit the operation on the file".into())
    }
}

cofferdam_core::debug_shows!(FileAnswer);
