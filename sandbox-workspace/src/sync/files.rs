//! The three-way merge of the directory's files into the sandbox's. No I/O but reading layers.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{Draft, Node, RegularFile, Unequal};
use cofferdam_runtime::SyncOptions;
use cofferdam_runtime::text::first_few;

use super::{Plan, is_in_git_directory};
use crate::apply::merge::{LARGEST_MERGED, merge, merge_modes};
use crate::changes::ignored::IgnoreRules;
use crate::changes::{are_alike, edit};
use crate::private::{Private, temporary_layers};
use crate::state::Part;

fn is_directory(node: Option<&Node>) -> bool {
    matches!(node, Some(Node::Directory(_)))
}

impl Plan<'_> {
    /// `held_back` are the work trees with commits that the sandbox has yet to take in with git.
    pub(super) fn add_files(
        &mut self,
        held_back: &BTreeSet<PathBuf>,
        private: &Private,
        options: &SyncOptions,
    ) -> io::Result<()> {
        let merge_base = self.merge_base[Part::Workspace].clone();
        let mut rules = IgnoreRules::new(self.host_origin, self.host);
        let private: HashSet<&Path> = private.paths().map(|(_, path)| &**path).collect();
        let draft = temporary_layers().draft();
        let mut carried = Vec::new();
        let mut emptied = Vec::new();
        let mut waiting = Vec::new();
        for found in merge_base.compare(&self.host[Part::Workspace]) {
            let path = &*found.path;
            if is_in_git_directory(self.origin, path) || private.contains(path) {
                continue;
            }
            let is_ignored = rules.is_ignored(path, is_directory(found.new.or(found.old)));
            if is_ignored && !options.includes_ignored() {
                continue;
            }
            // One edit can span several files, as a move does, so none goes ahead of those commits.
            let repository = self.origin.repository_of(path);
            if !is_ignored && repository.is_some_and(|it| held_back.contains(&it.work_tree)) {
                let is_there = are_alike(path, self.sandbox[Part::Workspace].get(path), found.new)?;
                if !is_there && !is_directory(found.new.or(found.old)) {
                    waiting.push(found.path);
                }
            } else if is_directory(found.old) && !is_directory(found.new) {
                emptied.push((found, is_ignored));
            } else if self.add_file(&found, &draft)? {
                carried.push(found);
            } else if !is_ignored {
                self.conflicts.push(found.path);
            }
        }
        // A directory makes way only once all that the user has removed from it is gone.
        for (found, is_ignored) in emptied.into_iter().rev() {
            if self.remove_directory(&found)? {
                carried.push(found);
            } else if !is_ignored {
                self.conflicts.push(found.path);
            }
        }
        carried.sort_by(|first, second| first.path.cmp(&second.path));
        edit(
            &mut self.merge_base[Part::Workspace],
            carried.iter().map(|found| (&*found.path, found.new)),
        );
        self.report.files.sort();
        if !waiting.is_empty() {
            self.report.notes.push(format!(
                "these files are not written until the sandbox has taken in your commits: {}",
                first_few(&waiting)
            ));
        }
        Ok(())
    }

    /// Returns false for a conflict.
    fn add_file(
        &mut self,
        Unequal { path, old, new }: &Unequal<'_>,
        draft: &Draft,
    ) -> io::Result<bool> {
        let sandbox = &mut self.sandbox[Part::Workspace];
        let own = sandbox.get(path);
        if are_alike(path, *old, *new)? || are_alike(path, own, *new)? {
            return Ok(true);
        }
        let is_beneath_a_file = || {
            let mut above = parent_of(path).ancestors().filter_map(|above| sandbox.get(above));
            above.any(|node| node.as_directory().is_none())
        };
        let node = match (*old, own, *new) {
            (.., Some(_)) if is_beneath_a_file() => return Ok(false),
            _ if are_alike(path, own, *old)? => new.cloned(),
            // A mode that the sandbox has set on a directory stays, and so does its removal of one.
            (_, Some(Node::Directory(_)), Some(Node::Directory(_))) => return Ok(true),
            (Some(Node::Directory(_)), ..) => return Ok(true),
            (Some(Node::File(old)), Some(Node::File(own)), Some(Node::File(new))) => {
                let Some(merged) = merge_files(path, [old, own, new], draft)? else {
                    return Ok(false);
                };
                if are_alike(path, sandbox.get(path), Some(&merged))? {
                    return Ok(true);
                }
                self.report.merged.push(path.clone());
                Some(merged)
            }
            _ => return Ok(false),
        };
        if !is_directory(node.as_ref()) {
            self.report.files.push(path.clone());
        }
        sandbox.put(path, node);
        Ok(true)
    }

    /// Returns false for a conflict. A directory that the user has only removed stays if the sandbox
    /// has files of its own there.
    fn remove_directory(&mut self, Unequal { path, new, .. }: &Unequal<'_>) -> io::Result<bool> {
        let sandbox = &mut self.sandbox[Part::Workspace];
        let own = sandbox.get(path);
        if own.is_some_and(|own| own.as_directory().is_none_or(|directory| !directory.is_empty())) {
            return Ok(new.is_none() || are_alike(path, own, *new)?);
        }
        self.report.files.extend(new.map(|_| path.clone()));
        sandbox.graft(path, new.cloned());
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
