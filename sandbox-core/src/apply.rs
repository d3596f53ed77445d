//! The choices for an apply, and what it reports.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Change, Withheld};

/// Which changes to apply or to put in a patch, and how. The default is all of them, with no merge.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ApplyOptions {
    git_control_files: bool,
    omits_ignored: bool,
    omits_commits: bool,
    merges: bool,
    #[serde(with = "crate::encoding")]
    paths: Option<std::collections::BTreeSet<PathBuf>>,
}

impl ApplyOptions {
    /// The safe defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also applies git's hooks, configuration and the like, which then run code on the host.
    #[must_use]
    pub fn include_git_control_files(mut self, include: bool) -> Self {
        self.git_control_files = include;
        self
    }

    /// Whether to take the files that git ignores. They are taken by default.
    #[must_use]
    pub fn include_ignored(mut self, include: bool) -> Self {
        self.omits_ignored = !include;
        self
    }

    /// Whether to take commits, branches, tags and what is staged. They are taken by default.
    #[must_use]
    pub fn include_commits(mut self, include: bool) -> Self {
        self.omits_commits = !include;
        self
    }

    /// Whether to merge a text file that the host has changed too, if the edits do not overlap.
    #[must_use]
    pub fn merge(mut self, merge: bool) -> Self {
        self.merges = merge;
        self
    }

    /// Takes only these files and directories, given relative to the workspace.
    #[must_use]
    pub fn only(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let without_dots = |path: &Path| -> PathBuf {
            path.components().filter(|part| *part != Component::CurDir).collect()
        };
        self.paths = Some(paths.into_iter().map(|path| without_dots(path.as_ref())).collect());
        self
    }

    /// Whether a change that is withheld for this reason is applied under these options.
    pub fn applies(&self, withheld: Option<Withheld>) -> bool {
        withheld.is_none() || (self.git_control_files && withheld == Some(Withheld::GitControlFile))
    }

    /// Whether these options take this change.
    pub fn selects(&self, change: &Change) -> bool {
        self.applies(change.withheld) && self.selects_path(&change.path, change.is_ignored)
    }

    /// Whether these options take a path that is not withheld. This is for backends.
    pub fn selects_path(&self, path: &Path, is_ignored: bool) -> bool {
        let is_named = match &self.paths {
            Some(paths) => path.ancestors().any(|above| paths.contains(above)),
            None => true,
        };
        is_named && !(is_ignored && self.omits_ignored)
    }

    /// Whether commits are taken. This is for backends.
    pub fn includes_commits(&self) -> bool {
        !self.omits_commits
    }

    /// Whether edits are merged. This is for backends.
    pub fn merges(&self) -> bool {
        self.merges
    }

    /// Whether a backend that knows nothing of selections and merges would do the right thing.
    pub(crate) fn is_whole(&self) -> bool {
        self.paths.is_none() && !self.omits_ignored && !self.omits_commits && !self.merges
    }
}

/// What an apply did, beyond writing the changes as they were.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Applied {
    /// Files that now hold the edits of both sides.
    #[serde(with = "crate::encoding")]
    pub merged: Vec<PathBuf>,
    /// Ignored files that the host had changed too. The host's version has stayed.
    #[serde(with = "crate::encoding")]
    pub kept: Vec<PathBuf>,
    /// What the user should know about commits, such as a branch that could not move. Each is one
    /// sentence that is safe to print.
    pub notes: Vec<String>,
    /// The id of the saved work from which to undo this apply, if it was of a live sandbox that has a store.
    pub saved_as: Option<String>,
}
