//! Shows the sandbox's home at the path that the user's has outside, with what is mounted beneath that path.
//!
//! Earlier sandboxes may have written the home, so each mount point is made by descriptor, following no link.

use super::mounts::{CLONE_TREE, attach_on};
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use cofferdam_wire::namespaces::{Item, Node};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, fstat, mkdirat, mknodat, openat,
    renameat_with, statat,
};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, mount_bind, open_tree};

use crate::files::kind;

/// Call this in the new root. `own` is where the home is, and `outside` is its second path.
pub(super) fn show_at(own: &Path, outside: &Path, items: &[Item]) -> io::Result<()> {
    let mut mounts: Vec<(&Path, OwnedFd)> = Vec::new();
    for item in items {
        let path = item.path.as_path();
        let is_mount = matches!(item.node, Node::Tree(_) | Node::Scratch);
        let within = match path.strip_prefix(outside) {
            Ok(within) => within,
            Err(_) if is_mount => path.strip_prefix(own).unwrap_or("".as_ref()),
            Err(_) => continue,
        };
        // A mount comes before all that is beneath it, and takes that along.
        if within != "" && !mounts.iter().any(|(outer, _)| within.starts_with(outer)) {
            let flags = CLONE_TREE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
            mounts.push((within, open_tree(CWD, path, flags)?));
        }
    }

    // A mount point cannot be renamed, whichever path leads to it. So the pins go into a view that is covered
    // next, and a file can still be moved from one directory of the home to another.
    for is_for_pins in [true, false] {
        mount_bind(own, outside)?;
        let home = open(CWD, outside.as_os_str())?;
        for (within, mount) in &mounts {
            let mut parent = home.try_clone()?;
            for name in within.parent().into_iter().flatten() {
                let directory = make_room(&parent, name, true)?;
                if is_for_pins {
                    let flags = CLONE_TREE | OpenTreeFlags::AT_EMPTY_PATH;
                    attach_on(&open_tree(&directory, "", flags)?, &directory)?;
                }
                parent = directory;
            }
            if !is_for_pins {
                let name = within.file_name().unwrap_or_default();
                attach_on(mount, &make_room(&parent, name, kind(&fstat(mount)?).is_dir())?)?;
            }
        }
    }
    Ok(())
}

fn open(parent: impl std::os::fd::AsFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Opens a directory or a plain file of this name. Anything else that has the name is kept under another.
fn make_room(parent: &OwnedFd, name: &OsStr, is_directory: bool) -> io::Result<OwnedFd> {
    let wanted = if is_directory { FileType::Directory } else { FileType::RegularFile };
    if statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|found| kind(&found) != wanted) {
        move_aside(parent, name)?;
    }
    let made = match wanted {
        FileType::Directory => mkdirat(parent, name, Mode::from_raw_mode(0o755)),
        _ => mknodat(parent, name, wanted, Mode::RUSR | Mode::WUSR, 0),
    };
    if made != Err(Errno::EXIST) {
        made?;
    }
    // Another sandbox may have the same home, and be changing it now.
    let opened = open(parent, name)?;
    if kind(&fstat(&opened)?) != wanted {
        return Err(Errno::BUSY.into());
    }
    Ok(opened)
}

fn move_aside(parent: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
    for number in 1..1000 {
        let mut aside = name.to_owned();
        aside.push(format!(".moved-{number}"));
        match renameat_with(parent, name, parent, &aside, RenameFlags::NOREPLACE) {
            Err(Errno::EXIST) => {}
            renamed => return renamed,
        }
    }
    Err(Errno::EXIST)
}
