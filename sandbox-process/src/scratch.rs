//! Where on the host a sandbox's writes go.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use cofferdam_leftovers::{abandoned_in, make_private, remove_tree};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Error, Result};
use cofferdam_workspace::{WorkStore, holds_kept_work};
use rustix::fs::{Access, StatVfsMountFlags, access, statfs};

use crate::stragglers;

/// The kinds of scratch disk, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Medium {
    Disk,
    /// A disk that cannot hold an overlay's upper layer.
    Plain,
    /// What is written here counts as memory.
    Memory,
}

pub(crate) struct ScratchDisk {
    pub(crate) path: PathBuf,
    pub(crate) medium: Medium,
}

pub(crate) fn candidates() -> impl Iterator<Item = PathBuf> + Send {
    let named = |variable| std::env::var_os(variable).map(PathBuf::from);
    let cache = named("HOME").map(|home| home.join(".cache"));
    [named("TMPDIR"), Some("/var/tmp".into()), cache, Some("/tmp".into())].into_iter().flatten()
}

pub(crate) fn choose(configured: Option<&Path>, workspace: Option<&Path>) -> Result<ScratchDisk> {
    if let Some(path) = configured {
        return assess(path, workspace)
            .map_err(|error| Error::io("keep a sandbox's files in", path, error));
    }
    let mut best: Option<ScratchDisk> = None;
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
pub(crate) fn prefer_beside_store(usual: ScratchDisk, store: &Path) -> ScratchDisk {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    if std::env::var_os("TMPDIR").is_some() || device(&usual.path) == device(store) {
        return usual;
    }
    let beside = WorkStore::scratch_in(store);
    let made = make_private(&beside);
    match made.and_then(|()| assess(&beside, None)) {
        Ok(place) if place.medium == Medium::Disk => place,
        _ => usual,
    }
}

fn assess(path: &Path, workspace: Option<&Path>) -> io::Result<ScratchDisk> {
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
    Ok(ScratchDisk { path, medium })
}

/// Clears up for a supervisor that was killed before it could do that itself.
pub(crate) fn clear_leftovers(directories: &[PathBuf], cgroups: &[PathBuf]) -> Result<()> {
    for directory in directories {
        stragglers::end(directory);
    }
    for cgroup in cgroups {
        remove_when_unused(cgroup, |path| fs::remove_dir(path))?;
    }
    directories.iter().for_each(|directory| reclaim(directory));
    // Saving the work removes the directory that still holds it.
    for directory in directories.iter().filter(|directory| !holds_kept_work(directory)) {
        remove_when_unused(directory, remove_tree)?;
    }
    Ok(())
}

/// Root inside may have left files that belong to subordinate ids.
fn reclaim(directory: &Path) {
    if let Err(error) = cofferdam_image::ids::reclaim(directory) {
        tracing::warn!(%error, "cannot take back the files of a sandbox");
    }
}

/// The sandbox's processes are dying, and nobody is left to wait for them, so this tries for a while.
fn remove_when_unused(path: &Path, remove: fn(&Path) -> io::Result<()>) -> Result<()> {
    let attempt = || match remove(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    };
    let backoff = ConstantBuilder::new().with_delay(Duration::from_millis(10)).with_max_times(200);
    attempt.retry(backoff).call().map_err(|error| Error::io("remove", path, error))
}

/// Removes what dead owners left here and in any cgroup, and describes each.
pub(crate) fn sweep(places: &[PathBuf]) -> Result<Vec<String>> {
    let abandoned = places.iter().flat_map(|place| abandoned_in(place));
    let ended = abandoned.filter(|directory| stragglers::end(directory));
    let ended: Vec<_> = ended.map(|it| format!("processes of {}", printable(it))).collect();
    places.iter().flat_map(|place| abandoned_in(place)).for_each(|directory| reclaim(&directory));
    Ok([ended, sweep_cgroups(), cofferdam_workspace::sweep(places.to_vec())?].concat())
}

fn sweep_cgroups() -> Vec<String> {
    let parents = walkdir::WalkDir::new("/sys/fs/cgroup").into_iter().flatten();
    let parents = parents.filter(|entry| entry.file_type().is_dir());
    let abandoned: Vec<_> = parents.flat_map(|parent| abandoned_in(parent.path())).collect();
    let removed = abandoned.into_iter().filter(|group| fs::remove_dir(group).is_ok());
    removed.map(|group| format!("cgroup {}", printable(group))).collect()
}
