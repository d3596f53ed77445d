//! The home and the system layer that a snapshot can have, each as an uncompressed OCI layer.

use std::path::PathBuf;

use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_runtime::{Result, Snapshot};

use super::store_of;

pub(super) const HOME_FILE: &str = "home.tar";
pub(super) const TMP_FILE: &str = "tmp.tar";
pub(super) const SYSTEM_FILE: &str = "system.tar";

/// The files of an environment. They go with this value.
#[derive(Debug)]
pub struct Environment {
    directory: OwnedDirectory,
    /// The digest of the image beneath the system layer, if there is such a layer.
    image: Option<String>,
}

impl Environment {
    /// Makes room for the files, which the caller then writes.
    pub fn new(image: Option<String>) -> Result<Self> {
        Ok(Self { directory: OwnedDirectory::new(&temporary_directory(), "environment")?, image })
    }

    /// The environment of a snapshot that this crate has taken or opened, if it has one.
    pub fn of(snapshot: &Snapshot) -> Option<&Self> {
        store_of(snapshot)?.environment.as_deref()
    }

    /// The file with the home.
    pub fn home(&self) -> PathBuf {
        self.directory.path().join(HOME_FILE)
    }

    /// The file with `/tmp`. Only the snapshots of a server have it.
    pub fn tmp(&self) -> PathBuf {
        self.directory.path().join(TMP_FILE)
    }

    /// The digest of the image and the file with the system layer, if there is one.
    pub fn system(&self) -> Option<(&str, PathBuf)> {
        Some((self.image.as_deref()?, self.directory.path().join(SYSTEM_FILE)))
    }

    /// Each file, with its name in a saved snapshot.
    pub(super) fn files(&self) -> Vec<(&'static str, PathBuf)> {
        let system = self.system().map(|(_, file)| (SYSTEM_FILE, file));
        let tmp = self.tmp().exists().then(|| (TMP_FILE, self.tmp()));
        [(HOME_FILE, self.home())].into_iter().chain(system).chain(tmp).collect()
    }
}
