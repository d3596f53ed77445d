//! The choices for an apply, and what it reports.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Change, Withheld};

/// Which changes to apply or to put in a patch, and how. By default, edits are merged, and the
/// files that git ignores are left out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ApplyOptions {
    git_control_files: bool,
    includes_ignored: bool,
    omits_commits: bool,
    refuses_merges: bool,
    approved_by: Option<String>,
    branch: Option<String>,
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

    /// Whether to take the files that git ignores. They are left out by default.
    #[must_use]
    pub fn include_ignored(mut self, include: bool) -> Self {
        self.includes_ignored = include;
        self
    }

    /// Whether to take commits, branches, tags and what is staged. They are taken by default.
    #[must_use]
    pub fn include_commits(mut self, include: bool) -> Self {
        self.omits_commits = !include;
        self
    }

    /// Whether to merge a text file that the host has changed too, if the edits do not overlap. That is
    /// the default.
    #[must_use]
    pub fn merge(mut self, merge: bool) -> Self {
        self.refuses_merges = !merge;
        self
    }

    /// Puts the work on a branch of this name, and touches no file of the checkout, so it never
    /// conflicts. The sandbox's commits come first, and one more holds what it has not committed.
    #[must_use]
    pub fn branch(mut self, name: impl Into<String>) -> Self {
        self.branch = Some(name.into());
        self
    }

    /// Says that this person has agreed to this apply, so that a rule which asks about it has its answer.
    /// A rule that denies it still holds.
    #[must_use]
    pub fn approved_by(mut self, person: impl Into<String>) -> Self {
        self.approved_by = Some(person.into());
        self
    }

    /// Takes out who has agreed to the apply. This is for backends.
    pub fn take_approver(&mut self) -> Option<String> {
        self.approved_by.take()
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
        is_named && (!is_ignored || self.includes_ignored)
    }

    /// Whether commits are taken. This is for backends.
    pub fn includes_commits(&self) -> bool {
        !self.omits_commits
    }

    /// Whether edits are merged. This is for backends.
    pub fn merges(&self) -> bool {
        !self.refuses_merges
    }

    /// The branch that gets the work in place of the checkout. This is for backends.
    pub fn branch_name(&self) -> Option<&str> {
        self.branch.as_deref()
    }

    /// Whether no path has been singled out. This is for backends.
    pub fn takes_all_paths(&self) -> bool {
        self.paths.is_none()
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
    /// Files that were not written, because they came with commits that went to a branch of their own.
    /// The notes say how to take that in.
    #[serde(with = "crate::encoding")]
    pub on_a_branch: Vec<PathBuf>,
    /// What the user should know about commits, such as a branch that could not move. Each is one
    /// sentence that is safe to print.
    pub notes: Vec<String>,
    /// The id of the saved work from which to undo this apply, if it was of a live sandbox that has a store.
    pub saved_as: Option<String>,
}
