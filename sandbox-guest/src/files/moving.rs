//! Moves directories of an overlay's lower layer.
//!
//! An unprivileged overlay answers `EXDEV` for those. We rebuild the directory in the upper layer,
//! where it can move.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_wire::MAX_DEPTH;
use rustix::fs::{self, AtFlags, FileType, Mode, StatxFlags};
use rustix::io::{Errno, Result};

use super::directory::{names, open_child};
use super::times;
use crate::sys::exempt;

/// A directory, and a name in it.
pub(crate) type Place = (OwnedFd, CString);

/// Repeats a rename within one mount, which has failed with `EXDEV`.
pub(crate) fn rename_across_layers(from: &Place, to: &Place, flags: u32) -> Result<()> {
    let is_exchange = flags & libc::RENAME_EXCHANGE != 0;
    for place in [Some(from), is_exchange.then_some(to)].into_iter().flatten() {
        if is_directory(place) {
            copy_up(place.0.as_fd(), &place.1, 0)?;
        }
    }
    exempt::rename((&from.0, &from.1), (&to.0, &to.1), flags)
}

pub(crate) fn is_directory((parent, name): &Place) -> bool {
    fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)
        .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
}

pub(crate) fn mount_of(directory: &OwnedFd) -> Option<u64> {
    let stat = fs::statx(directory, c"", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok()?;
    Some(stat.stx_mnt_id)
}

/// Replaces a directory with an equal one that exists only in the upper layer.
fn copy_up(parent: BorrowedFd<'_>, name: &CStr, depth: usize) -> Result<()> {
    if depth == MAX_DEPTH {
        return Err(Errno::XDEV);
    }
    const SPARE: &CStr = c".cofferdam-moving";
    let old = open_child(parent, name)?;
    let stat = fs::fstat(&old)?;
    fs::mkdirat(parent, SPARE, Mode::RWXU)?;
    let new = open_child(parent, SPARE)?;
    let result = fs::fchmod(&old, Mode::RWXU)
        .and_then(|()| move_children(&old, &new, depth))
        .and_then(|()| exempt::rename((parent, SPARE), (parent, name), 0));
    let survivor = if result.is_ok() {
        &new
    } else {
        move_children(&new, &old, depth)?;
        fs::unlinkat(parent, SPARE, AtFlags::REMOVEDIR)?;
        &old
    };
    // The owner differs only where there are real ids, and then we have root's rights.
    let (uid, gid) = (fs::Uid::from_raw(stat.st_uid), fs::Gid::from_raw(stat.st_gid));
    fs::fchown(survivor, Some(uid), Some(gid)).ok();
    exempt::fchmod(survivor, Mode::from_raw_mode(stat.st_mode))?;
    fs::futimens(survivor, &times((stat.st_mtime, stat.st_mtime_nsec as u32)))?;
    result
}

fn move_children(from: &OwnedFd, to: &OwnedFd, depth: usize) -> Result<()> {
    for (name, kind) in names(from)? {
        let rename = || exempt::rename((from, &name), (to, &name), 0);
        if !kind.is_dir() {
            rename()?;
            continue;
        }
        // A directory must be writable to move to another parent.
        let mode = Mode::from_raw_mode(fs::statat(from, &name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode);
        exempt::chmod(from, &name, mode | Mode::RWXU)?;
        let moved = match rename() {
            Err(Errno::XDEV) => copy_up(from.as_fd(), &name, depth + 1).and_then(|()| rename()),
            other => other,
        };
        exempt::chmod(if moved.is_ok() { to } else { from }, &name, mode)?;
        moved?;
    }
    Ok(())
}
