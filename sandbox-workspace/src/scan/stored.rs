//! A scan as it is stored beside a sandbox's layer, for whoever reads that layer after a crash.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{HostWorkspace, Listing, Survey};
use crate::entry::is_safe_path;
use crate::format::{StoredPath, damaged};
use crate::git::index;
use crate::git::repository::Repository;
use crate::{HostDir, Timestamp};

/// `L` and `R` are references when it is written, and owned when it is read.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredWorkspace<L = Listing, R = Vec<Repository>> {
    own: StoredTree<L>,
    linked_git: Option<StoredTree<L>>,
    repositories: R,
}

#[derive(Serialize, Deserialize)]
struct StoredTree<L> {
    #[serde(with = "crate::format::path")]
    root: PathBuf,
    started: Timestamp,
    listing: L,
    /// The edits have only what the sandbox saw, so they hold no secret.
    edits: Vec<(StoredPath, Option<Vec<u8>>)>,
}

impl HostWorkspace {
    pub(crate) fn to_stored(&self) -> StoredWorkspace<&Listing, &[Repository]> {
        StoredWorkspace {
            own: self.to_stored_tree(),
            linked_git: self.linked_git().map(Self::to_stored_tree),
            repositories: &self.repositories,
        }
    }

    fn to_stored_tree(&self) -> StoredTree<&Listing> {
        // An index is large, and is compared entry by entry with the host's own.
        let edits =
            self.edits.iter().filter(|(path, shown)| shown.is_none() || !index::is_index(path));
        StoredTree {
            root: self.root.clone(),
            started: self.started,
            listing: &self.listing,
            edits: edits.map(|(path, shown)| (StoredPath(path.clone()), shown.clone())).collect(),
        }
    }
}

impl StoredWorkspace {
    /// `root` is where the directory is now. One that is gone is replaced by `empty_directory`, so
    /// that the work is still read, with only those originals that were copied.
    pub(crate) fn reopen(
        self,
        root: Option<&Path>,
        empty_directory: &Path,
    ) -> io::Result<HostWorkspace> {
        if !self.repositories.iter().all(Repository::has_safe_paths) {
            return Err(damaged("a repository has an unsafe path"));
        }
        let mut workspace = self.own.reopen(root, empty_directory)?;
        if let Some(linked) = self.linked_git {
            workspace.linked_git = Some(Box::new(linked.reopen(None, empty_directory)?));
        }
        workspace.repositories = self.repositories;
        Ok(workspace)
    }
}

impl StoredTree<Listing> {
    fn reopen(self, root: Option<&Path>, empty_directory: &Path) -> io::Result<HostWorkspace> {
        let has_safe_edits = self.edits.iter().all(|(path, _)| is_safe_path(&path.0));
        if !has_safe_edits || !self.listing.has_plain_names() {
            return Err(damaged("its base has an unsafe path"));
        }
        let root = root.map_or(self.root, Path::to_owned);
        let directory = HostDir::open(if root.is_dir() { &root } else { empty_directory })?;
        Ok(HostWorkspace {
            root,
            directory,
            started: self.started,
            listing: self.listing,
            edits: self.edits.into_iter().map(|(path, shown)| (path.0, shown)).collect(),
            secrets: Vec::new(),
            survey: Survey::default(),
            linked_git: None,
            repositories: Vec::new(),
        })
    }
}
