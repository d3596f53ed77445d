//! Reads what a command has made unreadable, where the guest has no capability to do so.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, accessat, fstat, openat};
use rustix::path::Arg;

use super::kind;

/// Gives its owner the right to read a file or a directory, until it is dropped.
pub(crate) struct Unlocked {
    entry: OwnedFd,
    before: Mode,
    meanwhile: Mode,
}

impl Unlocked {
    /// Returns `None` if the path need not or cannot be unlocked.
    pub(crate) fn new(parent: impl AsFd, name: impl Arg + Copy) -> Option<Self> {
        let entry =
            openat(&parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
                .ok()?;
        let stat = fstat(&entry).ok().filter(|stat| !kind(stat).is_symlink())?;
        let (needed, access) = if kind(&stat).is_dir() {
            (Mode::RUSR | Mode::XUSR, Access::READ_OK | Access::EXEC_OK)
        } else {
            (Mode::RUSR, Access::READ_OK)
        };
        accessat(&parent, name, access, AtFlags::EACCESS).err()?;
        let before = Mode::from_raw_mode(stat.st_mode);
        let unlocked = Self { entry, before, meanwhile: before | needed };
        unlocked.set(unlocked.meanwhile).then_some(unlocked)
    }

    fn set(&self, mode: Mode) -> bool {
        crate::sys::exempt::chmod(CWD, format!("/proc/self/fd/{}", self.entry.as_raw_fd()), mode)
            .is_ok()
    }
}

impl Drop for Unlocked {
    fn drop(&mut self) {
        // A command's own change of it stands.
        if fstat(&self.entry).is_ok_and(|stat| Mode::from_raw_mode(stat.st_mode) == self.meanwhile)
        {
            self.set(self.before);
        }
    }
}
