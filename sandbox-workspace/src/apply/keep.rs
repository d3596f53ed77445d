//! Keeps the files that an apply or an undo has displaced.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cofferdam_layers::format::Durability;
use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{HostDir, sys};
use cofferdam_leftovers::{make_private, remove_tree};
use cofferdam_runtime::FileType;

use super::fingerprint::open_even_if_closed;
use super::journal::{ApplyRecord, STEPS};

/// The directory with the slots, beside the record of an apply.
pub(super) const SLOTS: &str = "replaced";

/// Moves the staging directory into the saved work, or copies it if that is on another file system.
pub(super) fn move_to_store(
    directory: &HostDir,
    root: &Path,
    staging: &Path,
    keep_in: &Path,
    record: &ApplyRecord,
) -> io::Result<()> {
    let keep = || -> io::Result<()> {
        make_private(keep_in)?;
        STEPS.write(keep_in, record, Durability::Synced)?;
        match fs::rename(root.join(staging), keep_in.join(SLOTS)) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
            other => return other,
        }
        let names = directory.names(staging)?;
        let slots = names.iter().map(|name| (staging.join(name), Path::new(name)));
        copy_by_path(directory, slots, &keep_in.join("partial"))?;
        fs::rename(keep_in.join("partial"), keep_in.join(SLOTS))
    };
    // A process that died after this had been done left only the staging directory to remove.
    if keep_in.join(SLOTS).exists() {
        return Ok(());
    }
    // A record without its files would promise an undo that cannot be done.
    keep().inspect_err(|_| drop(remove_tree(keep_in)))
}

/// Copies files of the directory into another, each to the path given with it, and makes them durable.
pub(super) fn copy_by_path<'a>(
    directory: &HostDir,
    files: impl Iterator<Item = (PathBuf, &'a Path)>,
    destination: &Path,
) -> io::Result<()> {
    if destination.exists() {
        remove_tree(destination)?;
    }
    make_private(destination)?;
    let opened = HostDir::open(destination)?;
    for (source, path) in files {
        if directory.has(&source)? {
            opened.make_directories(parent_of(path), 0o700)?;
            copy(directory, &source, &opened, path)?;
        }
    }
    sys::sync_file_system(opened.open_directory("".as_ref())?)
}

/// Copies a file or a link, with its mode and, as far as we may, its owner.
pub(super) fn copy(from: &HostDir, source: &Path, to: &HostDir, path: &Path) -> io::Result<()> {
    let status = from.status(source)?.ok_or(ErrorKind::NotFound)?;
    if status.file_type == FileType::Symlink {
        to.make_link(path, &from.read_link(source)?)?;
    } else {
        let mut copy = to.create_new(path)?;
        io::copy(&mut open_even_if_closed(from, source, &status)?, &mut copy)?;
        copy.set_permissions(Permissions::from_mode(status.mode & 0o777))?;
    }
    // A user who is not in that group cannot give it the file, and keeps it.
    to.set_owner(path, status.owner).ok();
    Ok(())
}

/// Moves slots into a new directory of the same tree, each under the path that it came from.
pub(super) fn move_within(
    directory: &HostDir,
    slots: &[(PathBuf, PathBuf)],
    destination: &Path,
) -> io::Result<()> {
    for (slot, path) in slots {
        let mut kept = destination.join(path);
        directory.make_directories(parent_of(&kept), 0o777)?;
        while directory.has(&kept)? {
            kept.as_mut_os_string().push("~");
        }
        directory.rename(slot, &kept)?;
    }
    Ok(())
}
