//! What stands behind the application's `Changes`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::backend::ChangeStore;
use cofferdam_runtime::{
    Applied, ApplyOptions, Changes, Error, LineCounts, Result, WorkProgress, async_trait,
};

use super::Changeset;
use crate::apply::{self, Outcome, Request};
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::ledger::Ledger;
use crate::saved::WorkDirectory;
use crate::state::UserDirectory;
use crate::{WorkspaceFiles, WriteMode, patch};

#[derive(Clone)]
pub(crate) struct ChangesHandle {
    pub(crate) changeset: Arc<Changeset>,
    pub(crate) id: String,
    /// The directory that the sandbox started on.
    pub(crate) original: Option<UserDirectory>,
    pub(crate) write_mode: WriteMode,
    /// Where an apply keeps what it displaces.
    pub(crate) work: Option<WorkDirectory>,
    /// Has the merge base that an apply moves.
    pub(crate) ledger: Option<Ledger>,
    pub(crate) disk_limit: u64,
    pub(crate) progress: WorkProgress,
    /// The host's directory, if the sandbox has written to it directly or it is mirrored.
    pub(crate) start: Option<Arc<WorkspaceFiles>>,
}

impl ChangesHandle {
    pub(crate) fn into_changes(self) -> Changes {
        let changeset = &self.changeset;
        let refs =
            changeset.repositories.iter().flat_map(|commits| commits.change.describe()).collect();
        let notes = changeset.notes.clone();
        Changes::new(changeset.list(), Arc::new(self)).with_refs(refs).with_notes(notes)
    }

    fn live(&self) -> Option<&crate::HostWorkspace> {
        self.start.as_ref()?.live.as_ref()
    }

    fn check_has(&self, options: &ApplyOptions) -> Result<()> {
        if self.write_mode != WriteMode::Direct {
            return self.changeset.check_has(options);
        }
        let reason = "a read-write workspace already holds its changes, and not what they replaced";
        Err(Error::invalid("request", reason))
    }

    /// The files of an unfinished merge have conflict markers, and a rebase has put work aside.
    fn check_finished(&self, options: &ApplyOptions) -> Result<()> {
        let unfinished = self.changeset.repositories.iter().find_map(|commits| commits.unfinished);
        match unfinished
            .filter(|_| self.write_mode == WriteMode::Isolated && options.takes_all_paths())
        {
            None => Ok(()),
            Some(operation) => Err(Error::Unfinished(format!(
                "nothing was applied, because the sandbox is in the middle of a {operation}; finish or \
                     abort that inside, or apply the work to a branch, or name the paths to apply"
            ))),
        }
    }

    pub(crate) fn apply_now(
        &self,
        directory: &Path,
        options: &ApplyOptions,
        job: &Job,
    ) -> Result<Applied> {
        self.check_has(options)?;
        self.changeset.check_is_work()?;
        let target = directory
            .canonicalize()
            .map_err(|error| Error::io("apply changes to", directory, error))?;
        let request = Request {
            changeset: &self.changeset,
            options,
            target: &target,
            is_original: self.original.as_ref().is_some_and(|original| original.is(&target)),
            is_mirror: self.write_mode == WriteMode::Mirrored,
            copied_at: self.live().map(|scanned| scanned.started),
            shares_work_tree: self.write_mode != WriteMode::Isolated,
            work_id: &self.id,
            work: self.work.as_ref(),
            job,
        };
        if let Some(branch) = options.branch_name() {
            return apply::to_branch(&request, branch, self.disk_limit);
        }
        self.check_finished(options)?;
        let (mut applied, delivery) = match apply::apply(&request)? {
            Outcome::Applied(applied, delivery) => (applied, delivery),
            Outcome::Conflict(paths) => return Err(Error::Conflict { paths }),
        };

        let cannot_note = |error| Error::io("note what was applied to", &target, error);
        if let Some((ledger, basis)) = self.ledger.as_ref().zip(self.changeset.basis.as_ref())
            && request.is_original
        {
            ledger.note_applied(basis, &delivery).map_err(cannot_note)?;
        }
        if let Some(work) = &self.work {
            // Another directory is no substitute for the work's own, as long as that exists.
            let has_no_own =
                self.original.as_ref().is_none_or(|original| !original.path().is_dir());
            if request.is_original || has_no_own {
                work.note_applied(delivery.is_whole).map_err(cannot_note)?;
            }
            applied.saved_as = delivery.record.map(|_| work.id().into());
        }
        Ok(applied)
    }
}

#[async_trait]
impl ChangeStore for ChangesHandle {
    async fn write_patch(&self, out: Box<dyn Write + Send>, options: &ApplyOptions) -> Result<()> {
        self.check_has(options)?;
        let changeset = self.changeset.clone();
        let options = options.clone();
        run_cancellable(&self.progress, move |job| {
            patch::write(&changeset, &options, out, job)
                .map_err(|error| Error::io("write", "the patch", error))
        })
        .await
    }

    async fn save_patch(&self, file: &Path, options: &ApplyOptions) -> Result<()> {
        self.check_has(options)?;
        let changeset = self.changeset.clone();
        let options = options.clone();
        let file = file.to_owned();
        let job = Job::new(&self.progress);
        run_blocking(move || {
            patch::save(&changeset, &options, &file, &job)
                .map_err(|error| Error::io("write", file, error))
        })
        .await
    }

    async fn write_commits(&self, mut out: Box<dyn Write + Send>) -> Result<()> {
        let changeset = self.changeset.clone();
        run_blocking(move || {
            let written =
                changeset.repositories.iter().try_for_each(|commits| commits.write_log(&mut out));
            written
                .and_then(|()| out.flush())
                .map_err(|error| Error::io("write", "the commits", error))
        })
        .await
    }

    async fn line_counts(&self, options: &ApplyOptions) -> Result<BTreeMap<PathBuf, LineCounts>> {
        self.check_has(options)?;
        let changeset = self.changeset.clone();
        let options = options.clone();
        run_cancellable(&self.progress, move |job| {
            patch::line_counts(&changeset, &options, job)
                .map_err(|error| Error::io("compare", "the changes", error))
        })
        .await
    }

    async fn digests(&self) -> Result<BTreeMap<PathBuf, String>> {
        let handle = self.clone();
        run_cancellable(&self.progress, move |job| {
            let direct = handle.live().filter(|_| handle.write_mode == WriteMode::Direct);
            Ok(handle.changeset.digests(direct.map(|scanned| &scanned.directory), job))
        })
        .await
    }

    async fn apply(&self, directory: &Path, options: &ApplyOptions) -> Result<Applied> {
        let handle = self.clone();
        let directory = directory.to_owned();
        let options = options.clone();
        run_blocking(move || handle.apply_now(&directory, &options, &Job::new(&handle.progress)))
            .await
    }
}
