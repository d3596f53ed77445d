//! The part of an apply that concerns repositories.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::HostDir;
use cofferdam_runtime::{Error, Result};

use super::Request;
use crate::changes::{Difference, is_directory};
use crate::git::change::RepositoryChange;
use crate::git::commit::commit_files;
use crate::git::control::within_git;
use crate::git::export::Commits;
use crate::git::import::{Direction, Import};
use crate::git::standing::Moves;

pub(super) struct Imports<'a, 'r> {
    request: &'r Request<'a>,
    imports: Vec<(&'a Commits, Import<'a>)>,
}

impl<'a, 'r> Imports<'a, 'r> {
    pub(super) fn open(request: &'r Request<'a>, directory: &HostDir) -> Result<Self> {
        let Request { target, is_original, work_id, .. } = *request;
        let mut imports = Vec::new();
        for commits in
            request.changeset.repositories.iter().filter(|_| request.options.includes_commits())
        {
            let change = &commits.change;
            let opened =
                Import::open(target, directory, change, is_original, work_id, Direction::Apply);
            let opened = opened.map_err(|error| cannot_import(request, change, error))?;
            imports.extend(opened.map(|import| (commits, import)));
        }
        Ok(Self { request, imports })
    }

    /// Where the user's checkout has gone its own way, the files of the sandbox's commits would only lie
    /// in the way of a merge. Takes that repository's files out of the chosen ones, and returns their paths.
    pub(super) fn divert(&mut self, chosen: &mut Vec<&Difference>) -> Result<Vec<PathBuf>> {
        let request = self.request;
        let mut diverted = BTreeSet::new();
        if request.shares_work_tree || !request.options.takes_all_paths() {
            return Ok(Vec::new());
        }
        for (commits, import) in &mut self.imports {
            let change = &commits.change;
            let failed = |error| cannot_import(request, change, error);
            let is_withheld =
                change.is_head_withheld || change.refs.iter().any(|it| it.touches_hidden);
            if change.head_before == change.head_after || is_withheld {
                continue;
            }
            if import.divergence().map_err(failed)?.is_none() {
                continue;
            }
            let committed: HashSet<&Path> = change.head_paths.iter().map(|path| &*path.0).collect();
            let mut paths = BTreeSet::new();
            // One edit can span several files, as a move does, so the work is never split between the two.
            if chosen.iter().any(|found| committed.contains(&*found.path)) {
                let goes_along = |found: &&&Difference| {
                    committed.contains(&*found.path) || is_work_tree_file(found, change)
                };
                paths.extend(chosen.iter().filter(goes_along).map(|found| found.path.clone()));
            }
            match &request.changeset.basis {
                Some(basis) => {
                    let current = basis.state.current.trees();
                    import.divert(commit_files(commits, &current, &paths).map_err(failed)?);
                }
                // Without the sandbox's tree, its uncommitted edits could not be put on the branch.
                None => continue,
            }
            diverted.extend(paths);
        }
        leave_out(chosen, &diverted);
        Ok(diverted.into_iter().collect())
    }

    /// This is the step of an import that can fail for its content, so it comes before any file is
    /// changed. Returns the changes that the repositories lack.
    pub(super) fn add_objects(&mut self) -> Result<Vec<RepositoryChange>> {
        let mut pending = Vec::new();
        for (commits, import) in &mut self.imports {
            let failed = |error| cannot_import(self.request, &commits.change, error);
            import.add_objects(commits).map_err(failed)?;
            pending.extend(import.pending().map_err(failed)?);
        }
        Ok(pending)
    }

    pub(super) fn finish(
        self,
        chosen: &[&Difference],
        notes: &mut Vec<String>,
    ) -> Result<Vec<(&'a Commits, Moves)>> {
        let request = self.request;
        let chosen: HashSet<&Path> = chosen.iter().map(|difference| &*difference.path).collect();
        let mut finished = Vec::new();
        for (commits, import) in self.imports {
            let needed: HashSet<PathBuf> = commits.change.paths().collect();
            let is_there = |path: &PathBuf| chosen.contains(&**path) || !needed.contains(path);
            let has_all_files = request.changeset.differences.iter().all(|it| is_there(&it.path));
            let (own_notes, moves) = import.finish(has_all_files).map_err(|error| {
                let action = "bring the commits home, though the files are applied; apply again to finish in";
                Error::io(action, request.target.join(commits.change.dot_git()), error)
            })?;
            notes.extend(own_notes);
            finished.push((commits, moves));
        }
        Ok(finished)
    }
}

fn is_work_tree_file(found: &Difference, change: &RepositoryChange) -> bool {
    let is_in_work_tree =
        found.path.starts_with(&change.work_tree) && within_git(&found.path).is_none();
    is_in_work_tree && !is_directory(&found.old) && !is_directory(&found.new) && !found.is_ignored
}

/// Also leaves out each directory that is made or removed only for those paths.
fn leave_out(chosen: &mut Vec<&Difference>, paths: &BTreeSet<PathBuf>) {
    let above: HashSet<&Path> = paths.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    let mut needed: HashSet<PathBuf> = HashSet::new();
    chosen.reverse();
    chosen.retain(|Difference { path, old, new, .. }| {
        let is_only_a_parent = above.contains(&**path) && (is_directory(old) || is_directory(new));
        let stays = (!is_only_a_parent && !paths.contains(path))
            || (is_directory(new) && old.is_none() && needed.contains(path));
        if stays && new.is_some() {
            needed.extend(path.parent().map(Path::to_owned));
        }
        stays
    });
    chosen.reverse();
}

fn cannot_import(request: &Request<'_>, change: &RepositoryChange, error: io::Error) -> Error {
    Error::io("bring the commits to", request.target.join(change.dot_git()), error)
}
