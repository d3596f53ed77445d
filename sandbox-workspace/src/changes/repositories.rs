//! Takes git's own files out of the candidates, and has them turned into commits.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use cofferdam_core::Result;
use cofferdam_core::text::printable;

use super::candidates::{self, Candidates};
use super::node::{Difference, Node, Reason};
use super::state::CollectorState;
use super::{Collector, WriteMode};
use crate::base::Bases;
use crate::blocking::Job;
use crate::git::control::is_bookkeeping;
use crate::git::export::{Export, ExportError, Exported};
use crate::git::repository::Repository;
use crate::{HostWorkspace, LINKED_GIT, git};

#[derive(Default)]
pub(super) struct Repositories {
    pub(super) exported: Vec<Exported>,
    /// Changes that are only named.
    pub(super) left_out: Vec<Difference>,
    /// The files of repositories that git cannot read. They are kept, and withheld.
    pub(super) unsound_files: HashSet<PathBuf>,
    pub(super) notes: Vec<String>,
}

/// Where the host has no git, a repository in the workspace stays a directory of plain files.
pub(super) fn collect(
    collector: &Collector,
    state: &mut CollectorState,
    candidates: &mut Candidates,
    job: &Job,
) -> Result<Repositories> {
    let mut found = Repositories::default();
    let options = &collector.options;
    let Some(workspace) = options.workspace.as_deref() else { return Ok(found) };
    if options.write_mode == WriteMode::ReadOnly {
        return Ok(found);
    }
    let mut linked = linked_candidates(collector, workspace, job)?;
    let contested = collector.originals.contested();
    let bases = Bases::new(workspace, &collector.originals, job);
    let repositories = workspace.repositories.iter().filter(|_| git::is_installed());
    for repository in repositories.clone() {
        let holder = if repository.is_linked { &linked } else { &*candidates };
        let own = beneath(holder, &repository.common)
            .filter(|(path, _)| is_bookkeeping_in(repository, path));
        let own: Candidates =
            own.map(|(path, candidate)| (path.clone(), candidate.clone())).collect();
        if own.is_empty() {
            continue;
        }
        let is_contested = |path: &PathBuf| {
            path.strip_prefix(&repository.common).is_ok_and(|path| repository.is_ref_file(path))
        };
        let spool = state.spool.clone();
        let export = Export {
            workspace,
            repository,
            files: &*options.files,
            root: if repository.is_linked { LINKED_GIT.as_ref() } else { &options.path },
            candidates: &own,
            start_index: bases.start_index(repository),
            is_contested: contested.contains(&repository.contest_mark())
                || (!repository.is_linked && contested.iter().any(is_contested)),
            is_direct: options.write_mode == WriteMode::Direct,
            budget: collector.budget(),
            temporary_directory: &options.temporary_directory,
            spool: &spool,
            job,
        };
        match export.run(state.exports.entry(repository.work_tree.clone()).or_default()) {
            Ok(exported) => found.exported.extend(exported),
            Err(ExportError::Other(error)) => return Err(error),
            Err(ExportError::Unsound(cause)) => {
                job.check()
                    .map_err(|error| cofferdam_core::Error::io("collect", "the changes", error))?;
                found.set_aside(repository, candidates, &cause);
            }
        }
    }
    for repository in repositories {
        let holder = if repository.is_linked { &mut linked } else { &mut *candidates };
        holder.retain(|path, _| {
            !is_bookkeeping_in(repository, path) || found.unsound_files.contains(path)
        });
    }
    // No file is ever written outside the workspace.
    for (path, _) in linked.iter().filter(|(_, candidate)| candidate.is_file()) {
        found.leave_out(Path::new(".git").join(path), None, Some(Node::Unknown { is_link: false }));
    }
    Ok(found)
}

impl Repositories {
    fn leave_out(&mut self, path: PathBuf, old: Option<Node>, new: Option<Node>) {
        self.left_out.push(Difference {
            withheld: Some(Reason::Repository),
            ..Difference::new(path, old, new)
        });
    }

    /// Nothing in the user's repository is removed or replaced for one that the sandbox has broken.
    fn set_aside(
        &mut self,
        repository: &Repository,
        candidates: &mut Candidates,
        cause: &std::io::Error,
    ) {
        let dot_git = repository.work_tree.join(".git");
        self.notes
            .push(printable(format!("no commits are taken from {}: {cause}", dot_git.display())));
        let mut is_removed = false;
        if !repository.is_linked {
            is_removed =
                candidates.get(&repository.common).is_some_and(|found| found.now.is_none());
            candidates
                .retain(|path, found| found.now.is_some() || !path.starts_with(&repository.common));
            let written =
                beneath(candidates, &repository.common).filter(|(_, found)| found.is_file());
            self.unsound_files.extend(written.map(|(path, _)| path.clone()));
        }
        let directory = Some(Node::Directory { mode: 0o755 });
        self.leave_out(dot_git, directory.clone(), directory.filter(|_| !is_removed));
    }
}

fn linked_candidates(
    collector: &Collector,
    workspace: &HostWorkspace,
    job: &Job,
) -> Result<Candidates> {
    let Some(linked) = workspace.linked_git() else { return Ok(Candidates::new()) };
    match collector.options.files.list(LINKED_GIT.as_ref(), job) {
        // The backend shows it read-only.
        Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => Ok(Candidates::new()),
        entries => candidates::find(entries?, &linked.listing, std::iter::empty())
            .map_err(|what| collector.options.files.breach(what)),
    }
}

fn beneath<'a>(
    candidates: &'a Candidates,
    directory: &'a Path,
) -> impl Iterator<Item = (&'a PathBuf, &'a candidates::Candidate)> {
    candidates
        .range(directory.to_owned()..)
        .take_while(move |(path, _)| path.starts_with(directory))
}

fn is_bookkeeping_in(repository: &Repository, path: &Path) -> bool {
    let Ok(relative) = path.strip_prefix(&repository.common) else { return false };
    is_bookkeeping(relative) || relative.strip_prefix(&repository.own).is_ok_and(is_bookkeeping)
}
