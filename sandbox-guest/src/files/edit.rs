//! The file requests that carry no content.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::directory::{make_path, open_parent, split};
use super::moving::{Place, mount_of, rename_across_layers};
use crate::landlock_tier::writable::Writable;
use crate::sys::exempt;

pub(crate) fn create_directory(path: &Path) -> Result<()> {
    let (parent, name) = split(path);
    match fs::mkdirat(make_path(parent)?, name, Mode::from_raw_mode(0o777)) {
        Err(_) if open_parent(path).is_ok() => Ok(()),
        created => created,
    }
}

pub(crate) fn rename(from: &Path, to: &Path) -> Result<()> {
    let from = place_of(from)?;
    let to = place_of(to)?;
    match exempt::rename((&from.0, &from.1), (&to.0, &to.1), 0) {
        Err(Errno::XDEV) if mount_of(&from.0) == mount_of(&to.0) => {
            rename_across_layers(&from, &to, 0)
        }
        renamed => renamed,
    }
}

fn place_of(path: &Path) -> Result<Place> {
    let (parent, name) = split(path);
    Ok((open_parent(parent)?, CString::new(name.as_bytes()).map_err(|_| Errno::INVAL)?))
}

/// Landlock does not govern modes, so on its tier `writable` says which files are the sandbox's.
pub(crate) fn set_mode(path: &Path, mode: u32, writable: Option<&Writable>) -> Result<()> {
    let file = exempt::open(CWD, path, OFlags::PATH, ResolveFlags::empty())?;
    if writable.is_some_and(|writable| !writable.holds(&file)) {
        return Err(Errno::PERM);
    }
    // A set-id bit would lend out the user's identity.
    let mode = Mode::from_raw_mode(mode & 0o1777);
    exempt::chmod(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), mode)
}
