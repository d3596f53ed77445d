//! All that is known of a workspace at one moment. Saved work, a snapshot, a checkpoint and a stopped
//! sandbox are each one [`State`].

use std::collections::BTreeSet;
use std::io;
use std::ops::{Index, IndexMut};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::paths::{is_safe_path, join};
use cofferdam_layers::{Directory, LayerStore, Snapshot};
use serde::{Deserialize, Serialize};

use crate::apply::recovery::find_directory;
use crate::git::link::Pointer;
use crate::git::repository::Repository;
use crate::git::{Git, index};
use crate::scan::ScanRules;

/// One of the two trees that a workspace can have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Part {
    /// The workspace itself.
    Workspace,
    /// The git directory that a worktree or a submodule points to.
    LinkedGit,
}

impl Part {
    pub(crate) const ALL: [Self; 2] = [Self::Workspace, Self::LinkedGit];

    /// Whether a listing has failed only because the backend shows this part read-only.
    pub fn is_shown_read_only(self, error: &cofferdam_runtime::Error) -> bool {
        self == Self::LinkedGit && error.io_kind() == Some(io::ErrorKind::NotFound)
    }
}

/// A value for each [`Part`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parts<T>([T; 2]);

impl<T> Parts<T> {
    pub(crate) fn new(of: impl FnMut(Part) -> T) -> Self {
        Self(Part::ALL.map(of))
    }

    pub(crate) fn try_new<E>(mut of: impl FnMut(Part) -> Result<T, E>) -> Result<Self, E> {
        Ok(Self([of(Part::Workspace)?, of(Part::LinkedGit)?]))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<Part> for Parts<T> {
    type Output = T;

    fn index(&self, part: Part) -> &T {
        &self.0[part as usize]
    }
}

impl<T> IndexMut<Part> for Parts<T> {
    fn index_mut(&mut self, part: Part) -> &mut T {
        &mut self.0[part as usize]
    }
}

pub(crate) type Stacks = Parts<Snapshot>;
pub(crate) type Trees = Parts<Directory>;
/// The names of the layers of each part.
pub(crate) type StackNames = Parts<Vec<String>>;

impl Stacks {
    /// Stacks that are only these trees.
    pub(crate) fn unstacked(trees: Trees) -> Self {
        Self(trees.0.map(Snapshot::unstacked))
    }

    pub(crate) fn trees(&self) -> Trees {
        Parts::new(|part| self[part].tree().clone())
    }

    pub(crate) fn names(&self) -> StackNames {
        Parts::new(|part| self[part].names())
    }

    pub(crate) fn load(layers: &LayerStore, names: &StackNames) -> io::Result<Self> {
        Parts::try_new(|part| layers.load(&names[part]))
    }

    /// These stacks, with what it takes to show other trees.
    pub(crate) fn showing(&self, trees: &Trees, layers: &LayerStore) -> io::Result<Self> {
        Parts::try_new(|part| layers.compact(layers.publish(&self[part], &trees[part])?, 0))
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct State {
    pub(crate) origin: Arc<Origin>,
    /// What has been taken from the user's directory, by the freeze and by each sync.
    pub(crate) base: Stacks,
    /// What the directory and the sandbox last had in common. Changes are counted from here. It starts
    /// as the base, and an apply and a sync each move it to the version that they carried over.
    pub(crate) merge_base: Stacks,
    /// What the sandbox has.
    pub(crate) current: Stacks,
}

impl State {
    /// A workspace in which nothing has been done yet.
    pub(crate) fn fresh(origin: Origin, base: Stacks) -> Self {
        Self { origin: Arc::new(origin), merge_base: base.clone(), current: base.clone(), base }
    }

    pub(crate) fn take_bases_of(&mut self, other: &Self, layers: &LayerStore) -> io::Result<()> {
        self.base = self.base.showing(&other.base.trees(), layers)?;
        self.merge_base = self.merge_base.showing(&other.merge_base.trees(), layers)?;
        Ok(())
    }

    /// The same work, as if none of it had been applied.
    pub(crate) fn unapplied(self) -> Self {
        Self { merge_base: self.base.clone(), ..self }
    }

    /// The same state, with all of its layers in this store.
    pub(crate) fn taken_into(&self, layers: &LayerStore) -> io::Result<Self> {
        let base = Parts::try_new(|part| layers.take_in(&self.base[part]))?;
        // The three mostly share their lowest layers, which must not be copied three times.
        let on_base = |stacks: &Stacks| {
            Parts::try_new(|part| match base[part].names() == self.base[part].names() {
                true => layers.take_in(&stacks[part]),
                false => layers.publish(&base[part], stacks[part].tree()),
            })
        };
        let merge_base = on_base(&self.merge_base)?;
        let current = on_base(&self.current)?;
        Ok(Self { origin: self.origin.clone(), base, merge_base, current })
    }
}

/// The user's directory that work is for. Its inode finds it again if it is renamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct UserDirectory {
    pub(crate) named: StoredPath,
    pub(crate) inode: u64,
}

impl UserDirectory {
    /// Where it is now, as far as that can be found out.
    pub(crate) fn path(&self) -> PathBuf {
        let named = &self.named.0;
        if named.is_dir() {
            return named.clone();
        }
        find_directory(named, self.inode).unwrap_or_else(|| named.clone())
    }

    /// Whether it is this directory, whose links are resolved, even under another name.
    pub(crate) fn is(&self, directory: &Path) -> bool {
        let has_moved_here = || directory.metadata().is_ok_and(|found| found.ino() == self.inode);
        self.named.0 == directory || (!self.named.0.exists() && has_moved_here())
    }
}

/// Where a workspace came from, and what was found there.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// An empty workspace, a git URL and a saved snapshot have none.
    pub(crate) directory: Option<UserDirectory>,
    /// Where the host has the linked git directory.
    pub(crate) linked_git: Option<StoredPath>,
    pub(crate) rules: ScanRules,
    /// The workspace's paths that the host has, and the sandbox has not seen.
    pub(crate) hidden: BTreeSet<StoredPath>,
    /// The workspace's files that the sandbox sees with other content than the host has.
    pub(crate) edited: BTreeSet<StoredPath>,
    /// The paths that are hidden, or that had a credential taken out.
    pub(crate) secrets: Vec<StoredPath>,
    /// The repositories whose commits come home as commits, the outermost first.
    pub(crate) repositories: Vec<Repository>,
    pub(crate) pointers: Vec<Pointer>,
}

impl Origin {
    /// Whether the path, or a directory above it, is hidden.
    pub(crate) fn hides(&self, path: &Path) -> bool {
        !self.hidden.is_empty() && path.ancestors().any(|above| self.hidden.contains(above))
    }

    /// The directories in a part that are the host's own, and no part of the work.
    pub(crate) fn shown_live_in(&self, part: Part) -> BTreeSet<PathBuf> {
        match part {
            Part::Workspace => self.rules.shown_live.iter().map(|path| path.0.clone()).collect(),
            Part::LinkedGit => BTreeSet::new(),
        }
    }

    /// Whether the path is, or holds, something that the sandbox did not see as the host has it.
    pub(crate) fn holds_concealed(&self, path: &Path) -> bool {
        [&self.hidden, &self.edited].into_iter().any(|paths| {
            let from_here = paths.range::<StoredPath, _>(StoredPath(path.into())..);
            let mut beneath = from_here.take_while(|found| found.0.starts_with(path));
            beneath.any(|found| !index::is_index(&found.0))
        })
    }

    /// Whether a path that git tracks is hidden, or a file there would take a hidden one's place.
    pub(crate) fn conceals(&self, path: &Path) -> bool {
        let is_submodule = || self.repositories.iter().any(|other| other.work_tree == path);
        self.hides(path) || (self.holds_concealed(path) && !is_submodule())
    }

    /// Takes in the secrets that a later scan has found, where the state has no file of its own.
    pub(crate) fn add_new_secrets(&mut self, later: Self, state: &State) {
        let trees = [&state.merge_base, &state.current].map(|it| it[Part::Workspace].tree());
        for path in later.hidden {
            if trees.iter().all(|tree| tree.get(&path.0).is_none())
                && self.hidden.insert(path.clone())
            {
                self.secrets.push(path);
            }
        }
    }

    /// Whether a path of this part is the bookkeeping of one of its repositories.
    pub(crate) fn is_bookkeeping(&self, part: Part, path: &Path) -> bool {
        self.repositories.iter().any(|found| found.part == part && found.is_bookkeeping(path))
    }

    /// The innermost repository whose work tree holds the path.
    pub(crate) fn repository_of(&self, path: &Path) -> Option<&Repository> {
        let holds =
            |found: &&Repository| path != found.work_tree && path.starts_with(&found.work_tree);
        self.repositories.iter().rfind(holds)
    }

    /// Where the host has a repository's objects and refs now.
    pub(crate) fn host_common(&self, repository: &Repository) -> Option<PathBuf> {
        let holder = match repository.part {
            Part::Workspace => self.directory.as_ref()?.path(),
            Part::LinkedGit => self.linked_git.clone()?.0,
        };
        Some(join(&holder, &repository.common)).filter(|common| common.is_dir())
    }

    /// The user's own git for a repository, if that is still there.
    pub(crate) fn host_git(&self, repository: &Repository) -> Option<Git> {
        let git_directory = join(&self.host_common(repository)?, &repository.own);
        let work_tree = join(&self.directory.as_ref()?.path(), &repository.work_tree);
        Some(Git::of_user(&git_directory, &work_tree, repository.is_sha256))
    }

    /// A stored origin could name any path.
    pub(crate) fn has_safe_paths(&self) -> bool {
        let pointers = self.pointers.iter().map(|pointer| &pointer.path);
        self.repositories.iter().all(Repository::has_safe_paths)
            && pointers.chain(&self.hidden).all(|path| is_safe_path(&path.0))
    }
}
