//! Every call that only Linux has. Another system needs another version of this file, and no more.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags, RawDir, RenameFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use crate::Timestamp;

/// What to open a path for.
#[derive(Clone, Copy)]
pub(crate) enum Open {
    /// A directory, only to name things in it.
    Parent,
    /// A directory, to list, lock or sync it.
    Directory,
    /// A file, without waiting if it turns out to be a pipe.
    Read,
    /// A file that must not exist yet, for its owner alone.
    CreateNew,
}

/// Opens a path beneath a directory, and fails if any part of it is a link. cap-std would follow a
/// link that stays inside.
pub(crate) fn open_without_links(root: impl AsFd, path: &Path, open: Open) -> io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let flags = match open {
        Open::Parent => OFlags::PATH | OFlags::DIRECTORY,
        Open::Directory => OFlags::DIRECTORY,
        Open::Read => OFlags::NONBLOCK | OFlags::NOCTTY,
        Open::CreateNew => OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
    };
    let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(fs::openat2(root, path, flags | OFlags::CLOEXEC, mode, resolve)?)
}

/// A rename that destroys nothing.
#[derive(Clone, Copy)]
pub(crate) enum SafeRename {
    /// Both names must exist, and they swap their files.
    Exchange,
    /// The new name must not exist.
    NoReplace,
}

/// Returns false if the file system cannot rename in this way, as NFS cannot.
pub(crate) fn rename_safely(
    from: (impl AsFd, &OsStr),
    to: (impl AsFd, &OsStr),
    how: SafeRename,
) -> io::Result<bool> {
    #[cfg(test)]
    if crate::tests::faults::refuses_rename_flags() {
        return Ok(false);
    }
    let flags = match how {
        SafeRename::Exchange => RenameFlags::EXCHANGE,
        SafeRename::NoReplace => RenameFlags::NOREPLACE,
    };
    match fs::renameat_with(from.0, from.1, to.0, to.1, flags) {
        Ok(()) => Ok(true),
        Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Creates a file in a directory without a name. Not every file system can.
pub(crate) fn create_nameless(directory: &Path) -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    Ok(fs::open(directory, flags, Mode::from_raw_mode(0o666))?.into())
}

pub(crate) fn give_name(nameless: &File, name: &Path) -> io::Result<()> {
    let own = format!("/proc/self/fd/{}", nameless.as_raw_fd());
    Ok(fs::linkat(fs::CWD, own, fs::CWD, name, fs::AtFlags::SYMLINK_FOLLOW)?)
}

/// Writes out all that is pending on the file system of this open file.
pub(crate) fn sync_file_system(file: impl AsFd) -> io::Result<()> {
    Ok(fs::syncfs(file)?)
}

/// Whether a directory of an overlay's upper layer hides the lower directory of the same name.
pub(crate) fn is_opaque(directory: impl AsFd) -> bool {
    let mut value = [0];
    fs::fgetxattr(directory, c"user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}

/// The time that a file would get if it were written now. It lags the true time by up to a tick.
pub(crate) fn file_clock() -> Timestamp {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    Timestamp { seconds: now.tv_sec, nanos: now.tv_nsec as u32 }
}

/// Calls `visit` with the name, type and inode of each entry, and allocates nothing.
pub(crate) fn read_directory(
    directory: impl AsFd,
    mut visit: impl FnMut(&OsStr, FileType, u64),
) -> io::Result<()> {
    let mut buffer = [MaybeUninit::uninit(); 32 << 10];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            visit(OsStr::from_bytes(name), entry.file_type(), entry.ino());
        }
    }
    Ok(())
}
