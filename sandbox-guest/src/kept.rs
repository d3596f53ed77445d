//! Spares the directories that hold a sandbox's work, when its scratch directory is removed.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use cofferdam_wire::namespaces::{KEEP_SUFFIX, Keep};
use rustix::fs::CWD;

use crate::files::remove::remove_tree;

/// A directory directly inside the scratch directory.
pub(crate) struct KeptDirectory {
    path: PathBuf,
    keep: Keep,
}

impl KeptDirectory {
    /// Leaves the link that protects it even if this process is killed.
    pub(crate) fn mark(path: PathBuf, keep: Keep) -> io::Result<Self> {
        let kept = Self { path, keep };
        symlink(kept.keep.record.as_path(), kept.link())?;
        Ok(kept)
    }

    fn link(&self) -> PathBuf {
        let mut link = OsString::from(&self.path);
        link.push(KEEP_SUFFIX);
        link.into()
    }

    /// Moves it to the store if that is possible. Returns whether it must stay where it is.
    fn secure(&self) -> bool {
        // Root's guest on the Landlock tier may be unable to look into the store.
        if self.keep.record.as_path().try_exists().is_ok_and(|exists| !exists) {
            return false;
        }
        let Some(destination) = &self.keep.destination else { return true };
        // A command may have closed it, and then it could not be moved. If this fails, so does the move.
        fs::set_permissions(&self.path, Permissions::from_mode(0o700)).ok();
        let is_empty = fs::remove_dir(&self.path).is_ok();
        !is_empty && fs::rename(&self.path, destination.as_path()).is_err()
    }
}

/// Secures each directory. If any must stay, removes all else from the scratch directory and returns
/// true, and the host later removes the rest.
pub(crate) fn secure_all(scratch: &Path, kept: &[KeptDirectory]) -> bool {
    let mut spared = Vec::new();
    for directory in kept.iter().filter(|directory| directory.secure()) {
        spared.push(directory.link());
        spared.push(directory.path.clone());
    }
    if spared.is_empty() {
        return false;
    }
    for entry in fs::read_dir(scratch).into_iter().flatten().flatten() {
        if !spared.contains(&entry.path()) {
            // What cannot be removed now goes with the rest.
            remove_tree(CWD, entry.path()).ok();
        }
    }
    true
}
