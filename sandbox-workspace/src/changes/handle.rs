//! What stands behind the application's `Changes`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cofferdam_core::backend::ChangeStore;
use cofferdam_core::{
    Applied, ApplyOptions, Changes, Error, LineCounts, Result, WorkProgress, async_trait,
};

use super::changeset::Changeset;
use super::state::CollectorState;
use super::{Collector, WriteMode};
use crate::apply::{self, Outcome, Request};
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::git::state::RepositoryChange;
use crate::saved::WorkDirectory;
use crate::{HostWorkspace, patch};

#[derive(Clone)]
pub(crate) struct ChangesHandle {
    pub(crate) changeset: Arc<Changeset>,
    pub(crate) id: String,
    /// The directory that the sandbox started on.
    pub(crate) original: Option<PathBuf>,
    pub(crate) write_mode: WriteMode,
    pub(crate) work: Option<WorkDirectory>,
    /// Whether these are the changes that `work` holds, and not a live sandbox's at some moment.
    pub(crate) is_saved_work: bool,
    pub(crate) progress: WorkProgress,
    /// For as long as the sandbox lives, its collector must learn what has been applied.
    pub(crate) live: Weak<Mutex<CollectorState>>,
    /// The host's directory, if the sandbox has written to it directly.
    pub(crate) direct: Option<Arc<HostWorkspace>>,
}

impl ChangesHandle {
    pub(crate) fn of_live(changeset: Changeset, collector: &Collector) -> Self {
        let options = &collector.options;
        Self {
            changeset: Arc::new(changeset),
            id: options.id.clone(),
            original: options.workspace.as_ref().map(|workspace| workspace.root().into()),
            write_mode: options.write_mode,
            work: collector.work.clone(),
            is_saved_work: false,
            progress: options.progress.clone(),
            live: Arc::downgrade(&collector.state),
            direct: options.workspace.clone().filter(|_| options.write_mode == WriteMode::Direct),
        }
    }

    pub(crate) fn into_changes(self) -> Changes {
        let manifest = &self.changeset.manifest;
        let refs = manifest.repositories.iter().flat_map(RepositoryChange::describe).collect();
        let notes = manifest.notes.clone();
        Changes::new(self.changeset.list(), Arc::new(self)).with_refs(refs).with_notes(notes)
    }

    fn check_isolated(&self) -> Result<()> {
        if self.write_mode != WriteMode::Direct {
            return Ok(());
        }
        let reason = "a read-write workspace already holds its changes, and not what they replaced";
        Err(Error::invalid("request", reason))
    }

    pub(crate) fn apply_now(
        &self,
        directory: &Path,
        options: &ApplyOptions,
        job: &Job,
    ) -> Result<Applied> {
        self.check_isolated()?;
        let target = directory
            .canonicalize()
            .map_err(|error| Error::io("apply changes to", directory, error))?;
        let is_mirror = self.write_mode == WriteMode::Mirrored;
        let is_original = self.original.as_ref() == Some(&target);
        let chosen = self.changeset.choose(options);
        let is_live = self.live.strong_count() > 0 && is_original && !is_mirror;
        let copy = self.work.as_ref().filter(|_| is_live && !self.changeset.is_empty());
        let copy =
            copy.map(|work| work.save_applied_copy(&self.changeset, &chosen, job)).transpose();
        let copy = copy.map_err(|error| Error::io("save what is applied to", &target, error))?;
        let request = Request {
            changeset: &self.changeset,
            chosen,
            options,
            target: &target,
            is_original,
            is_mirror,
            work_id: &self.id,
            work: copy.as_ref().or(self.work.as_ref()),
            job,
        };
        let outcome = apply::apply(&request);
        if let Some(copy) = copy.as_ref().filter(|_| !matches!(outcome, Ok(Outcome::Applied(..)))) {
            copy.discard_applied_copy();
        }
        let (mut applied, whole_repositories) = match outcome? {
            Outcome::Applied(applied, whole_repositories) => (applied, whole_repositories),
            Outcome::Conflict(paths) => {
                let patch = self.rescue(options, job).map_err(|error| {
                    Error::io("save a patch after a conflict in", &paths[0], error)
                })?;
                return Err(Error::Conflict { paths, patch });
            }
        };
        let cannot_note = |error| Error::io("note what was applied to", &target, error);
        if let Some(copy) = &copy {
            copy.note_applied(&self.changeset, &request.chosen, &whole_repositories)
                .map_err(cannot_note)?;
            applied.saved_as = Some(copy.id().into());
        }
        match (self.live.upgrade(), &self.work) {
            (Some(state), _) if request.is_original => {
                let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
                state
                    .note_applied(&request.chosen, &self.changeset.content, !is_mirror)
                    .map_err(cannot_note)?;
                for work_tree in whole_repositories {
                    state.note_repository_applied(&self.changeset, &work_tree);
                }
            }
            (None, Some(work)) if self.is_saved_work => {
                work.note_applied(&self.changeset, &request.chosen, &whole_repositories)
                    .map_err(cannot_note)?;
            }
            _ => {}
        }
        Ok(applied)
    }

    /// Saves the changes as a patch, so that a conflict loses nothing.
    fn rescue(&self, options: &ApplyOptions, job: &Job) -> io::Result<PathBuf> {
        if let Some(work) = &self.work {
            let file = work.path().join("conflict.patch");
            return patch::save(&self.changeset, options, &file, job).map(|()| file);
        }
        let file = tempfile::Builder::new().prefix("cofferdam-").suffix(".patch").tempfile()?;
        patch::write(&self.changeset, options, file.as_file(), job)?;
        Ok(file.keep()?.1)
    }
}

#[async_trait]
impl ChangeStore for ChangesHandle {
    fn as_any(&self) -> Option<&dyn std::any::Any> {
        Some(self)
    }

    async fn patch(&self) -> Result<Vec<u8>> {
        self.check_isolated()?;
        let changeset = self.changeset.clone();
        run_cancellable(&self.progress, move |job| {
            let mut patch = Vec::new();
            let written = patch::write(&changeset, &ApplyOptions::new(), &mut patch, job);
            written.map(|()| patch).map_err(|error| Error::io("write", "the patch", error))
        })
        .await
    }

    async fn write_patch(&self, out: Box<dyn Write + Send>, options: &ApplyOptions) -> Result<()> {
        self.check_isolated()?;
        let changeset = self.changeset.clone();
        let options = options.clone();
        run_cancellable(&self.progress, move |job| {
            patch::write(&changeset, &options, out, job)
                .map_err(|error| Error::io("write", "the patch", error))
        })
        .await
    }

    async fn save_patch(&self, file: &Path) -> Result<()> {
        self.save_selected_patch(file, &ApplyOptions::new()).await
    }

    async fn save_selected_patch(&self, file: &Path, options: &ApplyOptions) -> Result<()> {
        self.check_isolated()?;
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

    async fn line_counts(&self, options: &ApplyOptions) -> Result<BTreeMap<PathBuf, LineCounts>> {
        self.check_isolated()?;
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
            Ok(handle
                .changeset
                .digests(handle.direct.as_ref().map(|direct| &direct.directory), job))
        })
        .await
    }

    async fn apply(&self, directory: &Path, options: &ApplyOptions) -> Result<()> {
        self.apply_selected(directory, options).await.map(drop)
    }

    async fn apply_selected(&self, directory: &Path, options: &ApplyOptions) -> Result<Applied> {
        let handle = self.clone();
        let directory = directory.to_owned();
        let options = options.clone();
        run_blocking(move || handle.apply_now(&directory, &options, &Job::new(&handle.progress)))
            .await
    }
}
