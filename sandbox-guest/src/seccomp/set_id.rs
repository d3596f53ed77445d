//! Sets the set-id bits of files in the system layer, in a sandbox that must refuse them elsewhere.
//!
//! A filter cannot tell which file is meant, and packages fail to install if it refuses them all.

use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, open};
use rustix::io::{Errno, Result};

use super::caller::Caller;
use crate::files::moving::mount_of;
use crate::sys::exempt;
use crate::sys::seccomp::Call;

pub(crate) const CALLS: &[i64] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    super::SYS_FCHMODAT2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
];

/// We make the change ourselves, on the file that we have looked at, so a race gains nothing.
pub(crate) fn perform(call: &Call) -> Result<()> {
    let [first, second, third, ..] = call.arguments;
    let mut caller = Caller::new(call.thread);
    let (base, path, mode) = match call.number {
        libc::SYS_fchmod => (first as i32, Default::default(), second),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (libc::AT_FDCWD, caller.path(first)?, second),
        _ => (first as i32, caller.path(second)?, third),
    };
    let mut path = caller.as_seen_by_us(base, path.as_bytes());
    if !path.starts_with("/proc") {
        path = caller.root().join(path.strip_prefix("/").unwrap_or(&path));
    }
    let find = |path: &Path| open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let file = find(&path)?;
    let system = mount_of(&find(&caller.root())?);
    if system.is_none() || mount_of(&file) != system {
        return Err(Errno::PERM);
    }
    let mode = Mode::from_raw_mode(mode as u32);
    exempt::chmod(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), mode)
}
