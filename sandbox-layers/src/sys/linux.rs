//! The calls that only Linux has.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType, MemfdFlags, Mode, OFlags, RawDir, ResolveFlags};
use rustix::time::{ClockId, clock_gettime};

use super::Open;
use crate::Timestamp;

/// Opens a path beneath a directory, and fails if any part of it is a link. cap-std would follow a
/// link that stays inside.
pub(crate) fn open_without_links(root: impl AsFd, path: &Path, open: Open) -> io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let mut flags = open.flags();
    flags.set(OFlags::PATH, matches!(open, Open::Parent));
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(fs::openat2(root, path, flags, open.mode(), resolve)?)
}

/// Writes out all that is pending on the file system of this open file.
pub fn sync_file_system(file: impl AsFd) -> io::Result<()> {
    match fs::syncfs(file) {
        // This call reports the errors of all files. On FUSE, that is one for each which somebody
        // has removed before it was written out.
        Err(rustix::io::Errno::NOENT) => Ok(()),
        other => Ok(other?),
    }
}

/// The earliest time that a file can get from now on. It lags the true time by up to a tick.
///
/// From Linux 6.13, a file whose time has just been read gets the true time when it changes, and no file
/// gets an earlier one after that. So stamping a file spares callers the wait for the next tick.
pub fn file_clock() -> Timestamp {
    let stamp = || {
        let file = fs::memfd_create("clock", MemfdFlags::CLOEXEC)?;
        fs::fstat(&file)?;
        fs::ftruncate(&file, 1)?;
        fs::fstat(&file)
    };
    match stamp() {
        Ok(stat) => Timestamp { seconds: stat.st_ctime, nanos: stat.st_ctime_nsec as u32 },
        Err(_) => {
            let now = clock_gettime(ClockId::RealtimeCoarse);
            Timestamp { seconds: now.tv_sec, nanos: now.tv_nsec as u32 }
        }
    }
}

/// Calls `visit` with the name, type and inode of each entry, and allocates nothing.
pub fn read_directory(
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

/// A character device with the number 0 is an overlay's mark for "not here". Any user may make one.
pub(crate) fn make_whiteout(directory: impl AsFd, name: &OsStr) -> io::Result<()> {
    Ok(fs::mknodat(directory, name, FileType::CharacterDevice, Mode::empty(), 0)?)
}

/// Tries a reflink. If that works, a copy from the one file system to the other takes no room.
pub fn can_share_blocks(source: &File, copy: &File) -> bool {
    fs::ioctl_ficlone(copy, source).is_ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn no_later_write_is_stamped_before_the_file_clock() {
        let directory = tempfile::tempdir().unwrap();
        for number in 0..500 {
            let clock = file_clock();
            let file = File::create(directory.path().join(number.to_string())).unwrap();
            let written = file.metadata().unwrap();
            let changed =
                Timestamp { seconds: written.ctime(), nanos: written.ctime_nsec() as u32 };
            assert!(clock <= changed, "{clock:?} is after {changed:?}");
        }
    }
}
