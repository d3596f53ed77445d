//! One item of a tree, as a sandbox lists, sends or receives it.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// How many directories deep a tree may be.
pub(crate) const MAX_DEPTH: usize = 256;
/// The longest relative path, in bytes.
pub(crate) const MAX_PATH: usize = 4095;

/// A time as file systems keep it.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp {
    /// Since 1970.
    pub seconds: i64,
    /// Within that second.
    pub nanos: u32,
}

impl Timestamp {
    pub(crate) fn now() -> Self {
        let since = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { seconds: since.as_secs() as i64, nanos: since.subsec_nanos() }
    }

    /// A time before 1970, or one too late to represent, becomes 1970.
    pub fn to_system_time(self) -> SystemTime {
        let seconds = Duration::from_secs(self.seconds.max(0) as u64);
        let since = seconds.saturating_add(Duration::from_nanos(self.nanos.into()));
        UNIX_EPOCH.checked_add(since).unwrap_or(UNIX_EPOCH)
    }
}

/// A file, directory or link.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// The path, relative to the root of the tree, and empty for the root itself.
    pub path: PathBuf,
    /// What it is.
    pub kind: EntryKind,
    /// The file's permission bits.
    pub mode: u32,
    /// The file's length in bytes.
    pub size: u64,
    /// When its content was modified. In a list of changes, when anything about it last changed.
    pub time: Timestamp,
}

/// The type of an [`Entry`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A directory. In a list of changes, what is not named beneath it is as it was.
    Directory,
    /// A symbolic link and its target.
    Symlink(PathBuf),
    /// A socket, pipe or device.
    Special,
    /// Changes only: a directory in which what is not named is gone, at any depth.
    WholeDirectory,
    /// Changes only: this is gone.
    Removed,
    /// Changes only: this has not been written since the start.
    Untouched,
    /// Changes only: a regular file that may have been written.
    WrittenFile {
        /// With the time and the size, this identifies one version of one file.
        inode: u64,
        /// The bytes that it takes on disk.
        allocated: u64,
    },
    /// Changes only: a directory whose children would pass the limits on paths.
    TooDeep,
}

/// Whether a path is relative, has only plain names and is within the limits. It may be empty.
pub(crate) fn is_safe_path(path: &Path) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    let names = || bytes.split(|&byte| byte == b'/');
    bytes.is_empty()
        || (bytes.len() <= MAX_PATH
            && !bytes.contains(&0)
            && names().count() <= MAX_DEPTH
            && names().all(|name| !matches!(name, b"" | b"." | b"..")))
}

/// Works like `Path::join`, but an empty path adds no slash.
pub(crate) fn join(directory: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { directory.into() } else { directory.join(path) }
}

/// The directory above a relative path. That of the root is the root.
pub(crate) fn parent_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
