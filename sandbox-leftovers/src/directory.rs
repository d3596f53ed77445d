//! Directories that carry their owner's name.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Result};
use rustix::process::geteuid;

use crate::owner::{is_alive, owner};

/// The label of a directory that holds a lease's receipt, which must stay until the lease is revoked.
pub const LEASE: &str = "lease";

/// A directory that only its user can enter. It is removed when this value is dropped, and
/// [`abandoned_in`] finds it if the process dies first.
#[derive(Debug)]
pub struct OwnedDirectory(PathBuf);

impl OwnedDirectory {
    /// Makes a directory in `parent`. The label says what it is for, and must have no dash.
    pub fn new(parent: &Path, label: &str) -> Result<Self> {
        let failed = |error| Error::io("create a directory in", parent, error);
        let made = tempfile::Builder::new()
            .prefix(&format!("cofferdam-{label}-{}-", owner()))
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .map_err(failed)?;
        made.keep().canonicalize().map(Self).map_err(failed)
    }

    /// Leaves the directory in place, and returns its path.
    pub fn keep(self) -> PathBuf {
        std::mem::take(&mut std::mem::ManuallyDrop::new(self).0)
    }

    /// The directory's path, with links resolved.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for OwnedDirectory {
    fn drop(&mut self) {
        // What cannot be removed now is found by a later sweep.
        remove_tree(&self.0).ok();
    }
}

/// The directories in `parent` whose owner has died, and that this user may remove.
pub fn abandoned_in(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.filter(|entry| is_abandoned(entry) == Some(true)).map(|entry| entry.path()).collect()
}

fn is_abandoned(entry: &fs::DirEntry) -> Option<bool> {
    let name = entry.file_name().into_string().ok()?;
    let owner = name.strip_prefix("cofferdam-")?.split('-').nth(1)?;
    let metadata = entry.metadata().ok()?;
    let may_remove = geteuid().is_root() || metadata.uid() == geteuid().as_raw();
    Some(metadata.is_dir() && may_remove && !is_alive(owner)?)
}

/// Whether the path names an [`OwnedDirectory`] with this label.
pub fn has_label(path: &Path, label: &str) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(format!("cofferdam-{label}-").as_bytes())
}

/// Whether the path belongs to this user.
pub fn is_own(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.uid() == geteuid().as_raw())
}

/// Makes a directory and those above it, which only their user can enter, unless they exist.
pub fn make_private(directory: impl AsRef<Path>) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// Removes a tree, whatever its modes.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    match fs::remove_dir_all(root) {
        // Root needs no modes changed, and must not follow what another user may swap in meanwhile.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && !geteuid().is_root() => {}
        other => return other,
    }
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o700))?;
        for entry in fs::read_dir(directory)?.flatten() {
            if entry.file_type()?.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    fs::remove_dir_all(root)
}
