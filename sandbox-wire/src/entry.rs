//! One item of a tree in transit. Parents come before their children.

use serde::{Deserialize, Serialize};

use crate::OsBytes;

/// How many directories deep a tree may be.
pub const MAX_DEPTH: usize = 256;

/// The longest relative path, in bytes.
pub const MAX_PATH: usize = 4095;

/// How the name of a file starts while the guest is still writing it for the host.
pub const PARTIAL_PREFIX: &str = ".cofferdam-partial-";

/// A file, directory or link. A file's bytes follow it on [`Lane::Content`](crate::Lane).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The path, relative to the root of the tree; empty for the root itself.
    pub path: OsBytes,
    /// What it is.
    pub kind: EntryKind,
    /// Permission bits.
    pub mode: u32,
    /// Length in bytes.
    pub size: u64,
    /// Seconds and nanoseconds since 1970.
    pub modified: (i64, u32),
    /// The user and the group. Only a layer keeps them.
    pub owner: (u32, u32),
}

/// The type of an [`Entry`].
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A directory. In a list of changes, what is not named beneath it is as it was.
    Directory,
    /// A symbolic link and its target.
    Symlink(OsBytes),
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
        /// Together with the change time and the size, the inode tells whether the host has fetched
        /// the file already.
        inode: u64,
        /// The change time, in seconds and nanoseconds since 1970.
        changed: (i64, u32),
        /// The bytes that it takes on disk, which are fewer than its size if it is sparse.
        allocated: u64,
    },
    /// Changes only: a directory whose children would pass [`MAX_DEPTH`] or [`MAX_PATH`].
    TooDeep,
    /// Layers only: another name for the earlier file with this path.
    HardLink(OsBytes),
    /// Unpacking only: the next entry fails with `ESTALE` unless it replaces a regular file of this
    /// size and time.
    ExpectFile,
    /// Unpacking only: the next entry fails with `ESTALE` if it would replace a regular file, or a
    /// directory that holds anything.
    ExpectNoFile,
}

impl Entry {
    /// Whether the path stays beneath the root and within the limits.
    pub fn has_safe_path(&self) -> bool {
        let path = &self.path.0;
        let names = || path.split(|&byte| byte == b'/');
        path.is_empty()
            || (path.len() <= MAX_PATH
                && !path.contains(&0)
                && names().count() <= MAX_DEPTH
                && names().all(|name| !matches!(name, b"" | b"." | b"..")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_safe(path: &str) -> bool {
        let path = OsBytes::new(path);
        Entry { path, kind: EntryKind::File, mode: 0, size: 0, modified: (0, 0), owner: (0, 0) }
            .has_safe_path()
    }

    #[test]
    fn only_plain_relative_paths_are_safe() {
        for path in ["", "a", "a/b c/-d", "..a", "a.."] {
            assert!(is_safe(path), "{path}");
        }
        let deep = "a/".repeat(MAX_DEPTH) + "a";
        let long = "a".repeat(MAX_PATH + 1);
        for path in ["/a", "..", "a/../b", "a//b", "a/", "./a", "a\0", &deep, &long] {
            assert!(!is_safe(path), "{path}");
        }
    }
}
