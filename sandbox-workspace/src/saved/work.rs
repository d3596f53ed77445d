//! One piece of saved work, as an application sees it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use cofferdam_core::{Applied, ApplyOptions, Changes, Error, Result, WorkProgress};

use super::WorkDirectory;
use super::applied_copy::APPLIED_FROM;
use super::record::{Record, Summary};
use super::seal::Sealer;
use crate::apply::recovery::find_directory;
use crate::apply::undo::Undo;
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::changes::changeset::{Changeset, Content, Manifest};
use crate::changes::spool::Spool;
use crate::changes::{ChangesHandle, WriteMode};
use crate::format::damaged;

/// How far a piece of saved work has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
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

impl std::fmt::Display for WorkState {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::Running => "running",
            Self::Saved => "saved",
            Self::Checkpoint => "checkpoint",
            Self::Applied => "applied",
            Self::Unreadable => "unreadable",
        })
    }
}

/// The work of one sandbox in a [`WorkStore`](crate::WorkStore), as it was when it was looked up.
#[derive(Debug, Clone)]
pub struct SavedWork {
    pub(super) work: WorkDirectory,
    record: Option<Record>,
    pub(super) summary: Summary,
    directory: Option<PathBuf>,
    state: WorkState,
    problem: Option<String>,
    progress: WorkProgress,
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
        self.directory = record.directory.as_ref().map(|(named, inode)| {
            if named.0.is_dir() {
                named.0.clone()
            } else {
                find_directory(&named.0, *inode).unwrap_or_else(|| named.0.clone())
            }
        });
        self.record = Some(record);
        if self.work.is_live() {
            return Ok(true);
        }
        if !seal_if_need_be(&self.work, &self.progress, job)? {
            return Ok(false);
        }
        self.summary = self
            .work
            .summary()
            .map_err(failed)?
            .ok_or_else(|| failed(damaged("its summary is missing")))?;
        self.state = match &self.summary {
            Summary { is_applied: true, .. } => WorkState::Applied,
            Summary { is_checkpoint: true, .. } => WorkState::Checkpoint,
            _ => WorkState::Saved,
        };
        Ok(true)
    }

    /// The id of the sandbox that did it, unless it was [applied from](Self::applied_from) a live one.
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
        use std::os::unix::fs::MetadataExt;
        let Ok(directory) = directory.as_ref().canonicalize() else { return false };
        let inode = self.record.as_ref().and_then(|record| Some(record.directory.as_ref()?.1));
        let has_moved_here = || directory.metadata().is_ok_and(|found| Some(found.ino()) == inode);
        self.directory().is_some_and(|own| own == directory || (!own.exists() && has_moved_here()))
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
        self.work.has_displaced_files()
    }

    /// Whether it holds an apply that has not been undone.
    pub fn can_be_undone(&self) -> bool {
        !self.work.apply_directories().is_empty()
    }

    /// The id of a sandbox, if this work is what that had changed when it was applied while it ran.
    #[doc(hidden)]
    pub fn applied_from(&self) -> Option<&str> {
        self.label(APPLIED_FROM)
    }

    /// The work's own directory in the store.
    pub fn location(&self) -> &Path {
        self.work.path()
    }

    /// The changes, to list, save as a patch or apply. An apply of them can be [undone](Self::undo).
    /// They pass no gate unless they are given to `SandboxBuilder::govern`.
    pub async fn changes(&self) -> Result<Changes> {
        let saved = self.clone();
        run_cancellable(&self.progress, move |job| {
            saved.check_ended()?;
            if !saved.work.path().exists() {
                return Err(cannot_read(&saved.work, io::ErrorKind::NotFound.into()));
            }
            read_changes(&saved.work, saved.directory, &saved.progress, job)
        })
        .await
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
        let options = options.clone();
        run_blocking(move || {
            saved.check_ended()?;
            let target = directory
                .canonicalize()
                .map_err(|error| Error::io("undo the apply in", &directory, error))?;
            let is_original = saved.directory() == Some(&target);
            let job = Job::new(&saved.progress);
            let undone = Undo {
                work: &saved.work,
                sandbox_id: &saved.work.sandbox_id(),
                target: &target,
                is_original,
                options: &options,
                job: &job,
            }
            .run()?;
            saved
                .work
                .set_applied(false)
                .map_err(|error| Error::io("note the undo in", saved.location(), error))?;
            Ok(undone)
        })
        .await
    }

    /// Removes it for good, with the files that its applies displaced.
    pub async fn remove(&self) -> Result<()> {
        let saved = self.clone();
        run_blocking(move || saved.remove_now()).await
    }

    pub(super) fn remove_now(&self) -> Result<()> {
        self.check_ended()?;
        let failed = |error| Error::io("remove", self.location(), error);
        if let Some(record) = &self.record {
            let sealer = Sealer { work: &self.work, record, progress: &self.progress };
            sealer.clear_away(false).map_err(failed)?;
        }
        self.work.remove().map_err(failed)
    }

    fn check_ended(&self) -> Result<()> {
        if self.work.is_live() {
            Err(Error::invalid("request", format!("the sandbox of {} is still running", self.id())))
        } else {
            Ok(())
        }
    }
}

fn cannot_read(work: &WorkDirectory, error: io::Error) -> Error {
    Error::io("read the saved work", work.path(), error)
}

/// Finishes what a sandbox's application did not. Returns whether the work still exists.
fn seal_if_need_be(work: &WorkDirectory, progress: &WorkProgress, job: &Job) -> Result<bool> {
    if work.is_sealed() && !work.has_base() {
        return Ok(true);
    }
    let failed = |error| cannot_read(work, error);
    let _lock = match work.lock() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        other => other.map_err(failed)?,
    };
    // Another process may have sealed or removed it while we waited for the lock.
    let Some(record) = work.record().map_err(failed)? else { return Ok(false) };
    let sealer = Sealer { work, record: &record, progress };
    if work.has_changes() {
        // A process that was killed while it sealed has left some of these steps undone.
        if !work.is_sealed() {
            let changeset = work.read_changes().map_err(failed)?;
            work.write_summary(&Summary::of(&changeset, record.layers.is_empty()))
                .map_err(failed)?;
        }
        if work.has_base() {
            sealer.clear_away(true).map_err(failed)?;
        }
        return Ok(true);
    }
    if work.is_sealed() {
        return Ok(true);
    }
    sealer.wait_for_supervisor();
    if record.layers.is_empty() {
        return settle_without_checkpoint(work).map_err(failed);
    }
    sealer.secure().map_err(failed)?;
    sealer.seal(None, job).map_err(|error| sealer.explain(error))
}

/// The sandbox had nothing to save. Only an apply that can still be undone is worth keeping.
fn settle_without_checkpoint(work: &WorkDirectory) -> io::Result<bool> {
    if !work.has_displaced_files() {
        return work.remove().map(|()| false);
    }
    let (spool, number) = work.new_spool()?;
    let changeset = Changeset { spool_number: Some(number), ..empty_changeset(spool) };
    work.write_changes(&changeset, &Summary::of(&changeset, false)).map(|()| true)
}

fn empty_changeset(spool: Spool) -> Changeset {
    let content = Content { spool: Arc::new(spool), layer: None };
    Changeset { manifest: Manifest::default(), content, states: Vec::new(), spool_number: None }
}

/// Work that does not exist has no changes.
pub(super) fn read_changes(
    work: &WorkDirectory,
    original: Option<PathBuf>,
    progress: &WorkProgress,
    job: &Job,
) -> Result<Changes> {
    let exists = seal_if_need_be(work, progress, job)?;
    let changeset = if exists {
        work.read_changes().map_err(|error| cannot_read(work, error))?
    } else {
        empty_changeset(Spool::nameless(work.store()))
    };
    let handle = ChangesHandle {
        changeset: Arc::new(changeset),
        id: work.sandbox_id(),
        original,
        write_mode: WriteMode::Isolated,
        work: exists.then(|| work.clone()),
        is_saved_work: true,
        progress: progress.clone(),
        live: Weak::new(),
        direct: None,
    };
    Ok(handle.into_changes())
}
