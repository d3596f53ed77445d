//! What a sandbox has done to the branches and tags of a repository.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::text::printable;
use crate::{Withheld, autorun};

/// A commit that a sandbox has made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Commit {
    /// The commit's id, in hexadecimal.
    pub id: String,
    /// The first line of its message.
    pub subject: String,
}

impl Commit {
    /// Describes one commit. This is for backends.
    pub fn new(id: impl Into<String>, subject: impl Into<String>) -> Self {
        Self { id: id.into(), subject: subject.into() }
    }
}

/// Shows the commit as `git log --oneline` does, and is safe for a terminal.
impl fmt::Display for Commit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.7} {}", printable(&self.id), printable(&self.subject))
    }
}

/// A branch or tag that a sandbox has created, moved or deleted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RefChange {
    /// The repository's work tree, relative to the workspace. Empty for the workspace itself.
    #[serde(with = "crate::encoding")]
    pub repository: PathBuf,
    /// The full name, such as `refs/heads/main`, or `HEAD` for commits that are on no branch.
    pub name: String,
    /// The id that it pointed to at the start, unless it is new.
    pub before: Option<String>,
    /// The id that it points to now, unless it is deleted.
    pub after: Option<String>,
    /// The new commits, newest first.
    pub commits: Vec<Commit>,
    /// Every path that those commits or the move touch, relative to the workspace.
    #[serde(with = "crate::encoding")]
    pub paths: Vec<PathBuf>,
    /// Why an apply does not move this ref, if it does not.
    pub withheld: Option<Withheld>,
}

impl RefChange {
    /// Describes one branch or tag that has moved. This is for backends.
    pub fn new(repository: impl Into<PathBuf>, name: impl Into<String>) -> Self {
        Self {
            repository: repository.into(),
            name: name.into(),
            before: None,
            after: None,
            commits: Vec::new(),
            paths: Vec::new(),
            withheld: None,
        }
    }

    /// The paths that only these commits touch, so that no list of changed files has them. Those that run by
    /// themselves come first. `changes` is sorted by path.
    pub fn paths_beyond(&self, changes: &[crate::Change]) -> Vec<&Path> {
        let is_listed = |path: &Path| {
            changes.binary_search_by(|change| change.path.as_path().cmp(path)).is_ok()
        };
        let mut paths: Vec<&Path> =
            self.paths.iter().map(PathBuf::as_path).filter(|path| !is_listed(path)).collect();
        paths.sort_by_cached_key(|path| !autorun::runs_by_itself(path));
        paths
    }
}
