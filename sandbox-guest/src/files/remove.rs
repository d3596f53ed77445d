//! Removes a tree of any depth, following no link.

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

/// What to do about a directory whose mode forbids emptying it.
#[derive(Clone, Copy, PartialEq)]
enum Modes {
    Override,
    Obey,
}

/// Removes a tree whatever its modes.
pub(crate) fn remove_tree(parent: impl AsFd, name: impl Arg) -> Result<()> {
    remove(parent, name, Modes::Override, &mut Vec::new())
}

/// Fails where `rm -r` would.
pub(crate) fn remove_obeying_modes(parent: impl AsFd, name: impl Arg) -> Result<()> {
    remove(parent, name, Modes::Obey, &mut Vec::new())
}

/// A directory's blocks are freed with its last descriptor, and that can mean waiting for the disk.
/// The first few stay open in `held`, so that the caller chooses when.
pub(crate) fn remove_and_hold(
    parent: impl AsFd,
    name: impl Arg,
    held: &mut Vec<OwnedFd>,
) -> Result<()> {
    remove(parent, name, Modes::Override, held)
}

fn remove(parent: impl AsFd, name: impl Arg, modes: Modes, held: &mut Vec<OwnedFd>) -> Result<()> {
    let name = name.into_c_str()?.into_owned();
    match unlinkat(&parent, &name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        other => return other,
    }
    // An empty directory can be removed even if it cannot be read.
    if modes == Modes::Obey && unlinkat(&parent, &name, AtFlags::REMOVEDIR).is_ok() {
        return Ok(());
    }
    let (mut current, level) = enter(&parent, name, modes)?;
    let mut levels = vec![level];
    while let Some(mut level) = levels.pop() {
        if let Some(child) = level.directories.pop() {
            levels.push(level);
            if held.len() < MOST_HELD {
                held.extend(open_child(&current, &child));
            }
            if unlinkat(&current, &child, AtFlags::REMOVEDIR).is_err() {
                let (opened, level) = enter(&current, child, modes)?;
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
fn enter(parent: impl AsFd, name: CString, modes: Modes) -> Result<(OwnedFd, Level)> {
    let opened = match open_child(&parent, &name) {
        Err(Errno::ACCESS) if modes == Modes::Override => {
            exempt::chmod(&parent, &name, Mode::RWXU)?;
            open_child(&parent, &name)
        }
        other => other,
    }?;
    let stat = fstat(&opened)?;
    if modes == Modes::Override && !Mode::from_raw_mode(stat.st_mode).contains(Mode::RWXU) {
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
