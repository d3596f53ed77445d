//! An apply that writes only a branch. It cannot conflict, since it merges nothing.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use cofferdam_layers::HostDir;
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Applied, Error, Result, WorkStage};

use super::Request;
use crate::WriteMode;
use crate::changes::{Comparison, budget, is_directory};
use crate::git::branch::BranchWork;
use crate::git::control::within_git;
use crate::git::export::Export;
use crate::state::Part;

pub(crate) fn to_branch(request: &Request<'_>, branch: &str, disk_limit: u64) -> Result<Applied> {
    let Request { target, options, job, .. } = *request;
    job.begin(WorkStage::Applying);
    let failed = |error| Error::io("write the branch in", target, error);
    let Some(basis) = &request.changeset.basis else {
        let reason = "an earlier release saved this work, so only a plain apply can bring it home";
        return Err(Error::invalid("request", reason));
    };
    if !options.includes_commits() {
        return Err(Error::invalid(
            "request",
            "a branch cannot be written without the work's commits",
        ));
    }
    // The branch has all of the work, even what has been applied to the directory.
    let state = basis.state.clone().unapplied();
    let comparison = Comparison { state: &state, write_mode: WriteMode::Isolated, disk_limit, job };
    let is_unmoved = |part| {
        state.merge_base[part].tree().compare(basis.state.merge_base[part].tree()).is_empty()
    };
    let is_all_new = !request.shares_work_tree && Part::ALL.into_iter().all(is_unmoved);
    let anew = if is_all_new { None } else { Some(comparison.run()?) };
    let whole = anew.as_ref().unwrap_or(request.changeset);
    let chosen = whole.choose(options).into_iter();
    let is_file = |node: &Option<_>| node.is_some() && !is_directory(node);
    let chosen = chosen.filter(|found| is_file(&found.old) || is_file(&found.new));
    let mut paths: BTreeSet<PathBuf> = chosen.map(|found| found.path.clone()).collect();
    for change in whole.repositories.iter().map(|commits| &commits.change) {
        let staged = change.index.iter().map(|update| change.work_tree.join(&update.path));
        paths.extend(staged.filter(|path| options.selects_path(path, false)));
    }

    let mut applied = Applied::default();
    let origin = &*state.origin;
    if let Some(inner) = paths.iter().find(|path| within_git(path).is_some()) {
        applied
            .notes
            .push(format!("a branch cannot hold git's own files, such as {}", printable(inner)));
    }
    paths.retain(|path| within_git(path).is_none());
    if let Some(stray) = paths.iter().find(|path| origin.repository_of(path).is_none()) {
        let cause = format!("the workspace has no repository that holds {}", stray.display());
        return Err(failed(io::Error::other(cause)));
    }

    let directory = HostDir::open(target).map_err(failed)?;
    let current = state.current.trees();
    let mut prepared = Vec::new();
    for repository in &origin.repositories {
        let own = paths.iter().filter(|path| origin.repository_of(path) == Some(repository));
        let own: BTreeSet<PathBuf> = own.cloned().collect();
        let exported = whole.repositories.iter().find(|it| it.quarantine.repository == *repository);
        let export = Export {
            origin,
            repository,
            current: &current,
            is_direct: false,
            budget: budget(disk_limit),
        };
        let commits = match exported {
            Some(commits) => commits.clone(),
            None if own.is_empty() => continue,
            None => export.compare(&mut state.merge_base.trees()).map_err(failed)?,
        };
        let work = BranchWork {
            commits: &commits,
            current: &current,
            paths: own,
            branch,
            work_id: request.work_id,
        };
        prepared.push(work.prepare(target, &directory, request.is_original).map_err(failed)?);
    }
    if prepared.is_empty() {
        return Err(failed(io::Error::other("the work has no change that a branch can hold")));
    }
    for branch in prepared {
        applied.notes.extend(branch.finish().map_err(failed)?);
    }
    Ok(applied)
}
