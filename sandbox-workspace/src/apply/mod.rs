//! Makes all of the chosen changes in a host directory, or none, and destroys nothing of the user's.
//!
//! New content is first written to a staging directory. Each file is then swapped in by a rename that
//! keeps what it displaces, and that is checked by content. If any is not what the plan expected, the
//! user has just changed it, and everything is swapped back.

mod fingerprint;
mod journal;
mod keep;
mod merge;
mod plan;
pub(crate) mod recovery;
mod spelling;
mod stage;
mod steps;
pub(crate) mod undo;

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_core::text::printable;
use cofferdam_core::{Applied, ApplyOptions, Error, Result, WorkStage};
use journal::{ApplyRecord, Journal};
use plan::ApplyPlan;

use crate::HostDir;
use crate::blocking::Job;
use crate::changes::changeset::Changeset;
use crate::changes::node::Difference;
use crate::git::import::{Direction, Import};
use crate::git::state::RepositoryChange;
use crate::saved::WorkDirectory;

/// A file that changes during an apply may merge, or be an ignored one, so the plan is made again.
const MOST_ATTEMPTS: u32 = 3;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Request<'a> {
    pub(crate) changeset: &'a Changeset,
    pub(crate) chosen: Vec<&'a Difference>,
    pub(crate) options: &'a ApplyOptions,
    /// The target directory, with links resolved.
    pub(crate) target: &'a Path,
    /// Whether the target is the directory that the sandbox started on.
    pub(crate) is_original: bool,
    /// A mirror overwrites whatever the host has, and keeps modification times.
    pub(crate) is_mirror: bool,
    pub(crate) work_id: &'a str,
    pub(crate) work: Option<&'a WorkDirectory>,
    pub(crate) job: &'a Job,
}

pub(crate) enum Outcome {
    /// The work was applied. The paths are the work trees of the repositories that got all of their
    /// files.
    Applied(Applied, Vec<PathBuf>),
    /// Nothing was changed.
    Conflict(Vec<PathBuf>),
}

pub(crate) fn apply(request: &Request<'_>) -> Result<Outcome> {
    let Request { target, job, .. } = *request;
    job.begin(WorkStage::Applying);
    let store = request.work.map(WorkDirectory::store);
    let failed = |error| Error::io("apply changes to", target, error);
    let (directory, _lock) = recovery::open_settled(target, store, job, failed)?;

    let mut plan = plan::make(request, &directory)?;
    if !plan.conflicts.is_empty() {
        return Ok(Outcome::Conflict(plan.conflicts));
    }
    let imports = add_objects(request, &directory)?;
    let mut pending = Vec::new();
    for import in &imports {
        if import.is_pending().map_err(|error| cannot_import(request, import.change(), error))? {
            pending.push(RepositoryChange { pack: None, ..import.change().clone() });
        }
    }

    let mut applied = Applied::default();
    let mut attempts = 1;
    while !plan.changes.is_empty() || !pending.is_empty() {
        let Some(raced) = transact(request, &directory, &plan, &pending, &mut applied.notes)?
        else {
            break;
        };
        plan = plan::make(request, &directory)?;
        if !plan.conflicts.is_empty() {
            return Ok(Outcome::Conflict(plan.conflicts));
        }
        if attempts == MOST_ATTEMPTS {
            return Ok(Outcome::Conflict(vec![raced]));
        }
        attempts += 1;
    }
    applied.merged = plan.merged;
    applied.kept = plan.kept;

    let mut whole_repositories = Vec::new();
    for import in imports {
        let change = import.change();
        let has_all_files = has_all_files(request, change);
        let notes = import.finish(has_all_files).map_err(|error| {
            let action =
                "bring the commits home, though the files are applied; apply again to finish in";
            Error::io(action, target.join(change.dot_git()), error)
        })?;
        applied.notes.extend(notes);
        if has_all_files {
            whole_repositories.push(change.work_tree.clone());
        }
    }
    Ok(Outcome::Applied(applied, whole_repositories))
}

/// Two applies to one directory take turns, so that each sees the other's changes.
fn open_locked(target: &Path, job: &Job) -> io::Result<(HostDir, File)> {
    let directory = HostDir::open(target)?;
    let lock = directory.open_directory("".as_ref())?;
    // Not every network file system can lock a directory, and the checks hold without the lock.
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        job.check()?;
        std::thread::sleep(LOCK_PAUSE);
    }
    Ok((directory, lock))
}

/// This is the step of an import that can fail for its content, so it comes before any file is changed.
fn add_objects<'a>(request: &Request<'a>, directory: &HostDir) -> Result<Vec<Import<'a>>> {
    let mut imports = Vec::new();
    let Changeset { manifest, content, .. } = request.changeset;
    for change in manifest.repositories.iter().filter(|_| request.options.includes_commits()) {
        let failed = |error| cannot_import(request, change, error);
        let opened = Import::open(
            request.target,
            directory,
            change,
            request.is_original,
            request.work_id,
            Direction::Apply,
        );
        let Some(mut import) = opened.map_err(failed)? else { continue };
        import.add_objects(change.pack.map(|pack| content.spool.reader(pack))).map_err(failed)?;
        imports.push(import);
    }
    Ok(imports)
}

fn cannot_import(request: &Request<'_>, change: &RepositoryChange, error: io::Error) -> Error {
    Error::io("bring the commits to", request.target.join(change.dot_git()), error)
}

/// Whether the apply takes every file that the commits, or the staged entries, are about.
fn has_all_files(request: &Request<'_>, change: &RepositoryChange) -> bool {
    let chosen: HashSet<&Path> =
        request.chosen.iter().map(|difference| &*difference.path).collect();
    let needed: HashSet<PathBuf> = change.paths().collect();
    let mut differences = request.changeset.manifest.differences.iter();
    differences.all(|Difference { path, .. }| chosen.contains(&**path) || !needed.contains(path))
}

/// Carries out a plan. If the user has changed a path meanwhile, undoes it and returns that path.
fn transact(
    request: &Request<'_>,
    directory: &HostDir,
    plan: &ApplyPlan<'_>,
    repositories: &[RepositoryChange],
    notes: &mut Vec<String>,
) -> Result<Option<PathBuf>> {
    let target = request.target;
    let failed = |error| Error::io("apply changes to", target, error);
    let keep_in = request.work.map(WorkDirectory::next_apply_directory);
    let journal =
        Journal::begin(directory, target, request.work.map(WorkDirectory::store), keep_in)?;

    let mut record = ApplyRecord { steps: Vec::new(), repositories: repositories.to_vec() };
    let mut attempt = || -> Result<Option<PathBuf>> {
        let steps = stage::stage(request, directory, journal.staging(), plan)?;
        record.steps = steps;
        journal.write_steps(directory, &record).map_err(failed)?;
        let raced =
            steps::perform(directory, target, journal.staging(), &record.steps, request.job)?;
        if raced.is_none() {
            journal.commit(directory, &record).map_err(failed)?;
        }
        Ok(raced)
    };
    let attempted = attempt();
    if !matches!(attempted, Ok(None)) {
        journal.roll_back(directory, target, &record.steps)?;
        return attempted;
    }
    if let Err(error) = journal.finish(directory, target, &record) {
        notes.push(printable(format!(
            "the changes are applied, but that cannot be undone: {error}"
        )));
    }
    Ok(None)
}
