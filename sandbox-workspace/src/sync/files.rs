//! Chooses the directory's files that a sync merges into the sandbox's.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::Node;
use cofferdam_runtime::SyncOptions;
use cofferdam_runtime::text::first_few;

use super::{Plan, is_in_git_directory};
use crate::changes::ignored::IgnoreRules;
use crate::changes::merge::merge_into;
use crate::changes::{are_alike, edit};
use crate::private::Private;
use crate::state::Part;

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
        let mut chosen = Vec::new();
        let mut ignored = HashSet::new();
        let mut waiting = Vec::new();
        for found in merge_base.compare(&self.host[Part::Workspace]) {
            let path = &*found.path;
            if is_in_git_directory(self.origin, path) || private.contains(path) {
                continue;
            }
            let is_directory = matches!(found.new.or(found.old), Some(Node::Directory(_)));
            let is_ignored = rules.is_ignored(path, is_directory);
            if is_ignored && !options.includes_ignored() {
                continue;
            }
            // One edit can span several files, as a move does, so none goes ahead of those commits.
            let repository = self.origin.repository_of(path);
            if !is_ignored && repository.is_some_and(|it| held_back.contains(&it.work_tree)) {
                let is_there = are_alike(path, self.sandbox[Part::Workspace].get(path), found.new)?;
                if !is_there && !is_directory {
                    waiting.push(found.path);
                }
                continue;
            }
            if is_ignored {
                ignored.insert(found.path.clone());
            }
            chosen.push(found);
        }

        let merged = merge_into(&mut self.sandbox[Part::Workspace], chosen)?;
        self.conflicts.extend(merged.conflicts.into_iter().filter(|path| !ignored.contains(path)));
        edit(
            &mut self.merge_base[Part::Workspace],
            merged.carried.iter().map(|found| (&*found.path, found.new)),
        );
        self.report.merged.extend(merged.joined);
        self.report.files.extend(merged.files);
        self.report.files.sort();
        if !waiting.is_empty() {
            self.report.notes.push(format!(
                "these files are not written until the sandbox has taken in your commits: {}",
                first_few(&waiting)
            ));
        }
        Ok(())
    }
}
