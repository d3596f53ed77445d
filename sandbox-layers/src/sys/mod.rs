//! The file system calls that differ between systems. The `portable` feature makes Linux take the
//! versions that macOS has, so that they can be tested here.

#[cfg(target_os = "linux")]
#[cfg_attr(feature = "portable", allow(dead_code, unreachable_pub, reason = "it is still checked"))]
mod linux;
#[cfg(any(test, feature = "portable", not(target_os = "linux")))]
#[cfg_attr(
    test,
    allow(dead_code, unreachable_pub, reason = "the tests compare it with Linux's own")
)]
mod portable;

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;

#[cfg(all(target_os = "linux", not(feature = "portable")))]
pub use linux::*;
#[cfg(any(feature = "portable", not(target_os = "linux")))]
pub use portable::*;
use rustix::fs::{self, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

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

impl Open {
    fn flags(self) -> OFlags {
        let flags = match self {
            Self::Parent | Self::Directory => OFlags::DIRECTORY,
            Self::Read => OFlags::NONBLOCK | OFlags::NOCTTY,
            Self::CreateNew => OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
        };
        flags | OFlags::CLOEXEC
    }

    fn mode(self) -> Mode {
        if matches!(self, Self::CreateNew) { Mode::RUSR | Mode::WUSR } else { Mode::empty() }
    }
}

/// A rename that destroys nothing.
#[derive(Debug, Clone, Copy)]
pub enum SafeRename {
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
    let flags = match how {
        SafeRename::Exchange => RenameFlags::EXCHANGE,
        SafeRename::NoReplace => RenameFlags::NOREPLACE,
    };
    match fs::renameat_with(from.0, from.1, to.0, to.1, flags) {
        Ok(()) => Ok(true),
        Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => Ok(false),
        // This is another number on macOS, and the same on Linux.
        Err(error) if error == Errno::NOTSUP => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// This process's user and group.
pub fn own_ids() -> (u32, u32) {
    (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw())
}

/// Whether a directory of an overlay's upper layer hides the lower directory of the same name.
pub(crate) fn is_opaque(directory: impl AsFd) -> bool {
    let mut value = [0];
    fs::fgetxattr(directory, c"user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::host_dir::is_missing;

    #[test]
    fn both_ways_of_opening_refuse_the_same_paths() {
        let place = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(place.path().join("root/a")).unwrap();
        std::fs::write(place.path().join("root/a/file"), "").unwrap();
        std::fs::write(place.path().join("outside"), "").unwrap();
        symlink("a", place.path().join("root/link")).unwrap();
        symlink("file", place.path().join("root/a/link")).unwrap();
        let root = File::open(place.path().join("root")).unwrap();
        let outside = place.path().join("outside").display().to_string();
        for open in [linux::open_without_links, portable::open_without_links] {
            for path in ["", "a", "a/file", "./a//file"] {
                open(&root, path.as_ref(), Open::Read).unwrap();
            }
            for path in ["link/file", "a/link", "a/file/below", "none/file"] {
                assert!(is_missing(&open(&root, path.as_ref(), Open::Read).unwrap_err()), "{path}");
            }
            for path in ["../outside", "a/../../outside", &outside] {
                assert!(open(&root, path.as_ref(), Open::Read).is_err(), "{path}");
            }
            assert!(open(&root, "a/link".as_ref(), Open::CreateNew).is_err());
        }
    }
}
