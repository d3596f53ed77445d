//! A push to a git remote, as a policy and an approver see it.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::text::{first_few, printable};

/// More would push the start of a question off the screen.
const MOST_COMMITS_SHOWN: usize = 10;

/// The move of one branch or tag of a remote. The host has worked all of it out from verified objects.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Push {
    /// The remote's name.
    pub remote: String,
    /// The full name of what moves, such as `refs/heads/main`.
    pub reference: String,
    /// The id that the remote has there, unless the name is new.
    pub before: Option<String>,
    /// The id that it gets, unless the name is deleted.
    pub after: Option<String>,
    /// Whether the move takes away what was there: it drops commits, or replaces a tag.
    pub is_forced: bool,
    /// The commits that it gains, the newest first, each as a short id and a subject.
    pub commits: Vec<String>,
    /// The paths that change, relative to the workspace.
    #[serde(with = "crate::encoding")]
    pub paths: Vec<PathBuf>,
}

impl Push {
    /// The branch's name, unless a tag moves.
    pub fn branch(&self) -> Option<&str> {
        self.reference.strip_prefix("refs/heads/")
    }

    /// The tag's name, unless a branch moves.
    pub fn tag(&self) -> Option<&str> {
        self.reference.strip_prefix("refs/tags/")
    }

    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let shown = self.commits.iter().take(MOST_COMMITS_SHOWN);
        let mut facts: Vec<_> =
            shown.map(|commit| ("commit", format!("{:.100}", printable(commit)))).collect();
        if self.commits.len() > MOST_COMMITS_SHOWN {
            facts.push(("", format!("and {} more", self.commits.len() - MOST_COMMITS_SHOWN)));
        }
        if !self.paths.is_empty() {
            facts.push(("paths", first_few(&self.paths)));
        }
        facts
    }
}

impl fmt::Display for Push {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let remote = printable(&self.remote);
        let target = match self.tag() {
            Some(tag) => format!("the tag {}", printable(tag)),
            None => format!("the branch {}", printable(self.branch().unwrap_or(&self.reference))),
        };
        if self.after.is_none() {
            return write!(formatter, "delete {target} of {remote}");
        }
        let verb = if self.is_forced { "force-push" } else { "push" };
        let count = self.commits.len();
        let plural = if count == 1 { "" } else { "s" };
        write!(formatter, "{verb} {count} commit{plural} to {target} of {remote}")
    }
}
