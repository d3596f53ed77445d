//! Where on the host a sandbox's writes go.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_core::text::printable;
use cofferdam_core::{Error, Result};
use cofferdam_host::WorkStore;
use cofferdam_host::leftovers::{self, abandoned_in, holds_kept_work, remove_tree};
use rustix::fs::{Access, StatVfsMountFlags, access, statfs};

use crate::stragglers;

/// From best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Medium {
    Disk,
    /// A disk that cannot hold an overlay's upper layer.
    Plain,
    /// What is written here counts as memory.
    Memory,
}

pub(crate) struct Place {
    pub(crate) path: PathBuf,
    pub(crate) medium: Medium,
}

pub(crate) fn candidates() -> impl Iterator<Item = PathBuf> + Send {
    let named = |variable| std::env::var_os(variable).map(PathBuf::from);
    let cache = named("HOME").map(|home| home.join(".cache"));
    [named("TMPDIR"), Some("/var/tmp".into()), cache, Some("/tmp".into())].into_iter().flatten()
}

pub(crate) fn choose(configured: Option<&Path>, workspace: Option<&Path>) -> Result<Place> {
    if let Some(path) = configured {
        return assess(path, workspace)
            .map_err(|error| Error::io("keep a sandbox's files in", path, error));
    }
    let mut best: Option<Place> = None;
    for path in candidates() {
        match assess(&path, workspace) {
            Ok(place) if place.medium == Medium::Disk => return Ok(place),
            Ok(place) if best.as_ref().is_none_or(|best| place.medium < best.medium) => {
                best = Some(place)
            }
            _ => {}
        }
    }
    best.ok_or_else(|| Error::Unavailable {
        reason: "none of TMPDIR, /var/tmp, ~/.cache and /tmp is writable, allows programs and is outside the workspace".into(),
        fix: "set TMPDIR to a directory that is".into(),
    })
}

/// Saving is a rename only within one file system. A place that the user has named is kept to.
pub(crate) fn prefer_beside_store(usual: Place, store: &Path) -> Place {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    if std::env::var_os("TMPDIR").is_some() || device(&usual.path) == device(store) {
        return usual;
    }
    let beside = WorkStore::scratch_in(store);
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&beside);
    match made.and_then(|()| assess(&beside, None)) {
        Ok(place) if place.medium == Medium::Disk => place,
        _ => usual,
    }
}

fn assess(path: &Path, workspace: Option<&Path>) -> io::Result<Place> {
    let path = path.canonicalize()?;
    access(path.join("."), Access::WRITE_OK | Access::EXEC_OK)?;
    let file_system = statfs(&path)?;
    if file_system.f_flags as u64 & StatVfsMountFlags::NOEXEC.bits() != 0 {
        return Err(io::Error::other("it is mounted noexec"));
    }
    if workspace.is_some_and(|workspace| path.starts_with(workspace)) {
        return Err(io::Error::other("it is inside the workspace"));
    }
    let medium = match file_system.f_type as _ {
        libc::TMPFS_MAGIC => Medium::Memory,
        libc::OVERLAYFS_SUPER_MAGIC | libc::NFS_SUPER_MAGIC | libc::FUSE_SUPER_MAGIC => {
            Medium::Plain
        }
        _ => Medium::Disk,
    };
    Ok(Place { path, medium })
}

/// For when the keeper was killed before it could do this itself.
pub(crate) fn clear_leftovers(directories: &[PathBuf], cgroups: &[PathBuf]) -> Result<()> {
    directories.iter().for_each(|directory| _ = stragglers::end(directory));
    // Saving the work removes the directory that still holds it.
    let directories = directories.iter().filter(|directory| !holds_kept_work(directory));
    let steps =
        cgroups.iter().map(|path| (path, true)).chain(directories.map(|path| (path, false)));
    for (path, is_cgroup) in steps {
        let remove = || if is_cgroup { fs::remove_dir(path) } else { remove_tree(path) };
        // The sandbox's processes are dying, but nobody is left to wait for them.
        for attempt in (0..200).rev() {
            match remove() {
                Err(error) if error.kind() == ErrorKind::NotFound => break,
                Err(_) if attempt > 0 => std::thread::sleep(Duration::from_millis(10)),
                other => other.map_err(|error| Error::io("remove", path, error))?,
            }
        }
    }
    Ok(())
}

/// Removes what dead owners left here and in any cgroup, and describes each.
pub(crate) fn sweep(places: &[PathBuf]) -> Result<Vec<String>> {
    let abandoned = places.iter().flat_map(|place| abandoned_in(place));
    let ended = abandoned.filter(|directory| stragglers::end(directory));
    let ended = Vec::from_iter(ended.map(|it| format!("processes of {}", printable(it))));
    Ok([ended, sweep_cgroups(), leftovers::sweep(places.to_vec())?].concat())
}

fn sweep_cgroups() -> Vec<String> {
    let (mut pending, mut removed) = (vec![PathBuf::from("/sys/fs/cgroup")], Vec::new());
    while let Some(parent) = pending.pop() {
        let gone = abandoned_in(&parent).into_iter().filter(|group| fs::remove_dir(group).is_ok());
        removed.extend(gone.map(|group| format!("cgroup {}", printable(group))));
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        pending.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
    removed
}
