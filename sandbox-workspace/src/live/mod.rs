//! The workspace of a sandbox that is running: reading its state, and writing one into it.

pub(crate) mod capture;
mod mirror;
pub(crate) mod resume;
pub(crate) mod send;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use capture::{Capture, Reading};
use cofferdam_layers::{LayerStore, RegularFile, Snapshot};
use cofferdam_runtime::{Change, Changes, Error, Result, WorkProgress, WorkStage};
use parking_lot::{Mutex, MutexGuard};
use send::Manner;

use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::changes::ignored::IgnoreRules;
use crate::changes::{ChangesHandle, Changeset, Comparison, budget};
use crate::git::control::within_git;
use crate::ledger::Ledger;
use crate::private::temporary_layers;
use crate::saved::WorkDirectory;
use crate::state::{Part, Stacks, State, Trees};
use crate::{LINKED_GIT, SandboxFiles, StepKeeper, WorkspaceFiles};

/// How much to find out.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// Fetch only as much content as it takes to tell whether a file changed.
    Names,
    /// Leave out the new files that git ignores, if they are most of it. Such a capture is not remembered.
    Unignored,
    /// Fetch all of it.
    Content,
}

/// What a capture has found, besides the trees.
pub(crate) struct Captured {
    /// The private files that the sandbox has removed.
    removed: Vec<(Part, PathBuf)>,
    /// Whether it has all of the content, so that the next one can build on it.
    is_whole: bool,
}

/// How a sandbox's writes relate to the host's directory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WriteMode {
    /// Writes reach the directory only by an apply.
    Isolated,
    /// The sandbox cannot write.
    ReadOnly,
    /// Writes are in the directory already, so changes can only be listed.
    Direct,
    /// Writes are carried back as they are made, and whoever writes last wins.
    Mirrored,
    /// The files are written directly, and only the commits in a linked repository are carried back.
    CommitsOnly,
}

/// What a [`Collector`] works on.
#[derive(Clone)]
pub struct CollectorOptions {
    /// The sandbox.
    pub files: Arc<dyn SandboxFiles>,
    /// The id of its work.
    pub id: String,
    /// Where the tree is inside it.
    pub path: PathBuf,
    /// How its writes reach the host.
    pub write_mode: WriteMode,
    /// How many bytes the sandbox may write to the tree.
    pub disk_limit: u64,
    /// Is told how far the work has come.
    pub progress: WorkProgress,
}

cofferdam_runtime::debug_shows!(CollectorOptions, path);

/// Reads and writes one tree of a sandbox. It remembers what it has fetched, so that nothing is copied
/// twice. Clones share that memory.
#[derive(Debug, Clone)]
pub struct Collector {
    pub(crate) options: Arc<CollectorOptions>,
    /// This is `None` once the sandbox is gone, so that its layers can go too.
    session: Arc<Mutex<Option<Session>>>,
}

#[derive(Debug)]
pub(crate) struct Session {
    /// What the sandbox started with.
    pub(crate) start: Arc<WorkspaceFiles>,
    pub(crate) ledger: Ledger,
    /// What the sandbox had at the last capture.
    pub(crate) last: Stacks,
    /// Whether a capture is the only way for the work to reach its store.
    pub(crate) saves_captures: bool,
    /// The user's directory, as it was at the last sync.
    pub(crate) synced: Option<Trees>,
}

impl Session {
    /// Call this before the files go back. If the merge base had a file of the user's that the sandbox had lost
    /// already, a crash would leave that looking like something that the sandbox has taken back.
    pub(crate) fn move_bases(&mut self, wanted: &State) -> Result<()> {
        let moved = self.ledger.update(|state, layers| state.take_bases_of(wanted, layers));
        moved.map_err(|error| Error::io("note", "the merge base", error))?;
        self.synced = None;
        Ok(())
    }
}

/// The session, for one caller at a time.
pub(crate) struct Turn<'a>(MutexGuard<'a, Option<Session>>);

impl Turn<'_> {
    pub(crate) fn session(&mut self) -> Result<&mut Session> {
        self.0.as_mut().ok_or_else(|| Error::Ended("it has been destroyed".into()))
    }

    /// Every later turn finds the sandbox gone.
    pub(crate) fn close(&mut self) {
        *self.0 = None;
    }
}

impl Collector {
    /// A collector that keeps nothing beyond this process.
    pub fn new(options: CollectorOptions, start: Arc<WorkspaceFiles>) -> Self {
        let ledger = Ledger::in_memory(start.state.clone());
        Self::with_ledger(options, start, ledger, false)
    }

    pub(crate) fn with_ledger(
        options: CollectorOptions,
        start: Arc<WorkspaceFiles>,
        ledger: Ledger,
        saves_captures: bool,
    ) -> Self {
        let last = start.state.current.clone();
        let session = Session { start, ledger, last, saves_captures, synced: None };
        Self { options: Arc::new(options), session: Arc::new(Mutex::new(Some(session))) }
    }

    /// What makes the steps of this tree, with so many bytes for old versions.
    pub fn step_keeper(&self, budget: u64) -> Result<StepKeeper> {
        let mut turn = self.turn();
        let session = turn.session()?;
        Ok(StepKeeper::new(self.clone(), session.start.clone(), session.ledger.clone(), budget))
    }

    pub(crate) fn turn(&self) -> Turn<'_> {
        Turn(self.session.lock())
    }

    /// Whether it has made any layer.
    pub(crate) fn has_captured(&self) -> bool {
        let turn = self.turn();
        turn.0
            .as_ref()
            .is_some_and(|session| session.last.names() != session.start.state.current.names())
    }

    /// Lets go of the sandbox's layers, which removes the temporary ones. Call this when it is gone.
    pub async fn close(&self) -> Result<()> {
        let collector = self.clone();
        run_blocking(move || {
            collector.turn().close();
            Ok(())
        })
        .await
    }

    /// Runs `work` with the session, where it may block. The job ends if the caller stops waiting.
    pub(crate) async fn in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &mut Session, &Job) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let collector = self.clone();
        let work = move |job: &Job| work(&collector, collector.turn().session()?, job);
        run_cancellable(&self.options.progress, work).await
    }

    /// The changes with their content, which stay usable when the sandbox is gone.
    pub async fn changes(&self) -> Result<Changes> {
        let collected = self.in_turn(|it, session, job| it.collect(session, Detail::Content, job));
        Ok(collected.await?.into_changes())
    }

    /// Works like [`changes`](Self::changes), but may leave out the content of the files that git ignores.
    pub async fn changes_without_ignored(&self) -> Result<Changes> {
        let collected = self.in_turn(|it, session, job| {
            // An apply must not get ahead of the saved work, so a capture that is saved has to be whole.
            if it.options.write_mode == WriteMode::Isolated && !session.saves_captures {
                let handle = it.collect(session, Detail::Unignored, job)?;
                if handle.changeset.lacks_only_ignored_content() {
                    return Ok(handle);
                }
            }
            it.collect(session, Detail::Content, job)
        });
        Ok(collected.await?.into_changes())
    }

    /// Lists the changes, without their content.
    pub async fn changed_files(&self) -> Result<Vec<Change>> {
        self.in_turn(|it, session, job| {
            Ok(it.collect(session, Detail::Names, job)?.changeset.list())
        })
        .await
    }

    pub(crate) fn collect(
        &self,
        session: &mut Session,
        detail: Detail,
        job: &Job,
    ) -> Result<ChangesHandle> {
        let options = &self.options;
        let state = self.capture(session, detail, job)?;
        let changeset = self.compare(&state, job)?;
        let work = match &session.ledger {
            Ledger::Stored(work) => Some(work.clone()),
            Ledger::Memory(_) => None,
        };
        if let Some(work) = &work {
            WorkDirectory::note_progress(work, &changeset);
        }
        Ok(ChangesHandle {
            changeset: Arc::new(changeset),
            id: options.id.clone(),
            original: state.origin.directory.clone(),
            write_mode: options.write_mode,
            work,
            ledger: Some(session.ledger.clone()),
            disk_limit: options.disk_limit,
            progress: options.progress.clone(),
            start: (options.write_mode != WriteMode::Isolated).then(|| session.start.clone()),
        })
    }

    pub(crate) fn compare(&self, state: &State, job: &Job) -> Result<Changeset> {
        let CollectorOptions { write_mode, disk_limit, .. } = *self.options;
        Comparison { state, write_mode, disk_limit, job }.run()
    }

    /// The state of the work, with what the sandbox has now.
    pub(crate) fn capture(
        &self,
        session: &mut Session,
        detail: Detail,
        job: &Job,
    ) -> Result<State> {
        let failed = |error| Error::io("keep a copy of", "the changes", error);
        let detail =
            if self.options.write_mode == WriteMode::Direct { Detail::Names } else { detail };
        let layers = match detail {
            Detail::Unignored | Detail::Content => session.ledger.layers().map_err(failed)?,
            Detail::Names => temporary_layers(),
        };
        let mut state = session.ledger.read().map_err(failed)?;
        let Captured { removed, is_whole } =
            self.capture_into(&mut state, session, &layers, detail, job)?;
        let private = session.start.private.clone();
        let keep_bases = |state: &mut State, layers: &LayerStore| {
            let is_removed =
                |part, path: &Path| removed.iter().any(|it| it.0 == part && it.1 == path);
            private.keep_bases_of_changed(state, is_removed, layers)
        };
        if detail == Detail::Names {
            keep_bases(&mut state, &layers).map_err(failed)?;
            return Ok(state);
        }

        let current = state.current.clone();
        let is_merged = |part| !current[part].names().starts_with(&session.last[part].names());
        let has_merged = is_whole && Part::ALL.into_iter().any(is_merged);
        if is_whole {
            session.last = current.clone();
        }
        if session.saves_captures || !private.is_empty() {
            let record = |state: &mut State, layers: &LayerStore| {
                let stored = std::mem::replace(&mut state.current, current.clone());
                keep_bases(state, layers)?;
                if !session.saves_captures {
                    state.current = stored;
                }
                Ok(())
            };
            state = session.ledger.update(record).map_err(failed)?;
        }
        if let (true, Ledger::Stored(work)) = (has_merged, &session.ledger) {
            crate::saved::collect_layers(work.store());
        }
        Ok(State { current, ..state })
    }

    /// Sets what the state has as current.
    pub(crate) fn capture_into(
        &self,
        state: &mut State,
        session: &Session,
        layers: &LayerStore,
        detail: Detail,
        job: &Job,
    ) -> Result<Captured> {
        job.begin(WorkStage::Collecting);
        let failed = |error| Error::io("keep a copy of", "the changes", error);
        let CollectorOptions { write_mode, .. } = *self.options;
        let start = &session.start;
        let mut removed = Vec::new();
        let mut is_whole = detail != Detail::Names;
        state.current = session.last.clone();
        for part in self.writable_parts(state) {
            let merge_base = state.merge_base[part].tree();
            let mut wants = |path: &Path, file: &RegularFile| match (detail, write_mode, part) {
                (Detail::Unignored | Detail::Content, ..) | (.., Part::LinkedGit) => true,
                (_, WriteMode::Direct, _) => {
                    state.origin.repositories.iter().any(|it| it.is_state_file(path))
                }
                _ => {
                    within_git(path).is_some()
                        || merge_base.file(path).is_some_and(|old| old.size == file.size)
                }
            };
            let draft = layers.draft();
            let root = self.root_of(part);
            let entries = match self.options.files.list(root, &[], job) {
                Err(error) if part.is_shown_read_only(&error) => continue,
                entries => entries?,
            };
            let files = &*self.options.files;
            let capture = Capture { files, root, budget: budget(self.options.disk_limit), job };
            let reading = Reading {
                skipped: &state.origin.shown_live_in(part),
                wants: &mut wants,
                remembers: write_mode == WriteMode::Mirrored,
            };
            let mut listed = capture.read(
                entries,
                reading,
                start.mounted[part].tree(),
                session.last[part].tree(),
            )?;
            if (detail, part) == (Detail::Unignored, Part::Workspace) {
                let mut rules = IgnoreRules::new(&state.origin, &state.merge_base.trees());
                let is_new = |path: &Path| {
                    merge_base.get(path).is_none() && start.mounted[part].tree().get(path).is_none()
                };
                is_whole = !listed.spare_if_most(|path| {
                    rules.is_ignored(path, false) && within_git(path).is_none() && is_new(path)
                });
            }
            let mut seen = capture.fetch(listed, &draft)?;
            let gone = start
                .private
                .paths()
                .filter(|(own, path)| *own == part && seen.get(path).is_none());
            removed.extend(gone.map(|(part, path)| (part, path.clone())));
            start.private.lift_from(part, &mut seen, state.base[part].tree());
            state.current[part] = if is_whole {
                let captured = draft.publish(&session.last[part], &seen).map_err(failed)?;
                layers.compact(captured, start.state.current[part].depth()).map_err(failed)?
            } else {
                Snapshot::unstacked(seen)
            };
        }
        Ok(Captured { removed, is_whole })
    }

    pub(crate) fn writable_parts(&self, state: &State) -> Vec<Part> {
        let can_write = |part: &Part| match (self.options.write_mode, part) {
            (WriteMode::ReadOnly, _) | (WriteMode::CommitsOnly, Part::Workspace) => false,
            (_, Part::Workspace) => true,
            (_, Part::LinkedGit) => state.origin.linked_git.is_some(),
        };
        Part::ALL.into_iter().filter(can_write).collect()
    }

    pub(crate) fn root_of(&self, part: Part) -> &Path {
        match part {
            Part::Workspace => &self.options.path,
            Part::LinkedGit => LINKED_GIT.as_ref(),
        }
    }

    /// Turns what the sandbox has into other trees.
    pub(crate) fn send(
        &self,
        state: &State,
        (from, to): (&Trees, &Trees),
        manner: Manner,
        job: &Job,
    ) -> Result<()> {
        for part in self.writable_parts(state) {
            let mut entries = send::entries(&from[part], &to[part], manner).peekable();
            if entries.peek().is_some() {
                self.options.files.unpack(self.root_of(part), &mut entries, job)?;
            }
        }
        Ok(())
    }

    /// Makes the sandbox show the wanted state in place of the one that it has, and moves its merge base.
    pub(crate) fn switch(
        &self,
        session: &mut Session,
        (now, wanted): (&State, &State),
        job: &Job,
    ) -> Result<()> {
        session.move_bases(wanted)?;
        let seen = |state: &State| {
            session.start.private.untouched_in(state).laid_over(state.current.trees())
        };
        self.send(now, (&seen(now), &seen(wanted)), Manner::Exact, job)
    }
}
