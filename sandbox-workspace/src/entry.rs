//! One item of a tree, as a sandbox lists, sends or receives it.

use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::is_safe_path;
use cofferdam_layers::{HostDir, Timestamp};
use cofferdam_runtime::FileType;
pub use cofferdam_wire::EntryKind;
use cofferdam_wire::OsBytes;

/// A file, directory or link.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Entry {
    /// The path, relative to the root of the tree, and empty for the root itself.
    pub path: PathBuf,
    /// What it is.
    pub kind: EntryKind,
    /// The file's permission bits.
    pub mode: u32,
    /// The file's length in bytes.
    pub size: u64,
    /// When its content was modified.
    pub time: Timestamp,
}

impl Entry {
    /// Describes what a host directory has at `source`, for a sandbox that will have it at `path`.
    pub fn describe(directory: &HostDir, source: &Path, path: &Path) -> io::Result<Option<Self>> {
        let Some(status) = directory.status(source)? else { return Ok(None) };
        if !is_safe_path(path) {
            return Err(io::Error::other("it is nested more than 256 levels deep"));
        }
        let kind = match status.file_type {
            FileType::File => EntryKind::File,
            FileType::Directory => EntryKind::Directory,
            FileType::Symlink => EntryKind::Symlink(OsBytes::new(directory.read_link(source)?)),
            _ => EntryKind::Special,
        };
        let mode = status.mode & 0o777;
        Ok(Some(Self { path: path.into(), kind, mode, size: status.size, time: status.modified }))
    }
}

/// The header of a member of a tar archive. Its time is the start of 1970.
pub fn tar_header(
    kind: tar::EntryType,
    mode: u32,
    (uid, gid): (u32, u32),
    size: u64,
) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(uid.into());
    header.set_gid(gid.into());
    header
}
