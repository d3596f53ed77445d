//! The directory in which work is saved.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_leftovers::{is_own, make_private, temporary_directory};
use cofferdam_runtime::backend::CopyOptions;
use cofferdam_runtime::{ByteSize, Error, Result, Sandbox, WorkProgress};

use super::directory::all_work_in;
use super::record::Record;
use super::{SavedWork, WorkDirectory, prune};
use crate::apply::recovery;
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::freeze::bases;
use crate::snapshot;
use crate::sweep::sweep;

/// A directory of saved work, private to its user. Several processes can share it.
///
/// Give it to `SandboxBuilder::save_work_in`, and each sandbox's work is kept there however the sandbox
/// ends. A sandbox that changes nothing leaves nothing.
#[derive(Debug, Clone)]
pub struct WorkStore {
    root: PathBuf,
    progress: WorkProgress,
    pub(super) spared: Vec<String>,
}

impl WorkStore {
    /// Opens a store, and creates it if it does not exist. Keep it outside every workspace.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let failed = |error| Error::io("save work in", directory, error);
        let work = all_work_in(directory);
        make_private(&work).map_err(failed)?;
        // Whoever can write in it decides what an apply writes.
        if !is_own(&work.canonicalize().map_err(failed)?) {
            return Err(failed(std::io::Error::other("it belongs to another user")));
        }
        Ok(Self {
            root: directory.canonicalize().map_err(failed)?,
            progress: WorkProgress::new(),
            spared: Vec::new(),
        })
    }

    /// Sets the handle for watching and cancelling the slow steps of reading and applying work.
    #[must_use]
    pub fn with_progress(self, progress: WorkProgress) -> Self {
        Self { progress, ..self }
    }

    /// Has [`prune`](Self::prune) leave the work with these whole ids as it is.
    #[must_use]
    pub fn sparing(self, spared: Vec<String>) -> Self {
        Self { spared, ..self }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Whether it has anything of the sandbox with this whole id. This reads none of the work.
    pub fn contains(&self, id: impl ToString) -> bool {
        WorkDirectory::new(&self.root, &id.to_string()).exists()
    }

    /// Lists all work in the store, the newest first. Work whose application died is secured on the
    /// way.
    pub async fn list(&self) -> Result<Vec<SavedWork>> {
        let store = self.clone();
        run_cancellable(&self.progress, move |job| store.starting_with("", job)).await
    }

    /// The work whose id is, or starts with, this text. Fails if several do.
    pub async fn find(&self, id: impl ToString) -> Result<Option<SavedWork>> {
        let store = self.clone();
        let id = id.to_string();
        run_cancellable(&self.progress, move |job| {
            if id.is_empty() {
                return Err(Error::invalid("work", "its id is empty"));
            }
            let mut found = store.starting_with(&id, job)?;
            if found.len() > 1 {
                let ids: Vec<&str> = found.iter().map(SavedWork::id).collect();
                return Err(Error::invalid(
                    "work",
                    format!("\"{id}\" could be any of {}", ids.join(", ")),
                ));
            }
            Ok(found.pop())
        })
        .await
    }

    /// Removes what has expired after `age`: work with nothing left to apply, the ignored files of other
    /// work, and what an undo needs. It also forgets the frozen directories that no work needs, if they
    /// are a week old or take more than `size`. No change that is not applied is removed. Describes each.
    pub async fn prune(&self, age: Duration, size: ByteSize) -> Result<Vec<String>> {
        let store = self.clone();
        run_blocking(move || prune::prune(&store, age, size)).await
    }

    /// Saves what a sandbox has now, as a piece of work under that sandbox's id. This is for a sandbox that
    /// was made with no store.
    pub async fn save(&self, sandbox: &dyn Sandbox) -> Result<()> {
        let state = snapshot::state_of(&sandbox.snapshot().await?)?;
        let record = Record::of(sandbox.info().spec(), &state);
        let work = WorkDirectory::new(&self.root, &sandbox.id().to_string());
        run_blocking(move || {
            work.create_with(&record, &state)
                .map_err(|error| Error::io("save the work in", work.store(), error))
        })
        .await
    }

    /// Saves a fork of a running sandbox as new work, and returns the id of that. It has the files of this step,
    /// or else the present ones.
    pub async fn save_fork(&self, sandbox: &dyn Sandbox, step: Option<u64>) -> Result<String> {
        let options = CopyOptions { step, ..CopyOptions::default() };
        let state = snapshot::state_of(&sandbox.take_snapshot(options).await?)?;
        let record = Record::of(sandbox.info().spec(), &state);
        let store = self.root.clone();
        run_blocking(move || crate::timeline::save_fork(&store, &record, &state)).await
    }

    /// About how many bytes its work and its frozen directories take.
    pub async fn size(&self) -> Result<ByteSize> {
        let store = self.clone();
        run_blocking(move || {
            let summaries =
                store.directories()?.into_iter().filter_map(|work| work.summary().ok()?);
            let sizes = summaries.map(|summary| summary.bytes);
            Ok(ByteSize::bytes(sizes.fold(bases::weight(&store.root), u64::saturating_add)))
        })
        .await
    }

    /// Secures the work of applications that have died, undoes every apply of this user's that was cut
    /// off, and removes what those left behind. Describes each removal. An apply that cannot be undone is
    /// an error of its own, and keeps its journal.
    pub async fn collect_garbage(&self) -> Vec<Result<String>> {
        let store = self.clone();
        let collected = run_cancellable(&self.progress, move |job| {
            let mut outcomes = recovery::recover_all(&recovery::journals_in(&store.root));
            outcomes.extend(recovery::recover_all(&temporary_directory()));
            let problems = store
                .starting_with("", job)?
                .into_iter()
                .filter_map(|work| work.problem().map(str::to_owned));
            outcomes.extend(problems.map(|problem| Err(Error::Other(problem.into()))));
            outcomes.extend(sweep([Self::scratch_in(&store.root)])?.into_iter().map(Ok));
            Ok(outcomes)
        });
        collected.await.unwrap_or_else(|error| vec![Err(error)])
    }

    /// Where a backend keeps a running sandbox's files, so that a rename can bring them in.
    pub fn scratch_in(store: &Path) -> PathBuf {
        store.join("scratch")
    }

    pub(super) fn directories(&self) -> Result<Vec<WorkDirectory>> {
        WorkDirectory::all_in(&self.root)
            .map_err(|error| Error::io("list", all_work_in(&self.root), error))
    }

    pub(super) fn open_work(&self, work: WorkDirectory, job: &Job) -> Option<SavedWork> {
        SavedWork::open(work, &self.progress, job)
    }

    fn starting_with(&self, prefix: &str, job: &Job) -> Result<Vec<SavedWork>> {
        let meant = self.directories()?.into_iter().filter(|work| work.id().starts_with(prefix));
        let mut found: Vec<SavedWork> =
            meant.filter_map(|work| self.open_work(work, job)).collect();
        job.check().map_err(|error| Error::io("read", &self.root, error))?;
        found.sort_by_key(|work| std::cmp::Reverse(work.started_at()));
        Ok(found)
    }
}

impl AsRef<Path> for WorkStore {
    fn as_ref(&self) -> &Path {
        &self.root
    }
}
