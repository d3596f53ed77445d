//! Opening and listing directories.

use std::ffi::{CString, OsStr};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, SeekFrom};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

use crate::sys::exempt;

/// Opens a directory, and not a link to one.
pub(crate) fn open_child(parent: impl AsFd, name: impl Arg) -> Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(parent, name, flags, Mode::empty())
}

/// Opens a directory that the host named, following links as a command would.
pub(crate) fn open_path(path: &Path) -> Result<OwnedFd> {
    exempt::open(CWD, path, OFlags::DIRECTORY, ResolveFlags::empty())
}

/// Opens a directory only to name things in it, which needs no right to list it.
pub(crate) fn open_parent(path: &Path) -> Result<OwnedFd> {
    exempt::open(CWD, path, OFlags::PATH | OFlags::DIRECTORY, ResolveFlags::empty())
}

/// Works like [`open_parent`], but first makes what is missing.
pub(crate) fn make_path(path: &Path) -> Result<OwnedFd> {
    match (open_parent(path), path.parent().zip(path.file_name())) {
        (Err(Errno::NOENT), Some((parent, name))) => {
            fs::mkdirat(make_path(parent)?, name, Mode::from_raw_mode(0o777))?;
            open_parent(path)
        }
        (result, _) => result,
    }
}

/// Resolves the links in an absolute path, even those whose target does not exist.
pub(crate) fn resolve(path: &Path) -> Result<PathBuf> {
    let mut resolved = PathBuf::new();
    let mut rest: Vec<_> = path.iter().rev().map(OsStr::to_owned).collect();
    let mut links = 0;
    while let Some(name) = rest.pop() {
        if name == ".." {
            resolved.pop();
        } else if let Ok(target) = std::fs::read_link(resolved.join(&name)) {
            rest.extend(target.iter().rev().map(OsStr::to_owned));
            links += 1;
        } else if name != "." {
            resolved.push(name);
        }
        if links > 40 {
            return Err(Errno::LOOP);
        }
    }
    Ok(resolved)
}

/// The path, with no link in it, of the directory that the kernel finds at this one.
pub(crate) fn resolve_directory(path: &Path) -> Result<PathBuf> {
    open_parent(path)?;
    resolve(path)
}

/// The parent and the last name of an absolute path. The root is its own parent.
pub(crate) fn split(path: &Path) -> (&Path, &OsStr) {
    path.parent().zip(path.file_name()).unwrap_or((path, OsStr::new(".")))
}

/// The entries of a directory, without `.` and `..`.
pub(crate) fn names(directory: impl AsFd) -> Result<Vec<(CString, FileType)>> {
    fs::seek(&directory, SeekFrom::Start(0))?;
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(&directory, &mut buffer);
    let mut found = Vec::new();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let kind = match entry.file_type() {
            FileType::Unknown => fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)
                .map_or(FileType::Unknown, |stat| super::kind(&stat)),
            known => known,
        };
        found.push((name.into(), kind));
    }
    Ok(found)
}
