//! What stands in for Linux's own calls on other systems, with nothing but POSIX.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use rustix::fs::{self, Dir, FileType, OFlags};
use rustix::io::Errno;

use super::Open;
use crate::Timestamp;

/// A file's time may lag the true time by a tick, which is at most this long.
const LONGEST_TICK_NANOS: u32 = 10_000_000;

/// Opens one name at a time, so that no part of the path can be a link.
pub(crate) fn open_without_links(root: impl AsFd, path: &Path, open: Open) -> io::Result<OwnedFd> {
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => names.push(name),
            Component::CurDir => {}
            _ => return Err(Errno::XDEV.into()),
        }
    }
    let last = names.pop().unwrap_or(".".as_ref());
    let mut parent: Option<OwnedFd> = None;
    let open_in = |parent: &Option<OwnedFd>, name: &OsStr, open: Open| {
        let directory = parent.as_ref().map_or(root.as_fd(), AsFd::as_fd);
        fs::openat(directory, name, open.flags() | OFlags::NOFOLLOW, open.mode())
    };
    for name in names {
        parent = Some(open_in(&parent, name, Open::Parent)?);
    }
    Ok(open_in(&parent, last, open)?)
}

/// There is no call for one file system. The first call here hands all that is pending to the drives,
/// and on macOS the second makes this file's drive write out its cache.
pub fn sync_file_system(file: impl AsFd) -> io::Result<()> {
    fs::sync();
    File::from(file.as_fd().try_clone_to_owned()?).sync_all()
}

/// A time that is no later than the one that a file would get if it were written now.
pub fn file_clock() -> Timestamp {
    let Timestamp { seconds, nanos } = Timestamp::now();
    match nanos.checked_sub(LONGEST_TICK_NANOS) {
        Some(nanos) => Timestamp { seconds, nanos },
        None => {
            Timestamp { seconds: seconds - 1, nanos: nanos + 1_000_000_000 - LONGEST_TICK_NANOS }
        }
    }
}

/// Calls `visit` with the name, type and inode of each entry.
pub fn read_directory(
    directory: impl AsFd,
    mut visit: impl FnMut(&OsStr, FileType, u64),
) -> io::Result<()> {
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            visit(OsStr::from_bytes(name), entry.file_type(), entry.ino());
        }
    }
    Ok(())
}

pub(crate) fn make_whiteout(_directory: impl AsFd, _name: &OsStr) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

/// Whether a copy of this file takes no room, which is not asked here.
pub fn can_share_blocks(_source: &File, _copy: &File) -> bool {
    false
}
