//! The live side of saved work: what a running sandbox writes to the store.

use std::fs::File;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use cofferdam_layers::format::{Durability, StoredPath};
use cofferdam_layers::{Snapshot, Timestamp, sys};
use cofferdam_leftovers::temporary_directory;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Changes, Error, Result, WorkProgress, WorkStage};
use parking_lot::Mutex;

use super::directory::{LIVE_FILE, collect_layers};
use super::record::{RECORD, Record, STATE, StoredState};
use super::run::{LayerKind, LayerPlan, Run, RunPlan};
use super::{WorkDirectory, work};
use crate::blocking::{Job, Lock, run_blocking, run_cancellable};
use crate::ledger::Ledger;
use crate::live::Detail;
use crate::private::{Private, temporary_layers};
use crate::state::{Origin, Part, State};
use crate::{Collector, CollectorOptions, StepKeeper, WorkspaceFiles, WriteMode};

/// Saves one sandbox's work. Dropping it leaves the work for the next reader of the store to settle.
#[derive(Debug)]
pub struct Recorder {
    work: WorkDirectory,
    record: Record,
    spec: Spec,
    /// Whether the work was there before the sandbox.
    is_continued: bool,
    needs_checkpoints: bool,
    collector: Collector,
    steps: OnceLock<StepKeeper>,
    progress: WorkProgress,
    /// This is `None` once the work has been secured.
    live: Mutex<Option<Live>>,
}

#[derive(Debug)]
struct Live {
    run: Run,
    private: Private,
    /// Tells others that the sandbox lives.
    lock: Option<Lock>,
}

impl Recorder {
    /// What the process outside the sandbox needs to keep a layer: the file whose existence shows that
    /// it is to be kept, and where to move it if it can be moved. That file is written before the first
    /// command runs, so an application that dies earlier leaves nothing to keep.
    pub fn places_for(
        spec: &Spec,
        files: &WorkspaceFiles,
        layer: &LayerPlan,
    ) -> Option<(PathBuf, Option<PathBuf>)> {
        let sandbox = spec.identity().sandbox().to_string();
        let run = Run::new(files.work.as_ref()?, &sandbox, RunPlan::default());
        Some((run.file(), (layer.kind == LayerKind::Upper).then(|| run.destination(layer))))
    }

    /// Writes all that a reader will need if this process dies. With no layers, the work is saved by
    /// checkpoints. Returns `None` if there is nothing to save, or nowhere. This call blocks.
    pub fn begin(
        spec: &Spec,
        files: &Arc<WorkspaceFiles>,
        options: CollectorOptions,
        layers: Vec<LayerPlan>,
    ) -> Result<Option<Self>> {
        let is_isolated = options.write_mode == WriteMode::Isolated;
        let has_work =
            is_isolated || (options.write_mode == WriteMode::Direct && !layers.is_empty());
        let Some(work) = files.work.clone().filter(|_| has_work) else { return Ok(None) };
        let is_kept_unchanged = is_isolated && (files.is_continued || spec.work().keeps_unchanged);
        let record = Record { is_kept_unchanged, ..Record::of(spec, &files.state) };
        let needs_checkpoints = layers.is_empty();
        let private = files.private.untouched_in(&files.state);
        let paths = private.paths().map(|(part, path)| (part, StoredPath(path.clone()))).collect();
        let plan = RunPlan { layers, private: paths, copied: None };
        let run = Run::new(&work, &spec.identity().sandbox().to_string(), plan);
        let state = if is_isolated { files.state.clone() } else { only_linked_git(&files.state) };
        let written = if files.is_continued {
            go_on(&work, &record, &run, &state)
        } else {
            create(&work, &record, &run, &state)
        };
        let lock = written.map_err(|error| Error::io("save work in", work.store(), error))?;

        let progress = options.progress.clone();
        let collector = if is_isolated {
            Collector::with_ledger(
                options,
                files.clone(),
                Ledger::Stored(work.clone()),
                needs_checkpoints,
            )
        } else {
            Collector::new(options, files.clone())
        };
        let live = Mutex::new(Some(Live { run, private, lock: Some(lock) }));
        let is_continued = files.is_continued;
        Ok(Some(Self {
            work,
            record,
            spec: spec.clone(),
            is_continued,
            needs_checkpoints,
            collector,
            steps: OnceLock::new(),
            progress,
            live,
        }))
    }

    /// The sandbox's collector, whose applies are saved so that they can be undone.
    pub fn collector(&self) -> &Collector {
        &self.collector
    }

    /// Names the sandbox's steps, which are then saved with its work.
    pub fn keep_steps(&self, steps: &StepKeeper) {
        self.steps.get_or_init(|| steps.clone());
    }

    /// Whether the work reaches the store only through [`checkpoint`](Self::checkpoint).
    pub fn needs_checkpoints(&self) -> bool {
        self.needs_checkpoints
    }

    fn cannot_save(&self, error: io::Error) -> Error {
        Error::io("save the work in", self.work.store(), error)
    }

    /// Notes that each copy is whole, and that no command has run yet. This call blocks.
    pub fn note_fresh_copies(&self) -> Result<()> {
        let Some(Live { run, .. }) = &mut *self.live.lock() else { return Ok(()) };
        let copied = Timestamp::now();
        run.plan.copied = Some(copied);
        run.write(Durability::Unsynced).map_err(|error| self.cannot_save(error))?;
        while sys::file_clock() <= copied && copied <= Timestamp::now() {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        Ok(())
    }

    /// Fetches what is new and makes it durable. `is_last` says that no process is left to do more.
    pub async fn checkpoint(self: &Arc<Self>, is_last: bool) -> Result<()> {
        let recorder = self.clone();
        run_blocking(move || recorder.write_checkpoint(is_last)).await
    }

    fn write_checkpoint(&self, is_last: bool) -> Result<()> {
        let live = self.live.lock();
        if live.is_none() {
            return Ok(());
        }
        let job = Job::uncancellable(&self.progress);
        self.collector.capture(self.collector.turn().session()?, Detail::Content, &job)?;
        if !is_last {
            return Ok(());
        }
        let mark_as_last = || {
            let _lock = self.work.lock()?;
            let stored = self.work.stored_state()?;
            let last = StoredState { is_checkpoint: false, saved: Timestamp::now(), ..stored };
            STATE.write(self.work.path(), &last, Durability::Synced)
        };
        mark_as_last().map_err(|error| self.cannot_save(error))
    }

    /// Saves the work in a new store in the temporary directory, and returns that store. Call this
    /// when the last checkpoint has failed.
    pub async fn rescue(self: &Arc<Self>) -> Result<PathBuf> {
        let recorder = self.clone();
        run_blocking(move || {
            let parent = temporary_directory();
            let failed = |error| Error::io("save the work in", &parent, error);
            let mut turn = recorder.collector.turn();
            let session = turn.session()?;
            let mut state = session.ledger.read().map_err(failed)?;
            let job = Job::uncancellable(&recorder.progress);
            recorder.collector.capture_into(
                &mut state,
                session,
                &temporary_layers(),
                Detail::Content,
                &job,
            )?;

            let mut builder = tempfile::Builder::new();
            builder
                .prefix("cofferdam.rescued.")
                .permissions(std::fs::Permissions::from_mode(0o700));
            let place = builder.tempdir_in(&parent).map_err(failed)?;
            let work = WorkDirectory::new(&place.path().join("cofferdam"), recorder.work.id());
            work.create_with(&recorder.record, &state).map_err(failed)?;
            Ok(place.keep().join("cofferdam"))
        })
        .await
    }

    /// Secures the work, once the sandbox is gone. If it fails, it can be called again.
    pub async fn finish(self: &Arc<Self>) -> Result<()> {
        let recorder = self.clone();
        run_blocking(move || recorder.end(|live| recorder.secure(live))).await
    }

    /// Ends the work of a sandbox that never ran, or whose directory has all that it did.
    pub async fn discard(self: &Arc<Self>) -> Result<()> {
        let recorder = self.clone();
        let discard = move |recorder: &Self, live: &Live| {
            live.run.remove()?;
            if recorder.is_continued { Ok(()) } else { recorder.work.remove() }
        };
        run_blocking(move || recorder.end(|live| discard(&recorder, live))).await
    }

    fn end(&self, how: impl FnOnce(&Live) -> io::Result<()>) -> Result<()> {
        let mut guard = self.live.lock();
        let Some(live) = &mut *guard else { return Ok(()) };
        let has_own_layers = self.collector.has_captured() || self.is_continued;
        // A sync that is under way finishes first, since it would write to work that has been settled.
        let mut turn = self.collector.turn();
        let ended = how(live).and_then(|()| live.run.remove_scratch());
        if let Some(steps) = self.steps.get() {
            steps.leave(None);
        }
        live.lock = None;
        turn.close();
        drop(turn);
        ended.map_err(|error| self.cannot_save(live.run.explain(error)))?;
        *guard = None;
        if has_own_layers {
            collect_layers(self.work.store());
        }
        Ok(())
    }

    fn secure(&self, Live { run, private, .. }: &Live) -> io::Result<()> {
        self.progress.begin(WorkStage::Saving);
        let work = &self.work;
        if !work.exists() {
            return Ok(());
        }
        let lock = work.lock()?;
        let stored = work.stored_state()?;
        let is_unwanted = work.can_go_unchanged(&self.record);
        // A short command that has written nothing must not wait for the disk.
        if is_unwanted && stored.current == stored.merge_base && run.unsettled().is_none() {
            run.remove()?;
            return work.remove();
        }
        run.settle(private)?;
        // The policy may have been replaced since the start.
        let labels = self.spec.work_labels();
        if labels != self.record.labels {
            RECORD.write(
                work.path(),
                &Record { labels, ..self.record.clone() },
                Durability::Synced,
            )?;
        }
        drop(lock);
        if let Some(steps) = self.steps.get() {
            steps.leave(Some(work));
        }
        // The work is safe by now, and whoever reads it meets this error.
        work::summarize(work, &self.record, &Job::uncancellable(&self.progress)).ok();
        Ok(())
    }

    /// The changes as they were saved. There are none if nothing was saved.
    pub async fn saved_changes(self: &Arc<Self>) -> Result<Changes> {
        let recorder = self.clone();
        run_cancellable(&self.progress, move |job| {
            work::read_changes(&recorder.work, &recorder.record, &recorder.progress, job)
        })
        .await
    }
}

/// Of a read-write workspace, only the commits in a linked repository can be lost.
fn only_linked_git(state: &State) -> State {
    let mut origin = Origin::clone(&state.origin);
    origin.repositories.retain(|repository| repository.part == Part::LinkedGit);
    let mut base = state.base.clone();
    base[Part::Workspace] = Snapshot::default();
    State::fresh(origin, base)
}

fn take_live_lock(work: &WorkDirectory) -> io::Result<Lock> {
    /// A listing holds the lock for a moment, to see whether it is held.
    const MOST_ATTEMPTS: u32 = 100;
    let live = File::create(work.path().join(LIVE_FILE))?;
    for _ in 0..MOST_ATTEMPTS {
        if !matches!(live.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            return Ok(Lock(live));
        }
        std::thread::sleep(crate::blocking::LOCK_PAUSE);
    }
    Err(io::Error::other(format!("the sandbox of {} is still running", work.id())))
}

/// Nothing is synced here, so that a short command need not wait for the disk.
fn create(work: &WorkDirectory, record: &Record, run: &Run, state: &State) -> io::Result<Lock> {
    let write = || {
        work.create()?;
        let lock = take_live_lock(work)?;
        let stored =
            StoredState { is_checkpoint: run.plan.layers.is_empty(), ..StoredState::of(state) };
        STATE.write(work.path(), &stored, Durability::Unsynced)?;
        RECORD.write(work.path(), record, Durability::Unsynced)?;
        // This comes last, because it spares the scratch directory, which only recorded work clears away.
        run.write(Durability::Unsynced)?;
        Ok(lock)
    };
    // What is left if the removal fails too has no record, and is pruned.
    write().inspect_err(|_| drop(work.remove()))
}

fn go_on(work: &WorkDirectory, record: &Record, run: &Run, state: &State) -> io::Result<Lock> {
    let live = take_live_lock(work)?;
    let _lock = work.lock()?;
    let stored = work.stored_state()?;
    if stored.current != state.current.names() || !Run::all_of(work)?.is_empty() {
        return Err(io::Error::other(
            "another sandbox has gone on with the work meanwhile; try again",
        ));
    }
    RECORD.write(work.path(), record, Durability::Synced)?;
    run.write(Durability::Synced)?;
    if run.plan.layers.is_empty() {
        work.store_durably(&StoredState { is_checkpoint: true, ..stored })?;
    }
    work.forget_summary()?;
    Ok(live)
}
