//! What file operations return.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::ByteSize;

/// The type of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileType {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A socket, pipe or device.
    Special,
}

/// Facts about a file in a sandbox. A link is described, not followed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metadata {
    /// The file's absolute path in the sandbox.
    #[serde(with = "crate::encoding")]
    pub path: PathBuf,
    /// The file's type.
    pub file_type: FileType,
    /// The file's length in bytes.
    pub size: u64,
    /// The file's permission bits.
    pub mode: u32,
    /// When it was last modified.
    pub modified: SystemTime,
    /// Where it points, if it is a link.
    #[serde(with = "crate::encoding")]
    pub link_target: Option<PathBuf>,
}

impl Metadata {
    /// An empty file, whose other fields are then filled in. This is for backends.
    pub fn new(path: impl AsRef<Path>, file_type: FileType) -> Self {
        let path = path.as_ref().into();
        let modified = SystemTime::UNIX_EPOCH;
        Self { path, file_type, size: 0, mode: 0, modified, link_target: None }
    }
}

/// What a copy into or out of a sandbox moved.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Transfer {
    /// The files and links that were copied, relative to the destination.
    #[serde(with = "crate::encoding")]
    pub files: Vec<PathBuf>,
    /// The total size of the files.
    pub size: ByteSize,
    /// Sockets, pipes, devices and, on the way out, links that lead out of the tree.
    #[serde(with = "crate::encoding")]
    pub skipped: Vec<PathBuf>,
}
