//! How a sandbox has changed a repository's `HEAD`, refs and index.

use std::path::PathBuf;

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::paths::is_safe_path;
use cofferdam_runtime::{Commit, RefChange, Withheld};
use serde::{Deserialize, Serialize};

use super::standing::{CARRIED, Head, STASH, Staged};

/// The name under which a move of `HEAD` is listed, if no branch moves with it.
pub(crate) const DETACHED: &str = "HEAD";

/// All that a sandbox has done to one repository.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RepositoryChange {
    /// The path, relative to the workspace.
    #[serde(with = "cofferdam_layers::format::path")]
    pub(crate) work_tree: PathBuf,
    pub(crate) is_sha256: bool,
    /// Where the git directory was, if that is outside the workspace.
    pub(crate) linked_git_directory: Option<StoredPath>,
    pub(crate) head_before: Head,
    pub(crate) head_after: Head,
    /// The paths of the workspace at which those two commits differ.
    pub(crate) head_paths: Vec<StoredPath>,
    /// Whether moving `HEAD` would change what git has for a hidden file.
    pub(crate) is_head_withheld: bool,
    pub(crate) refs: Vec<RefUpdate>,
    pub(crate) index: Vec<IndexUpdate>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RefUpdate {
    pub(crate) name: String,
    pub(crate) before: Option<String>,
    pub(crate) after: Option<String>,
    /// The id and the subject of each new commit.
    pub(crate) commits: Vec<(String, String)>,
    /// The paths are relative to the workspace.
    pub(crate) paths: Vec<StoredPath>,
    pub(crate) touches_hidden: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IndexUpdate {
    /// The path, relative to the work tree.
    #[serde(with = "cofferdam_layers::format::path")]
    pub(crate) path: PathBuf,
    pub(crate) before: Option<Staged>,
    pub(crate) after: Option<Staged>,
}

impl RefUpdate {
    pub(crate) fn new(name: &str, before: Option<&String>, after: Option<&String>) -> Self {
        Self {
            name: name.into(),
            before: before.cloned(),
            after: after.cloned(),
            commits: Vec::new(),
            paths: Vec::new(),
            touches_hidden: false,
        }
    }
}

impl RepositoryChange {
    pub(crate) fn is_empty(&self) -> bool {
        self.refs.is_empty() && self.index.is_empty() && self.head_before == self.head_after
    }

    pub(crate) fn dot_git(&self) -> PathBuf {
        self.work_tree.join(".git")
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = RefChange> {
        self.refs.iter().map(|update| {
            let mut described = RefChange::new(&self.work_tree, &update.name);
            described.before = update.before.clone();
            described.after = update.after.clone();
            let commits = update.commits.iter().map(|(id, subject)| Commit::new(id, subject));
            described.commits = commits.collect();
            described.paths = update.paths.iter().map(|path| path.0.clone()).collect();
            described.withheld = update.touches_hidden.then_some(Withheld::HiddenOnHost);
            described
        })
    }

    /// Every path of the workspace that is committed or staged anew.
    pub(crate) fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let committed =
            self.refs.iter().flat_map(|update| &update.paths).map(|path| path.0.clone());
        committed.chain(self.index.iter().map(|update| self.work_tree.join(&update.path)))
    }

    /// The ids that must be in a repository before its refs or its index can name them.
    pub(crate) fn new_ids(&self) -> impl Iterator<Item = &str> {
        let tips = self.refs.iter().filter_map(|update| update.after.as_deref());
        let staged = self.index.iter().filter_map(|update| update.after.as_ref());
        tips.chain(
            staged
                .filter(|staged| !staged.is_submodule() && !staged.flags.intent_to_add)
                .map(|staged| &*staged.id),
        )
    }

    /// The change that leads back.
    pub(crate) fn reversed(&self) -> Self {
        let mut reversed = self.clone();
        std::mem::swap(&mut reversed.head_before, &mut reversed.head_after);
        for update in &mut reversed.refs {
            std::mem::swap(&mut update.before, &mut update.after);
        }
        for update in &mut reversed.index {
            std::mem::swap(&mut update.before, &mut update.after);
        }
        reversed
    }

    /// Whether each name, id and path is one that git would take as that, and as nothing else.
    pub(crate) fn is_well_formed(&self) -> bool {
        let heads = [&self.head_before, &self.head_after];
        let is_sound_head = |head: &&Head| {
            head.branch.iter().all(|name| name.starts_with("refs/heads/") && is_ref_name(name))
                && head.commit.iter().all(|id| is_id(id))
        };
        let is_sound_ref = |update: &RefUpdate| {
            is_ref_name(&update.name)
                && update.before.iter().chain(&update.after).all(|id| is_id(id))
        };
        let is_sound_entry = |update: &IndexUpdate| {
            is_safe_path(&update.path)
                && update.before.iter().chain(&update.after).all(|staged| is_id(&staged.id))
        };
        is_safe_path(&self.work_tree)
            && heads.iter().all(is_sound_head)
            && self.refs.iter().all(is_sound_ref)
            && self.index.iter().all(is_sound_entry)
    }
}

fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// git checks the rest of a name when it is used.
fn is_ref_name(name: &str) -> bool {
    let is_taken = CARRIED.iter().any(|prefix| name.starts_with(prefix));
    (is_taken || name == STASH || name == DETACHED) && !name.contains(['\0', '\n', ' '])
}
