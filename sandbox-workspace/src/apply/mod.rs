//! Makes all of the chosen changes in a host directory, or none, and destroys nothing of the user's.
//!
//! New content is first written to a staging directory. Each file is then swapped in by a rename that
//! keeps what it displaces, and that is checked by content. If any is not what the plan expected, the
//! user has just changed it, and everything is swapped back.

mod branch;
mod commits;
mod fingerprint;
mod journal;
mod keep;
pub(crate) mod merge;
mod plan;
pub(crate) mod recovery;
mod spelling;
mod stage;
mod steps;
pub(crate) mod undo;

use std::io;
use std::path::{Path, PathBuf};

pub(crate) use branch::to_branch;
use cofferdam_layers::HostDir;
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Applied, ApplyOptions, Error, Result, WorkStage};
use commits::Imports;
use journal::{ApplyRecord, Journal};
use plan::ApplyPlan;
pub(crate) use steps::Step;

use crate::blocking::{Job, Lock, wait_for_lock};
use crate::changes::{Changeset, Difference};
use crate::git::change::RepositoryChange;
use crate::git::export::Commits;
use crate::git::standing::Moves;
use crate::saved::WorkDirectory;

/// A file that changes during an apply may merge, or be an ignored one, so the plan is made again.
const MOST_ATTEMPTS: u32 = 3;

pub(crate) struct Request<'a> {
    pub(crate) changeset: &'a Changeset,
    pub(crate) options: &'a ApplyOptions,
    /// The target directory, with links resolved.
    pub(crate) target: &'a Path,
    /// Whether the target is the directory that the sandbox started on.
    pub(crate) is_original: bool,
    /// A mirror keeps modification times. Unless it merges, it overwrites whatever the host has.
    pub(crate) is_mirror: bool,
    /// When a mirrored directory was copied into the sandbox.
    pub(crate) copied_at: Option<cofferdam_layers::Timestamp>,
    /// Whether the sandbox's files are in the target's work tree whatever becomes of its commits.
    pub(crate) shares_work_tree: bool,
    pub(crate) work_id: &'a str,
    pub(crate) work: Option<&'a WorkDirectory>,
    pub(crate) job: &'a Job,
}

pub(crate) enum Outcome<'a> {
    Applied(Applied, Delivery<'a>),
    /// Nothing was changed.
    Conflict(Vec<PathBuf>),
}

/// What an apply has carried over.
pub(crate) struct Delivery<'a> {
    /// The differences that the directory now has, sorted by path.
    pub(crate) files: Vec<&'a Difference>,
    /// What each repository now has in common with the sandbox.
    pub(crate) repositories: Vec<(&'a Commits, Moves)>,
    /// Whether all but the ignored and the withheld changes are in the directory or on a branch.
    pub(crate) is_whole: bool,
    /// Where the apply can be undone from.
    pub(crate) record: Option<PathBuf>,
    /// A sync must not come between the apply and the move of the merge base.
    _turn: Lock,
}

pub(crate) fn apply<'a>(request: &Request<'a>) -> Result<Outcome<'a>> {
    let Request { target, job, .. } = *request;
    job.begin(WorkStage::Applying);
    let store = request.work.map(WorkDirectory::store);
    let failed = |error| Error::io("apply changes to", target, error);
    let (directory, turn) = recovery::open_settled(target, store, job, failed)?;
    let mut chosen = request.changeset.choose(request.options);
    let is_whole = request
        .changeset
        .choose(&ApplyOptions::new())
        .iter()
        .all(|it| chosen.binary_search_by(|found| found.path.cmp(&it.path)).is_ok());
    let mut imports = Imports::open(request, &directory)?;
    let diverted = imports.divert(&mut chosen)?;
    let mut plan = plan::make(request, &chosen, &directory)?;
    if !plan.conflicts.is_empty() {
        return Ok(Outcome::Conflict(plan.conflicts));
    }
    let pending = imports.add_objects()?;

    let mut applied = Applied::default();
    let record = request.work.map(WorkDirectory::next_apply_directory);
    let mut attempts = 1;
    while !plan.changes.is_empty() || !pending.is_empty() {
        let Some(raced) = transact(request, &directory, &plan, &pending, &mut applied.notes)?
        else {
            break;
        };
        plan = plan::make(request, &chosen, &directory)?;
        if !plan.conflicts.is_empty() {
            return Ok(Outcome::Conflict(plan.conflicts));
        }
        if attempts == MOST_ATTEMPTS {
            return Ok(Outcome::Conflict(vec![raced]));
        }
        attempts += 1;
    }

    let repositories = imports.finish(&chosen, &mut applied.notes)?;
    chosen.retain(|difference| plan.kept.binary_search(&difference.path).is_err());
    applied.merged = plan.merged;
    applied.kept = plan.kept;
    applied.on_a_branch = diverted;
    let delivery = Delivery {
        files: chosen,
        is_whole: is_whole && repositories.len() == request.changeset.repositories.len(),
        repositories,
        record: record.filter(|record| record.exists()),
        _turn: turn,
    };
    Ok(Outcome::Applied(applied, delivery))
}

/// Two applies to one directory take turns, so that each sees the other's changes.
fn open_locked(target: &Path, job: &Job) -> io::Result<(HostDir, Lock)> {
    let directory = HostDir::open(target)?;
    // Where a directory cannot be locked, the checks still hold.
    let lock = wait_for_lock(directory.open_directory("".as_ref())?, job)?;
    Ok((directory, lock))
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
