//! The three-way merge of changes into a tree that has edits of its own. No I/O but reading layers.

use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{Directory, Draft, Node, RegularFile, Unequal};

use super::are_alike;
use crate::apply::merge::{LARGEST_MERGED, merge, merge_modes};
use crate::private::temporary_layers;

/// What has become of the changes.
#[derive(Default)]
pub(crate) struct Merged<'a> {
    /// Those that the tree has now, sorted by path.
    pub(crate) carried: Vec<Unequal<'a>>,
    pub(crate) conflicts: Vec<PathBuf>,
    /// The files that were written or removed.
    pub(crate) files: Vec<PathBuf>,
    /// Those of them that hold the edits of both sides.
    pub(crate) joined: Vec<PathBuf>,
}

fn is_directory(node: Option<&Node>) -> bool {
    matches!(node, Some(Node::Directory(_)))
}

/// The changes are sorted by path.
pub(crate) fn merge_into<'a>(
    tree: &mut Directory,
    changes: Vec<Unequal<'a>>,
) -> io::Result<Merged<'a>> {
    let draft = temporary_layers().draft();
    let mut merged = Merged::default();
    let empties = |found: &Unequal<'_>| is_directory(found.old) && !is_directory(found.new);
    let (emptied, others): (Vec<_>, Vec<_>) = changes.into_iter().partition(empties);
    // A directory makes way only once all that is removed from it is gone.
    for found in others.into_iter().chain(emptied.into_iter().rev()) {
        let is_carried = if empties(&found) {
            merged.remove_directory(tree, &found)?
        } else {
            merged.add_file(tree, &found, &draft)?
        };
        if is_carried { merged.carried.push(found) } else { merged.conflicts.push(found.path) }
    }
    merged.carried.sort_by(|first, second| first.path.cmp(&second.path));
    Ok(merged)
}

impl Merged<'_> {
    /// Returns false for a conflict.
    fn add_file(
        &mut self,
        tree: &mut Directory,
        Unequal { path, old, new }: &Unequal<'_>,
        draft: &Draft,
    ) -> io::Result<bool> {
        let own = tree.get(path);
        if are_alike(path, *old, *new)? || are_alike(path, own, *new)? {
            return Ok(true);
        }
        let is_beneath_a_file = || {
            let mut above = parent_of(path).ancestors().filter_map(|above| tree.get(above));
            above.any(|node| node.as_directory().is_none())
        };
        let node = match (*old, own, *new) {
            (.., Some(_)) if is_beneath_a_file() => return Ok(false),
            _ if are_alike(path, own, *old)? => new.cloned(),
            // A mode that the tree has set on a directory stays, and so does its removal of one.
            (_, Some(Node::Directory(_)), Some(Node::Directory(_))) => return Ok(true),
            (Some(Node::Directory(_)), ..) => return Ok(true),
            (Some(Node::File(old)), Some(Node::File(own)), Some(Node::File(new))) => {
                let Some(joined) = merge_files(path, [old, own, new], draft)? else {
                    return Ok(false);
                };
                if are_alike(path, tree.get(path), Some(&joined))? {
                    return Ok(true);
                }
                self.joined.push(path.clone());
                Some(joined)
            }
            _ => return Ok(false),
        };
        if !is_directory(node.as_ref()) {
            self.files.push(path.clone());
        }
        tree.put(path, node);
        Ok(true)
    }

    /// Returns false for a conflict. A directory that is only removed stays if the tree has files of its own there.
    fn remove_directory(
        &mut self,
        tree: &mut Directory,
        Unequal { path, new, .. }: &Unequal<'_>,
    ) -> io::Result<bool> {
        let own = tree.get(path);
        if own.is_some_and(|own| own.as_directory().is_none_or(|directory| !directory.is_empty())) {
            return Ok(new.is_none() || are_alike(path, own, *new)?);
        }
        self.files.extend(new.map(|_| path.clone()));
        tree.graft(path, new.cloned());
        Ok(true)
    }
}

fn merge_files(path: &Path, sides: [&RegularFile; 3], draft: &Draft) -> io::Result<Option<Node>> {
    let [old, own, new] = sides;
    let can_be_read = sides.iter().all(|file| file.is_kept() && file.size <= LARGEST_MERGED);
    let Some(mode) = merge_modes(old.mode, own.mode, new.mode).filter(|_| can_be_read) else {
        return Ok(None);
    };
    let merged = merge(&old.read(path)?, &new.read(path)?, &own.read(path)?);
    merged.map(|merged| draft.add(path, mode, &merged[..]).map(Node::File)).transpose()
}
