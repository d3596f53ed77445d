//! What one layer does to the tree beneath it. No I/O.

use std::path::{Path, PathBuf};

use crate::tree::pairs;
use crate::{Directory, Node};

#[derive(Debug, Default)]
pub(crate) struct Delta {
    /// These paths are taken out first. The layer may then add something at the same path.
    pub(crate) removed: Vec<PathBuf>,
    /// A directory here is merged with the one beneath, and anything else replaces what is beneath.
    pub(crate) added: Directory,
}

impl Delta {
    /// Returns `None` if the trees are the same.
    pub(crate) fn between(beneath: &Directory, wanted: &Directory) -> Option<Self> {
        let mut removed = Vec::new();
        let added = subtract(Path::new(""), beneath, wanted, &mut removed)?;
        Some(Self { removed, added })
    }

    pub(crate) fn lay_over(&self, beneath: &Directory) -> Directory {
        let mut tree = beneath.clone();
        self.apply_to(&mut tree);
        tree
    }

    pub(crate) fn apply_to(&self, tree: &mut Directory) {
        for path in &self.removed {
            tree.graft(path, None);
        }
        merge(tree, &self.added);
    }
}

fn subtract(
    path: &Path,
    beneath: &Directory,
    wanted: &Directory,
    removed: &mut Vec<PathBuf>,
) -> Option<Directory> {
    let removed_before = removed.len();
    let mut children = Vec::new();
    if !beneath.shares_children_with(wanted) {
        for (name, old, new) in pairs(Some(beneath), Some(wanted)) {
            let added = match (old, new) {
                (_, None) => {
                    removed.push(path.join(name));
                    None
                }
                (Some(Node::Directory(old)), Some(Node::Directory(new))) => {
                    subtract(&path.join(name), old, new, removed).map(Node::Directory)
                }
                // Content that was missing has come.
                (Some(Node::File(old)), Some(Node::File(new)))
                    if new.is_kept() && !old.is_kept() =>
                {
                    Some(Node::File(new.clone()))
                }
                (Some(old), Some(new)) if old.is_same_version(new) => None,
                (_, Some(new)) => Some(new.clone()),
            };
            children.extend(added.map(|node| (name.into(), node)));
        }
    }
    let is_same = children.is_empty()
        && removed.len() == removed_before
        && beneath.has_same_attributes(wanted);
    (!is_same).then(|| wanted.with_children(children))
}

fn merge(tree: &mut Directory, added: &Directory) {
    if tree.is_empty() {
        return tree.clone_from(added);
    }
    *tree = tree.with_attributes_of(added);
    for (name, node) in added.children() {
        match (tree.children_mut().get_mut(name), node) {
            (Some(Node::Directory(beneath)), Node::Directory(added)) => merge(beneath, added),
            _ => drop(tree.children_mut().insert(name.into(), node.clone())),
        }
    }
}
