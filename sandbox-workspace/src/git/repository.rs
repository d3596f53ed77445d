//! The repositories that a workspace has, and which of their files say where they stand.

use std::path::{Path, PathBuf};

use cofferdam_layers::paths::{is_safe_path, join, parent_of};
use cofferdam_layers::{Directory, Node, RegularFile, format};
use serde::{Deserialize, Serialize};

use super::control::{is_bookkeeping, is_object, within_git};
use super::{config, link};
use crate::HostWorkspace;
use crate::state::Part;

/// Each file or directory that shows that git is in the middle of something, and what that is.
pub(super) const UNFINISHED: [(&str, &str); 6] = [
    ("rebase-merge", "rebase"),
    ("rebase-apply", "rebase"),
    ("MERGE_HEAD", "merge"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
    ("sequencer", "cherry-pick"),
];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Repository {
    /// The path, relative to the workspace.
    #[serde(with = "format::path")]
    pub(crate) work_tree: PathBuf,
    /// The tree that holds its git directory.
    pub(crate) part: Part,
    /// The directory of its objects and refs, relative to the tree that holds it.
    #[serde(with = "format::path")]
    pub(crate) common: PathBuf,
    /// The directory of its `HEAD` and index, relative to `common`. Empty except for a worktree.
    #[serde(with = "format::path")]
    pub(crate) own: PathBuf,
    pub(crate) is_sha256: bool,
    pub(crate) has_reftable: bool,
}

/// The outermost come first.
pub(crate) fn find_all(workspace: &HostWorkspace, git_files: &[PathBuf]) -> Vec<Repository> {
    let mut named: Vec<&PathBuf> =
        workspace.survey.git_directories.iter().chain(git_files).collect();
    named.sort_by_key(|path| (path.iter().count(), *path));
    named.into_iter().filter_map(|dot_git| Repository::locate(workspace, dot_git)).collect()
}

impl Repository {
    /// Returns `None` if this `.git` leads to no repository that the sandbox can see.
    fn locate(workspace: &HostWorkspace, dot_git: &Path) -> Option<Self> {
        let absolute = workspace.root().join(dot_git);
        let git_directory = link::git_directory_of(&absolute).unwrap_or(absolute);
        let common = link::common_directory_of(&git_directory);
        let own = git_directory.strip_prefix(&common).ok()?;
        let is_worktree = own.parent() == Some(Path::new("worktrees"));
        if !is_worktree && !own.as_os_str().is_empty() {
            return None;
        }
        let is_inside = common.starts_with(workspace.root());
        let part = if is_inside { Part::Workspace } else { Part::LinkedGit };
        let holder = workspace.part(part)?;
        let common = common.strip_prefix(holder.root()).ok()?;
        // Outside a `.git`, its configuration would be an ordinary file that a sandbox can change.
        if is_inside && within_git(common).is_none() {
            return None;
        }
        holder.tree.get(&common.join(own).join("HEAD"))?;
        holder.tree.directory(&common.join("objects"))?;
        let settings =
            holder.directory.read(&common.join("config"), config::LARGEST).unwrap_or_default();
        let extension = |key| config::value(&settings, "extensions", key).unwrap_or_default();
        Some(Self {
            work_tree: parent_of(dot_git).into(),
            part,
            common: common.into(),
            own: own.into(),
            is_sha256: extension("objectformat") == b"sha256",
            has_reftable: extension("refstorage") == b"reftable",
        })
    }

    /// The git directory, relative to the tree that holds it.
    pub(crate) fn git_directory(&self) -> PathBuf {
        join(&self.common, &self.own)
    }

    pub(crate) fn index_path(&self) -> PathBuf {
        self.git_directory().join("index")
    }

    /// Whether a path of the tree that holds it is git's own bookkeeping.
    pub(crate) fn is_bookkeeping(&self, path: &Path) -> bool {
        let Ok(relative) = path.strip_prefix(&self.common) else { return false };
        is_bookkeeping(relative) || relative.strip_prefix(&self.own).is_ok_and(is_bookkeeping)
    }

    /// The paths, in the tree that holds it, that say where its refs, its stashes and its index stand.
    fn state_locations(&self) -> impl Iterator<Item = PathBuf> {
        let shared = ["refs", "reftable", "packed-refs", "shallow", "logs/refs/stash"];
        let own = ["HEAD", "index"].into_iter().chain(self.own.file_name().map(|_| "reftable"));
        let shared = shared.into_iter().map(|name| self.common.join(name));
        shared.chain(own.map(|name| self.git_directory().join(name)))
    }

    /// Whether a path of the tree that holds it is one of its [state files](Self::state_files).
    pub(crate) fn is_state_file(&self, path: &Path) -> bool {
        if !path.starts_with(&self.common) || path.extension().is_some_and(|it| it == "lock") {
            return false;
        }
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        (name.starts_with(b"sharedindex.") && parent_of(path) == self.git_directory())
            || self.state_locations().any(|location| path.starts_with(location))
    }

    /// All files that git needs, besides objects, to say where the repository stands.
    pub(crate) fn state_files<'a>(&self, holder: &'a Directory) -> Vec<(PathBuf, &'a RegularFile)> {
        let git_directory = self.git_directory();
        let beside_index =
            holder.directory(&git_directory).into_iter().flat_map(Directory::children);
        let shared_indexes = beside_index
            .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"sharedindex."))
            .map(|(name, _)| git_directory.join(name));
        let mut files = Vec::new();
        for location in self.state_locations().chain(shared_indexes) {
            files.extend(holder.files_beneath(&location));
            files.extend(holder.file(&location).map(|file| (location, file)));
        }
        files.retain(|(path, _)| path.extension().is_none_or(|extension| extension != "lock"));
        files
    }

    /// Gives a tree the refs and the index that another has, with the objects that those need.
    pub(crate) fn copy_state(&self, from: &Directory, to: &mut Directory) {
        for (path, _) in self.state_files(&to.clone()) {
            to.graft(&path, None);
        }
        for (path, file) in self.state_files(from) {
            to.put(&path, Some(Node::File(file.clone())));
        }
        self.copy_objects(from, to);
    }

    /// Gives a tree the objects that it lacks and another has, those of Git LFS included.
    pub(crate) fn copy_objects(&self, from: &Directory, to: &mut Directory) {
        let directories = ["objects", "lfs"].map(|name| self.common.join(name));
        for (path, file) in directories.iter().flat_map(|directory| from.files_beneath(directory)) {
            if is_object(&path) && to.get(&path).is_none() {
                to.put(&path, Some(Node::File(file.clone())));
            }
        }
    }

    /// What git is in the middle of, if anything.
    pub(crate) fn unfinished(&self, holder: &Directory) -> Option<&'static str> {
        let own = holder.directory(&self.git_directory())?;
        let mut found = UNFINISHED.iter().filter(|(name, _)| own.child(name.as_ref()).is_some());
        found.next().map(|(_, operation)| *operation)
    }

    pub(crate) fn has_safe_paths(&self) -> bool {
        [&self.work_tree, &self.common, &self.own].into_iter().all(|path| is_safe_path(path))
    }
}
