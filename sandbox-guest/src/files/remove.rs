//! Removes a tree of any depth and any modes, following no link.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, fstat, unlinkat};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

use super::directory::{names, open_child};
use crate::sys::exempt;

const MOST_HELD: usize = 12;

/// One directory on the way down. Only the deepest is held open.
struct Level {
    name: CString,
    inode: u64,
    directories: Vec<CString>,
}

pub(crate) fn remove_tree(parent: impl AsFd, name: impl Arg) -> Result<()> {
    remove_and_hold(parent, name, &mut Vec::new())
}

/// A directory's blocks are freed with its last descriptor, and that can mean waiting for the disk.
/// The first few stay open in `held`, so that the caller chooses when.
pub(crate) fn remove_and_hold(
    parent: impl AsFd,
    name: impl Arg,
    held: &mut Vec<OwnedFd>,
) -> Result<()> {
    let name = name.into_c_str()?.into_owned();
    match unlinkat(&parent, &name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        other => return other,
    }
    let (mut current, level) = enter(&parent, name)?;
    let mut levels = vec![level];
    while let Some(mut level) = levels.pop() {
        if let Some(child) = level.directories.pop() {
            levels.push(level);
            if held.len() < MOST_HELD {
                held.extend(open_child(&current, &child));
            }
            if unlinkat(&current, &child, AtFlags::REMOVEDIR).is_err() {
                let (opened, level) = enter(&current, child)?;
                current = opened;
                levels.push(level);
            }
        } else if let Some(above) = levels.last() {
            current = open_child(&current, c"..")?;
            // A command has moved the tree, and ".." now leads somewhere else.
            if fstat(&current)?.st_ino != above.inode {
                return Err(Errno::BUSY);
            }
            unlinkat(&current, &level.name, AtFlags::REMOVEDIR)?;
        } else {
            unlinkat(&parent, &level.name, AtFlags::REMOVEDIR)?;
            held.push(current);
            break;
        }
    }
    Ok(())
}

/// Opens a directory and removes all in it but directories.
fn enter(parent: impl AsFd, name: CString) -> Result<(OwnedFd, Level)> {
    let opened = match open_child(&parent, &name) {
        Err(Errno::ACCESS) => {
            exempt::chmod(&parent, &name, Mode::RWXU)?;
            open_child(&parent, &name)
        }
        other => other,
    }?;
    let stat = fstat(&opened)?;
    if !Mode::from_raw_mode(stat.st_mode).contains(Mode::RWXU) {
        exempt::fchmod(&opened, Mode::RWXU)?;
    }
    let mut directories = Vec::new();
    for (child, kind) in names(&opened)? {
        if kind.is_dir() {
            directories.push(child);
        } else {
            unlinkat(&opened, &child, AtFlags::empty())?;
        }
    }
    Ok((opened, Level { name, inode: stat.st_ino, directories }))
}
