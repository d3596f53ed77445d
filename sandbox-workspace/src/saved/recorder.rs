//! The live side of saved work: what a running sandbox writes to the store.

use std::fs::File;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use cofferdam_core::backend::Spec;
use cofferdam_core::{Changes, Error, Result, WorkProgress, WorkStage, WorkspaceSource};
use sha2::{Digest, Sha256};

use super::directory::{BASE_FILE, LIVE_FILE, RECORD_FILE};
use super::record::{FreshCopy, LayerKind, LayerPlan, Record, Summary};
use super::seal::Sealer;
use super::{WorkDirectory, work};
use crate::base::Originals;
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::changes::state::CollectorState;
use crate::changes::{Collector, CollectorOptions, Detail, WriteMode};
use crate::format::{self, Durability, StoredPath};
use crate::{HostWorkspace, Timestamp, sys};

/// Saves one sandbox's work. Dropping it leaves the work for the next reader of the store to secure.
#[derive(Debug)]
pub struct Recorder {
    work: WorkDirectory,
    record: Record,
    collector: Collector,
    progress: WorkProgress,
    /// Whether the directory that the sandbox started on is removed with the sandbox.
    has_temporary_base: bool,
    state: Mutex<RecorderState>,
}

#[derive(Debug)]
struct RecorderState {
    /// Locked for as long as the sandbox lives.
    live: Option<File>,
    /// A digest of the last checkpoint's manifest.
    checkpoint: Option<[u8; 32]>,
    is_finished: bool,
}

impl Recorder {
    /// Where in a store a sandbox's work is saved, which is known before the sandbox exists.
    pub fn directory_for(spec: &Spec, store: &Path) -> PathBuf {
        WorkDirectory::new(store, &spec.identity().sandbox().to_string()).path().into()
    }

    /// The file whose existence shows that a sandbox's work is to be kept. It is written before the first
    /// command runs, so an application that dies earlier leaves nothing to keep.
    pub fn record_file_in(directory: &Path) -> PathBuf {
        directory.join(RECORD_FILE)
    }

    /// Where the process outside the sandbox should move a layer, if it can.
    pub fn destination_for(directory: &Path, layer: &LayerPlan) -> Option<PathBuf> {
        (layer.kind == LayerKind::Upper).then(|| directory.join(layer.name()))
    }

    /// Writes all that a reader will need if this process dies. With no layers, the work is saved by
    /// checkpoints. This call blocks.
    pub fn begin(
        spec: &Spec,
        store: &Path,
        options: CollectorOptions,
        layers: Vec<LayerPlan>,
    ) -> Result<Self> {
        let failed = |error| Error::io("save work in", store, error);
        let work = WorkDirectory::new(store, &options.id);
        let begun = Self::create(spec, work.clone(), options, layers);
        // What is left if this fails too has no record, and is pruned.
        begun.inspect_err(|_| drop(work.remove())).map_err(failed)
    }

    fn create(
        spec: &Spec,
        work: WorkDirectory,
        options: CollectorOptions,
        layers: Vec<LayerPlan>,
    ) -> io::Result<Self> {
        work.create()?;
        let live = File::create_new(work.path().join(LIVE_FILE))?;
        live.lock()?;

        let workspace = options.workspace.as_deref();
        let is_clone = matches!(spec.workspace().source(), WorkspaceSource::Git(_));
        let is_ours =
            |workspace: &HostWorkspace| crate::snapshot::is_own_directory(workspace.root());
        let has_temporary_base = is_clone || workspace.is_some_and(is_ours);
        let mut directory = None;
        if let Some(workspace) = workspace.filter(|_| !has_temporary_base) {
            let inode = workspace.directory.status("".as_ref())?.map_or(0, |status| status.inode);
            directory = Some((StoredPath(workspace.root().into()), inode));
        }
        let clone = workspace.filter(|_| is_clone && !layers.is_empty());
        let record = Record {
            agent: spec.identity().agent().into(),
            task: spec.identity().task().into(),
            labels: spec.work_labels().clone(),
            started: Timestamp::now(),
            directory,
            clone: clone.map(|workspace| StoredPath(workspace.root().into())),
            disk_limit: options.disk_limit,
            layers,
        };

        // A short command must not wait for the disk. These are synced with the first thing worth saving.
        let originals;
        let state;
        if record.layers.is_empty() {
            originals = Originals::temporary(&options.temporary_directory);
            state = CollectorState::saved_in(&work)?;
        } else {
            format::write(
                work.path(),
                BASE_FILE,
                &workspace.map(HostWorkspace::to_stored),
                Durability::Unsynced,
            )?;
            originals = Originals::create_in(work.path())?;
            state = CollectorState::new(&options.temporary_directory);
        }
        format::write(work.path(), RECORD_FILE, &record, Durability::Unsynced)?;

        let progress = options.progress.clone();
        let collector =
            Collector::with_parts(options, Arc::new(originals), state, Some(work.clone()));
        let state =
            Mutex::new(RecorderState { live: Some(live), checkpoint: None, is_finished: false });
        Ok(Self {
            work,
            record,
            collector: collector.copying_dirty_files(),
            progress,
            has_temporary_base,
            state,
        })
    }

    /// The sandbox's collector, whose applies are saved so that they can be undone.
    pub fn collector(&self) -> &Collector {
        &self.collector
    }

    /// Whether the work reaches the store only through [`checkpoint`](Self::checkpoint).
    pub fn needs_checkpoints(&self) -> bool {
        self.record.layers.is_empty()
    }

    /// Notes how each whole copy looks before any command has run. This call blocks.
    pub fn note_fresh_copies(&self) -> Result<()> {
        for layer in self.record.layers.iter().filter(|layer| layer.kind == LayerKind::Copy) {
            let copy = HostWorkspace::open_whole(&layer.source)?;
            let fresh = FreshCopy { finished: copy.started, listing: &copy.listing };
            let written =
                format::write(self.work.path(), layer.copy_file(), &fresh, Durability::Unsynced);
            written.map_err(|error| Error::io("save work in", self.work.store(), error))?;
            while sys::file_clock() <= copy.started && copy.started <= Timestamp::now() {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        }
        Ok(())
    }

    /// Fetches what is new and makes it durable. `is_last` says that no process is left to do more.
    pub async fn checkpoint(self: &Arc<Self>, is_last: bool) -> Result<()> {
        let recorder = self.clone();
        run_blocking(move || recorder.write_checkpoint(is_last)).await
    }

    fn write_checkpoint(&self, is_last: bool) -> Result<()> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.is_finished {
            return Ok(());
        }
        let failed = |error| Error::io("save the work in", self.work.store(), error);
        let changeset =
            self.collector.collect(Detail::Content, &Job::uncancellable(&self.progress))?;
        if changeset.is_empty() && state.checkpoint.is_none() {
            return Ok(());
        }
        let encoded = postcard::to_allocvec(&changeset.manifest)
            .map_err(|error| failed(io::Error::other(error)))?;
        let digest = Sha256::digest(encoded).into();
        let summary = Summary::of(&changeset, !is_last);
        self.progress.begin(WorkStage::Saving);
        if state.checkpoint.is_none() {
            format::write(self.work.path(), RECORD_FILE, &self.record, Durability::Synced)
                .map_err(failed)?;
            format::sync_directory(crate::entry::parent_of(self.work.path())).map_err(failed)?;
        }
        let written = if state.checkpoint == Some(digest) {
            self.work.write_summary(&summary)
        } else {
            self.work.write_changes(&changeset, &summary)
        };
        written.map_err(failed)?;
        state.checkpoint = Some(digest);
        Ok(())
    }

    /// Saves the work in a new store in the temporary directory, and returns that store. Call this
    /// when the last checkpoint has failed.
    pub async fn rescue(self: &Arc<Self>) -> Result<PathBuf> {
        let recorder = self.clone();
        run_blocking(move || {
            let options = CollectorOptions::clone(&recorder.collector.options);
            let parent = options.temporary_directory.clone();
            let failed = |error| Error::io("save the work in", &parent, error);
            let mut builder = tempfile::Builder::new();
            builder
                .prefix("cofferdam.rescued.")
                .permissions(std::fs::Permissions::from_mode(0o700));
            let place = builder.tempdir_in(&parent).map_err(failed)?;
            let work = WorkDirectory::new(&place.path().join("cofferdam"), recorder.work.id());
            work.create().map_err(failed)?;
            format::write(work.path(), RECORD_FILE, &recorder.record, Durability::Synced)
                .map_err(failed)?;
            let state = CollectorState::saved_in(&work).map_err(failed)?;
            let collector =
                Collector::with_parts(options, recorder.collector.originals.clone(), state, None);
            let changeset =
                collector.collect(Detail::Content, &Job::uncancellable(&recorder.progress))?;
            work.write_changes(&changeset, &Summary::of(&changeset, false)).map_err(failed)?;
            Ok(place.keep().join("cofferdam"))
        })
        .await
    }

    /// Secures the work, once the sandbox is gone. If it fails, it can be called again.
    pub async fn finish(self: &Arc<Self>) -> Result<()> {
        let recorder = self.clone();
        run_blocking(move || recorder.end(|| recorder.secure())).await
    }

    /// Removes the work of a sandbox that is gone, because the host's directory has all of it.
    pub async fn discard(self: &Arc<Self>) -> Result<()> {
        let recorder = self.clone();
        run_blocking(move || recorder.end(|| recorder.remove())).await
    }

    fn end(&self, how: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.is_finished {
            return Ok(());
        }
        self.collector.stop_copying();
        let cannot_clear = |error| Error::io("remove", "the sandbox's scratch directory", error);
        let ended = how().and_then(|()| self.sealer().remove_scratch().map_err(cannot_clear));
        state.is_finished = ended.is_ok();
        // Closing is not enough, because a child that another thread is starting shares the descriptor.
        if let Some(live) = state.live.take() {
            live.unlock().ok();
        }
        ended
    }

    fn sealer(&self) -> Sealer<'_> {
        Sealer { work: &self.work, record: &self.record, progress: &self.progress }
    }

    fn remove(&self) -> Result<()> {
        let cleared = self.sealer().clear_away(false).and_then(|()| self.work.remove());
        cleared.map_err(|error| Error::io("remove", self.work.path(), error))
    }

    fn secure(&self) -> Result<()> {
        let failed = |error| Error::io("save the work in", self.work.store(), error);
        let sealer = self.sealer();
        if self.needs_checkpoints() {
            let summary = self.work.summary().map_err(failed)?;
            let is_empty = summary.is_none_or(|summary| summary.is_applied);
            return if is_empty && !self.work.has_displaced_files() {
                self.remove()
            } else {
                Ok(())
            };
        }
        if self.work.is_sealed() {
            return Ok(());
        }
        if sealer.has_no_layer() && !self.work.has_displaced_files() {
            return self.remove();
        }
        let _lock = self.work.lock().map_err(failed)?;
        sealer.secure().map_err(failed)?;
        // A large layer is safe as it is, and is sealed when it is first read.
        let must_seal = sealer.left_outside().is_some()
            || self.has_temporary_base
            || self.work.has_displaced_files();
        if !must_seal && !sealer.is_small() {
            return Ok(());
        }
        // A read-write sandbox's collector knows no bases.
        let live =
            Some(&self.collector).filter(|live| live.options.write_mode == WriteMode::Isolated);
        match sealer.seal(live, &Job::uncancellable(&self.progress)) {
            Err(error) if must_seal => Err(sealer.explain(error)),
            // The work is secured all the same, and whoever reads it meets this error.
            _ => Ok(()),
        }
    }

    /// The changes as they were saved. There are none if nothing was saved.
    pub async fn saved_changes(self: &Arc<Self>) -> Result<Changes> {
        let recorder = self.clone();
        run_cancellable(&self.progress, move |job| {
            let original =
                recorder.record.directory.as_ref().map(|(directory, _)| directory.0.clone());
            work::read_changes(&recorder.work, original, &recorder.progress, job)
        })
        .await
    }
}
