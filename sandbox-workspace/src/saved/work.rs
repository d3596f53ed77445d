//! One piece of saved work, as an application sees it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use cofferdam_layers::format::Durability;
use cofferdam_runtime::{
    Applied, ApplyOptions, AuditSink, Changes, Error, Policy, Result, WorkProgress, Workspace,
};

use super::directory::collect_layers;
use super::record::{Record, SUMMARY, Summary};
use super::rules::Terms;
use super::run::{Run, wait_for_supervisor};
use super::{WorkDirectory, prune};
use crate::apply::undo::Undo;
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::changes::{ChangesHandle, Changeset, Comparison};
use crate::ledger::Ledger;
use crate::private::Private;
use crate::state::{State, UserDirectory};
use crate::{WriteMode, legacy, snapshot};

/// How far a piece of saved work has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WorkState {
    /// The sandbox has not been destroyed yet.
    Running,
    /// The work holds all that its sandbox did.
    Saved,
    /// The sandbox was lost, and may have done more after [`SavedWork::saved_at`].
    Checkpoint,
    /// All but the ignored and withheld changes have been applied.
    Applied,
    /// The work cannot be read now. [`SavedWork::problem`] says why.
    Unreadable,
}

cofferdam_runtime::display_as_stored!(WorkState);

/// The work of one sandbox in a [`WorkStore`](crate::WorkStore), as it was when it was looked up.
#[derive(Debug, Clone)]
pub struct SavedWork {
    pub(crate) work: WorkDirectory,
    pub(crate) record: Option<Record>,
    pub(super) summary: Summary,
    directory: Option<PathBuf>,
    state: WorkState,
    problem: Option<String>,
    pub(crate) progress: WorkProgress,
    terms: Terms,
}

impl SavedWork {
    /// Returns `None` if there is no such work, or it turns out to hold no change. This call blocks.
    pub(super) fn open(work: WorkDirectory, progress: &WorkProgress, job: &Job) -> Option<Self> {
        let mut found = Self {
            work,
            record: None,
            summary: Summary::default(),
            directory: None,
            state: WorkState::Running,
            problem: None,
            progress: progress.clone(),
            terms: Terms::default(),
        };
        match found.load(job) {
            Ok(exists) => exists.then_some(found),
            Err(error) => Some(Self {
                state: WorkState::Unreadable,
                problem: Some(error.to_string()),
                ..found
            }),
        }
    }

    fn load(&mut self, job: &Job) -> Result<bool> {
        let failed = |error| cannot_read(&self.work, error);
        let Some(record) = self.work.record().map_err(failed)? else { return Ok(false) };
        self.summary.saved = record.started;
        self.directory = record.directory.as_ref().map(UserDirectory::path);
        let record = self.record.insert(record);
        if self.work.is_live() {
            // These are the counts of the last time that the sandbox's changes were listed.
            self.summary = self.work.summary().ok().flatten().unwrap_or(self.summary.clone());
            return Ok(true);
        }
        settle(&self.work, job)?;
        // A summary is written without waiting for the disk, and made again if a power cut has damaged it.
        let summary = match self.work.summary() {
            Ok(Some(summary)) => Some(summary),
            _ => summarize(&self.work, record, job)?,
        };
        let Some(summary) = summary else { return Ok(false) };
        self.summary = summary;
        self.state = match &self.summary {
            Summary { is_applied: true, .. } => WorkState::Applied,
            Summary { is_checkpoint: true, .. } => WorkState::Checkpoint,
            _ => WorkState::Saved,
        };
        Ok(true)
    }

    /// The id of the sandbox that began it.
    pub fn id(&self) -> &str {
        self.work.id()
    }

    /// How far it has come.
    pub fn state(&self) -> WorkState {
        self.state
    }

    /// Why it is [unreadable](WorkState::Unreadable). It is safe to print.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    /// The directory that the sandbox started on. Absent for an empty workspace, a git URL or a saved
    /// snapshot.
    pub fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    /// Whether that is this directory, even under another name than it had then.
    pub fn is_for(&self, directory: impl AsRef<Path>) -> bool {
        let own = self.record.as_ref().and_then(|record| record.directory.as_ref());
        directory
            .as_ref()
            .canonicalize()
            .is_ok_and(|directory| own.is_some_and(|own| own.is(&directory)))
    }

    /// The agent's name.
    pub fn agent(&self) -> &str {
        self.record.as_ref().map_or("", |record| &record.agent)
    }

    /// The task's name.
    pub fn task(&self) -> &str {
        self.record.as_ref().map_or("", |record| &record.task)
    }

    /// What was given to `SandboxBuilder::work_label` under this name.
    pub fn label(&self, name: &str) -> Option<&str> {
        self.record.as_ref()?.labels.get(name).map(String::as_str)
    }

    /// The patterns by which its sandbox hid and revealed files. This call blocks.
    pub fn hidden_patterns(&self) -> Result<Vec<String>> {
        let stored = self.work.stored_state().map_err(|error| cannot_read(&self.work, error))?;
        Ok(stored.origin.rules.patterns)
    }

    /// When its sandbox started.
    pub fn started_at(&self) -> SystemTime {
        self.record.as_ref().map_or(self.summary.saved, |record| record.started).to_system_time()
    }

    /// When it was saved.
    pub fn saved_at(&self) -> SystemTime {
        self.summary.saved.to_system_time()
    }

    /// How many changes it holds, without those to ignored files.
    pub fn file_count(&self) -> u64 {
        self.summary.files
    }

    /// How many changes to ignored files it holds.
    pub fn ignored_count(&self) -> u64 {
        self.summary.ignored_files
    }

    /// How many new commits it holds.
    pub fn commit_count(&self) -> u64 {
        self.summary.commits
    }

    /// Whether it holds files of the user's that an apply or an undo has displaced.
    pub fn has_displaced_files(&self) -> bool {
        !self.work.displaced().is_empty()
    }

    /// Whether it holds an apply that has not been undone.
    pub fn can_be_undone(&self) -> bool {
        !self.work.apply_directories().is_empty()
    }

    /// When it was last applied, if that apply has not been undone.
    pub fn applied_at(&self) -> Option<SystemTime> {
        self.work.apply_directories().pop()?.metadata().ok()?.modified().ok()
    }

    /// The work's own directory in the store.
    pub fn location(&self) -> &Path {
        self.work.path()
    }

    /// Lets an apply pass the work's policy, and do without a ceiling or a log that cannot be had. A ceiling
    /// that can be had still holds.
    #[must_use]
    pub fn overrule_policy(mut self) -> Self {
        self.terms.overrules_policy = true;
        self
    }

    /// Puts an apply beneath this ceiling too.
    #[must_use]
    pub fn ceiling(mut self, ceiling: impl Policy + 'static) -> Self {
        self.terms.added.ceiling = Some(Arc::new(ceiling));
        self
    }

    /// Has an apply recorded in this sink too.
    #[must_use]
    pub fn audit(mut self, sink: impl AuditSink + 'static) -> Self {
        self.terms.added.sink = Some(Arc::new(sink));
        self
    }

    /// The changes, to list, save as a patch or apply. An apply of them can be [undone](Self::undo).
    /// It obeys the policy and the ceiling that the sandbox had. Where those ask, it needs
    /// [`ApplyOptions::approved_by`].
    ///
    /// What has been applied is left out. Only work that is all applied, and that no sandbox is meant to
    /// go on with, has all of its changes again.
    pub async fn changes(&self) -> Result<Changes> {
        let saved = self.clone();
        run_cancellable(&self.progress, move |job| {
            let record = saved.check_readable()?;
            saved.terms.govern(record, read_changes(&saved.work, record, &saved.progress, job)?)
        })
        .await
    }

    /// Whether anything but ignored files would be lost with it.
    pub async fn has_unapplied_changes(&self) -> Result<bool> {
        let saved = self.clone();
        run_cancellable(&self.progress, move |job| {
            let changeset = changeset_of(&saved.work, saved.check_readable()?, job)?;
            Ok(prune::has_unapplied(&changeset, saved.summary.is_applied))
        })
        .await
    }

    /// The workspace for a sandbox that goes on with this work. That sandbox has all files just as the
    /// last one left them, whatever has happened in the directory since. If it saves its work in the
    /// same store, that is still this work, under the same id.
    pub fn workspace(&self) -> Workspace {
        snapshot::to_continue(&self.work, self.directory())
    }

    /// Takes back the newest apply to this directory, or only the paths of it that the options select.
    /// If any of its files has been changed since, nothing is undone.
    pub async fn undo(
        &self,
        directory: impl AsRef<Path>,
        options: &ApplyOptions,
    ) -> Result<Applied> {
        let saved = self.clone();
        let directory = directory.as_ref().to_owned();
        // An undo takes back whatever the apply wrote.
        let options = options.clone().include_ignored(true);
        run_blocking(move || {
            let target = directory
                .canonicalize()
                .map_err(|error| Error::io("undo the apply in", &directory, error))?;
            let undo = Undo {
                work: &saved.work,
                target: &target,
                is_original: saved.is_for(&target),
                options: &options,
                job: &Job::new(&saved.progress),
            };
            let cannot_note = |error| Error::io("note the undo in", saved.location(), error);
            // The work must not pass for applied if the undo is cut off.
            saved.work.forget_summary().map_err(cannot_note)?;
            let undone = undo.run()?;
            saved.work.forget_summary().map_err(cannot_note)?;
            Ok(undone)
        })
        .await
    }

    /// Removes it for good, with the files that its applies displaced.
    pub async fn remove(&self) -> Result<()> {
        let saved = self.clone();
        run_blocking(move || saved.remove_now().inspect(|()| collect_layers(saved.work.store())))
            .await
    }

    pub(super) fn remove_now(&self) -> Result<()> {
        check_ended(&self.work)?;
        let remove = || {
            if legacy::holds(&self.work) {
                legacy::clear_away(&self.work)?;
            }
            // A run that cannot be read names no directory that could be removed.
            Run::all_of(&self.work).unwrap_or_default().iter().try_for_each(Run::remove)?;
            self.work.remove()
        };
        remove().map_err(|error| Error::io("remove", self.location(), error))
    }

    fn check_readable(&self) -> Result<&Record> {
        check_ended(&self.work)?;
        match (&self.record, &self.problem) {
            (Some(record), _) if self.work.exists() => Ok(record),
            (_, Some(problem)) => Err(Error::Other(problem.clone().into())),
            _ => Err(cannot_read(&self.work, io::ErrorKind::NotFound.into())),
        }
    }
}

pub(crate) fn check_ended(work: &WorkDirectory) -> Result<()> {
    if work.is_live() {
        return Err(Error::invalid(
            "request",
            format!("the sandbox of {} is still running", work.id()),
        ));
    }
    Ok(())
}

pub(crate) fn cannot_read(work: &WorkDirectory, error: io::Error) -> Error {
    Error::io("read the saved work", work.path(), error)
}

/// Finishes what a sandbox's application did not.
pub(crate) fn settle(work: &WorkDirectory, job: &Job) -> Result<()> {
    let failed = |error| cannot_read(work, error);
    if legacy::holds(work) {
        return legacy::settle(work, job);
    }
    if Run::all_of(work).map_err(failed)?.is_empty() {
        return Ok(());
    }
    let _lock = match work.lock() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other.map_err(failed)?,
    };
    // Another process may have settled it, removed it or gone on with it while we waited for the lock.
    for run in
        Run::all_of(work).map_err(failed)?.iter().filter(|_| work.exists() && !work.is_live())
    {
        wait_for_supervisor(&run.plan.layers);
        let settled = run.settle(&Private::default());
        settled.map_err(|error| Error::io("save the work in", work.store(), run.explain(error)))?;
    }
    Ok(())
}

/// Counts the changes of work that has ended. If it has none that is worth keeping, removes it.
pub(super) fn summarize(
    work: &WorkDirectory,
    record: &Record,
    job: &Job,
) -> Result<Option<Summary>> {
    let failed = |error| cannot_read(work, error);
    let changeset = changeset_of(work, record, job)?;
    if changeset.is_empty() && work.can_go_unchanged(record) {
        let has_layers = changeset.basis.is_some();
        drop(changeset);
        work.remove().map_err(failed)?;
        if has_layers {
            collect_layers(work.store());
        }
        return Ok(None);
    }
    let mut summary = Summary::of(&changeset);
    summary.is_applied =
        !prune::has_unapplied(&changeset, false) && !work.apply_directories().is_empty();
    if changeset.basis.is_some() {
        let stored = work.stored_state().map_err(failed)?;
        summary.saved = stored.saved;
        summary.is_checkpoint = stored.is_checkpoint;
    }
    // On a full disk, the next reader counts again.
    SUMMARY.write(work.path(), &summary, Durability::Unsynced).ok();
    Ok(Some(summary))
}

/// Work that does not exist has no changes.
pub(super) fn changeset_of(work: &WorkDirectory, record: &Record, job: &Job) -> Result<Changeset> {
    compare(work, record, |state| state, job)
}

fn compare(
    work: &WorkDirectory,
    record: &Record,
    adjust: fn(State) -> State,
    job: &Job,
) -> Result<Changeset> {
    let failed = |error| cannot_read(work, error);
    settle(work, job)?;
    if legacy::holds(work) {
        return legacy::read_changes(work).map_err(failed);
    }
    let state = match work.read_state() {
        Err(_) if !work.exists() => return Ok(Changeset::default()),
        state => adjust(state.map_err(failed)?),
    };
    let disk_limit = record.disk_limit;
    Comparison { state: &state, write_mode: WriteMode::Isolated, disk_limit, job }.run()
}

pub(super) fn read_changes(
    work: &WorkDirectory,
    record: &Record,
    progress: &WorkProgress,
    job: &Job,
) -> Result<Changes> {
    // Nothing will be added to finished work, so once it is applied, all of it can be shown or applied anew.
    let is_applied = || work.summary().is_ok_and(|summary| summary.is_some_and(|it| it.is_applied));
    let changeset = if !record.is_kept_unchanged && is_applied() {
        compare(work, record, State::unapplied, job)?
    } else {
        changeset_of(work, record, job)?
    };
    let handle = ChangesHandle {
        changeset: Arc::new(changeset),
        id: work.id().into(),
        original: record.directory.clone(),
        write_mode: WriteMode::Isolated,
        work: work.exists().then(|| work.clone()),
        ledger: Some(Ledger::Stored(work.clone())),
        disk_limit: record.disk_limit,
        progress: progress.clone(),
        start: None,
    };
    Ok(handle.into_changes())
}
