//! The host directory that a snapshot leans on.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::{Error, FileType, Result, Workspace};
use cofferdam_leftovers::OwnedDirectory;

use super::DIRECTORY_LABEL;
use crate::git::index;
use crate::{HostWorkspace, Timestamp};

pub(super) struct Base {
    pub(super) origin: Arc<HostWorkspace>,
    /// The directory, if it is ours, in which case nobody changes it.
    owned: Option<Arc<OwnedDirectory>>,
}

impl Base {
    pub(super) fn borrowed(origin: Arc<HostWorkspace>) -> Self {
        Self { origin, owned: None }
    }

    pub(super) fn owning(
        directory: OwnedDirectory,
        root: &Path,
        workspace: &Workspace,
    ) -> Result<Self> {
        Ok(Self {
            origin: Arc::new(HostWorkspace::open(root, workspace)?),
            owned: Some(Arc::new(directory)),
        })
    }

    /// The same directory, as another sandbox has scanned it.
    pub(super) fn seen_as(&self, origin: Arc<HostWorkspace>) -> Self {
        Self { origin, owned: self.owned.clone() }
    }

    /// Copies a directory of ours that nothing writes, so that its files can be linked.
    pub(super) fn copy_of(
        origin: &HostWorkspace,
        workspace: &Workspace,
        parent: &Path,
    ) -> Result<Self> {
        fn link(from: &Path, to: &Path) -> io::Result<()> {
            std::fs::create_dir(to)?;
            for entry in from.read_dir()? {
                let entry = entry?;
                let copy = if entry.file_type()?.is_dir() {
                    link
                } else {
                    |from: &Path, to: &Path| std::fs::hard_link(from, to)
                };
                copy(&entry.path(), &to.join(entry.file_name()))?;
            }
            Ok(())
        }
        let directory = OwnedDirectory::new(parent, DIRECTORY_LABEL)?;
        let root = directory.path().join("base");
        link(origin.root(), &root)
            .map_err(|error| Error::io("keep a copy of", origin.root(), error))?;
        Self::owning(directory, &root, workspace)
    }

    pub(super) fn is_owned(&self) -> bool {
        self.owned.is_some()
    }

    /// A directory's time tells of what was added to it or removed.
    pub(super) fn check_unchanged_since(&self, taken: Timestamp) -> Result<()> {
        let origin = &self.origin;
        let mut pending: Vec<_> =
            (!self.is_owned()).then(|| (PathBuf::new(), FileType::Directory)).into_iter().collect();
        while let Some((path, file_type)) = pending.pop() {
            let full = || PathBuf::from_iter(&origin.root().join(&path));
            let stat = origin
                .directory
                .status(&path)
                .map_err(|error| Error::io("examine", full(), error))?;
            // Merely looking, as `git status` does, replaces the index.
            let is_only_refreshed = index::is_index(&path) || path.ends_with(".git");
            if !is_only_refreshed && stat.is_some_and(|stat| stat.changed > taken) {
                let reason = format!(
                    "it leans on {}, which has changed on the host since; one that is saved first stands alone",
                    full().display()
                );
                return Err(Error::invalid("snapshot", reason));
            }
            if file_type == FileType::Directory {
                pending.extend(
                    origin
                        .listing
                        .children(&path)
                        .map(|(name, listed)| (path.join(name), listed.file_type)),
                );
            }
        }
        Ok(())
    }
}
