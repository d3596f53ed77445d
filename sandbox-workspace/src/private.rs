//! The files that only one sandbox sees: revealed secrets, and git's pointers to the paths inside.
//!
//! They lie in a temporary layer on top of the state. No state has them unless the sandbox has written
//! them, so they reach no store and no other sandbox.

use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::{Directory, LayerStore, Node};
use cofferdam_leftovers::temporary_directory;

use crate::HostWorkspace;
use crate::freeze::temporary::sweep_temporary_layers;
use crate::freeze::{Sharing, copy_file};
use crate::state::{Origin, Part, Parts, State, Trees};

/// Files and links, each with its part and its path.
#[derive(Debug, Clone, Default)]
pub(crate) struct Private(Vec<(Part, PathBuf, Node)>);

pub(crate) fn temporary_layers() -> LayerStore {
    LayerStore::temporary(&temporary_directory())
}

/// Moves the revealed secrets out of a scan. Their directories stay.
pub(crate) fn take_revealed(scanned: &mut HostWorkspace) -> io::Result<Vec<(PathBuf, Node)>> {
    let mut found = Vec::new();
    for path in &scanned.revealed {
        match scanned.tree.get(path) {
            Some(Node::Directory(directory)) => {
                directory.walk(path, &mut |path, node| found.push((path.to_owned(), node.clone())));
            }
            node => found.extend(node.map(|node| (path.clone(), node.clone()))),
        }
    }
    found.retain(|(_, node)| matches!(node, Node::File(_) | Node::Symlink(_)));
    found.sort_by(|first, second| first.0.cmp(&second.0));
    found.dedup_by(|first, second| first.0 == second.0);
    let draft = temporary_layers().draft();
    for (path, node) in &mut found {
        sweep_temporary_layers();
        if let Node::File(file) = node {
            *file = copy_file(scanned, path, file, &draft, Sharing::Nothing)?;
        }
        scanned.tree.graft(path, None);
    }
    Ok(found)
}

impl Private {
    pub(crate) fn add(&mut self, part: Part, files: Vec<(PathBuf, Node)>) {
        self.0.extend(files.into_iter().map(|(path, node)| (part, path, node)));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = (Part, &PathBuf)> {
        self.0.iter().map(|(part, path, _)| (*part, path))
    }

    /// These secrets, but for the ones that are now hidden.
    pub(crate) fn in_sight_of(mut self, origin: &Origin) -> Self {
        self.0.retain(|(part, path, _)| *part != Part::Workspace || !origin.hides(path));
        self
    }

    /// These secrets, and the pointers for a sandbox that has the parts at these paths.
    pub(crate) fn with_pointers(
        &self,
        origin: &Origin,
        inside: &Parts<PathBuf>,
    ) -> io::Result<Self> {
        let mut private = self.clone();
        let drafts = Parts::new(|_| temporary_layers().draft());
        for pointer in &origin.pointers {
            let path = &pointer.path.0;
            let file = drafts[pointer.part].add(path, 0o644, &pointer.content(inside)[..])?;
            private.0.push((pointer.part, path.clone(), Node::File(file)));
        }
        Ok(private)
    }

    /// Those that a sandbox in this state has neither written nor removed.
    pub(crate) fn untouched_in(&self, state: &State) -> Self {
        let is_untouched = |(part, path, _): &&(Part, PathBuf, Node)| {
            let base = state.base[*part].tree();
            let current = state.current[*part].tree();
            let has_directory =
                path.parent().is_some_and(|above| current.directory(above).is_some());
            match (base.get(path), current.get(path)) {
                (Some(base), Some(current)) => base.is_same_version(current),
                (base, current) => base.is_none() && current.is_none() && has_directory,
            }
        };
        Self(self.0.iter().filter(is_untouched).cloned().collect())
    }

    /// What a sandbox sees of these trees.
    pub(crate) fn laid_over(&self, mut trees: Trees) -> Trees {
        for (part, path, node) in &self.0 {
            trees[*part].put(path, Some(node.clone()));
        }
        trees
    }

    /// Takes out of what a sandbox sees each file that it has left alone.
    pub(crate) fn lift_from(&self, part: Part, seen: &mut Directory, base: &Directory) {
        for (_, path, node) in self.0.iter().filter(|(own, ..)| *own == part) {
            let is_left_alone = match (seen.get(path), node) {
                (Some(Node::File(found)), Node::File(own)) => {
                    found.has_same_bytes(own, path).unwrap_or(false)
                }
                (found, own) => found.is_some_and(|found| found.is_same_version(own)),
            };
            if is_left_alone {
                seen.graft(path, base.get(path).cloned());
            }
        }
    }

    /// A secret that the sandbox has changed or removed is work like any other, so its base is kept.
    pub(crate) fn keep_bases_of_changed(
        &self,
        state: &mut State,
        is_removed: impl Fn(Part, &Path) -> bool,
        layers: &LayerStore,
    ) -> io::Result<()> {
        let mut base = state.base.trees();
        let mut merge_base = state.merge_base.trees();
        for (part, path, node) in &self.0 {
            let is_changed =
                is_removed(*part, path) || state.current[*part].tree().get(path).is_some();
            if is_changed && base[*part].get(path).is_none() {
                base[*part].put(path, Some(node.clone()));
                merge_base[*part].put(path, Some(node.clone()));
            }
        }
        state.base = state.base.showing(&base, layers)?;
        state.merge_base = state.merge_base.showing(&merge_base, layers)?;
        Ok(())
    }
}
