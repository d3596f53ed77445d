//! Makes the steps of a running sandbox. When to make one, and what has caused it, is for the caller to say.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_layers::format::Durability;
use cofferdam_layers::{Node, RegularFile};
use cofferdam_runtime::{Changes, Error, History, Result, Step, WorkProgress};
use parking_lot::Mutex;

use super::{PENDING, Scope, Timeline, Travel};
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::changes::budget;
use crate::ledger::Ledger;
use crate::live::capture::{Capture, Reading};
use crate::live::send::Manner;
use crate::saved::WorkDirectory;
use crate::state::{Part, Parts, Stacks, State, Trees};
use crate::{Collector, Entry, EntryKind, WorkspaceFiles};

/// More ignored directories than this are listed, and passed over afterwards.
const MOST_SKIPPED: usize = 1000;

/// What may have changed in one tree of a sandbox.
#[derive(Debug, Clone, Hash)]
pub struct Listing {
    /// Which tree it is.
    pub part: Part,
    /// Where that is inside.
    pub root: PathBuf,
    /// The directories whose content is of no interest.
    pub skipped: Vec<PathBuf>,
    /// The entries, as [`SandboxFiles::list`](crate::SandboxFiles::list) gives them.
    pub entries: Vec<Entry>,
}

/// The steps of one running sandbox. Clones share them.
#[derive(Clone)]
pub struct StepKeeper(Arc<Keeper>);

struct Keeper {
    collector: Collector,
    budget: u64,
    /// What to list next. It has a lock of its own, so that asking for it never waits for a step.
    places: Mutex<Vec<Listing>>,
    /// This is `None` once the sandbox is gone, so that its layers can go too.
    sight: Mutex<Option<Sight>>,
}

/// What is known of the sandbox's files.
struct Sight {
    start: Arc<WorkspaceFiles>,
    ledger: Ledger,
    scope: Scope,
    /// It is opened when it is first needed, since many sandboxes write nothing.
    timeline: Option<Timeline>,
    /// What the sandbox had at the last look. Only the versions count, since content that no step needs is gone.
    seen: Trees,
    skipped: Parts<BTreeSet<PathBuf>>,
    /// The causes of the last changes, if the sandbox has ended before their step.
    pending: Option<Step>,
}

fn cannot_record(error: io::Error) -> Error {
    Error::io("make a step of", "the changes", error)
}

impl StepKeeper {
    pub(crate) fn new(
        collector: Collector,
        start: Arc<WorkspaceFiles>,
        ledger: Ledger,
        budget: u64,
    ) -> Self {
        let state = &start.state;
        let place = |part| Listing {
            part,
            root: collector.root_of(part).into(),
            skipped: Vec::new(),
            entries: Vec::new(),
        };
        let places = Mutex::new(collector.writable_parts(state).into_iter().map(place).collect());
        let sight = Sight {
            scope: Scope::new(state, &start.private),
            timeline: None,
            seen: start.mounted.trees(),
            skipped: Parts::new(|part| state.origin.shown_live_in(part)),
            pending: None,
            ledger,
            start,
        };
        Self(Arc::new(Keeper { collector, budget, places, sight: Mutex::new(Some(sight)) }))
    }

    /// The listings that [`look`](Self::look) needs, with no entries yet.
    pub fn places(&self) -> Vec<Listing> {
        self.0.places.lock().clone()
    }

    /// Runs `work` where it may block. A step shows no progress, and nothing but the caller cancels it.
    async fn with_sight<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Keeper, &mut Sight, &Job) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let keeper = self.0.clone();
        run_cancellable(&WorkProgress::new(), move |job| {
            keeper.with_sight(|sight| work(&keeper, sight, job))
        })
        .await
    }

    /// Makes a step with the causes of this one, if these listings show any change.
    pub async fn look(&self, listings: Vec<Listing>, step: Step) -> Result<Option<Step>> {
        self.with_sight(|keeper, sight, job| keeper.look(sight, listings, step, job)).await
    }

    /// The steps so far.
    pub async fn history(&self) -> Result<History> {
        self.with_sight(|_, sight, job| sight.timeline(job)?.0.history()).await
    }

    /// What one step has changed.
    pub async fn changes_in(&self, step: u64) -> Result<Changes> {
        self.with_sight(move |keeper, sight, job| {
            let origin = sight.ledger.read().map_err(super::cannot_read)?.origin;
            sight.timeline(job)?.0.changes_in(step, &origin, &keeper.collector.options.progress)
        })
        .await
    }

    /// Changes the sandbox's files, and returns what the user should know. Look before it and after it.
    pub async fn travel(&self, travel: Travel) -> Result<Vec<String>> {
        self.with_sight(move |keeper, sight, job| keeper.travel(sight, travel, job)).await
    }

    /// A state that has just been captured, with the files of a step.
    pub(crate) async fn state_at(&self, step: u64, now: State) -> Result<State> {
        self.with_sight(move |_, sight, job| {
            let layers = sight.ledger.layers().map_err(super::cannot_read)?;
            let (timeline, scope) = sight.timeline(job)?;
            let destination = timeline.plan_fork(step, &now, scope)?;
            destination.stacked_on(&now, &layers).map_err(super::cannot_read)
        })
        .await
    }

    /// Call this when the sandbox is gone. `pending` has the causes of the changes that are in no step yet.
    pub async fn close(&self, pending: Option<Step>) -> Result<()> {
        let keeper = self.0.clone();
        let close = move || {
            let mut guard = keeper.sight.lock();
            match &mut *guard {
                Some(sight @ Sight { ledger: Ledger::Stored(_), .. }) => {
                    sight.pending = pending.or(sight.pending.take())
                }
                _ => *guard = None,
            }
            Ok(())
        };
        // Most sandboxes have nothing to wait for or to remove.
        let is_quick = self
            .0
            .sight
            .try_lock()
            .is_some_and(|it| it.as_ref().is_none_or(|it| it.timeline.is_none()));
        if is_quick { close() } else { run_blocking(close).await }
    }

    /// Lets go of the steps of saved work, and leaves the causes of its last changes with it if it is kept. This
    /// call blocks.
    pub(crate) fn leave(&self, kept: Option<&WorkDirectory>) {
        let Some(mut sight) = self.0.sight.lock().take() else { return };
        let Some((work, step)) = kept.zip(sight.pending.take()) else { return };
        let mut write = || {
            // What the sandbox began with must not be put down to its last command.
            if sight.start.state.current.names() != sight.start.state.base.names() {
                sight.timeline(&Job::default())?;
            }
            Ok::<_, Error>(PENDING.write(
                work.path(),
                &serde_json::json!(step).to_string(),
                Durability::Unsynced,
            ))
        };
        if let Err(error) = write().and_then(|written| written.map_err(cannot_record)) {
            tracing::warn!(%error, "the cause of the last step is lost");
        }
    }
}

cofferdam_runtime::debug_shows!(StepKeeper);

impl Sight {
    fn timeline(&mut self, job: &Job) -> Result<(&mut Timeline, &mut Scope)> {
        let timeline = match self.timeline.take() {
            Some(timeline) => timeline,
            None => self.open(job).map_err(cannot_record)?,
        };
        Ok((self.timeline.insert(timeline), &mut self.scope))
    }

    fn open(&mut self, job: &Job) -> io::Result<Timeline> {
        let state = &self.start.state;
        let mut timeline = match &self.ledger {
            Ledger::Stored(work) => Timeline::write(work, &state.base, || job.check())?,
            Ledger::Memory(_) => Timeline::temporary(&state.base)?,
        };
        timeline.catch_up(state, &mut self.scope, "the work that the sandbox began with")?;
        Ok(timeline)
    }

    /// Adds the outermost directories of a listing that steps leave out.
    fn learn_to_skip(&mut self, Listing { part, entries, .. }: &Listing) {
        let is_directory =
            |entry: &&Entry| matches!(entry.kind, EntryKind::Directory | EntryKind::WholeDirectory);
        let mut outermost: Option<&Path> = None;
        for entry in entries.iter().skip(1).filter(is_directory) {
            let is_beneath = outermost.is_some_and(|above| entry.path.starts_with(above));
            if !is_beneath && self.scope.leaves_out(*part, &entry.path, true) {
                self.skipped[*part].insert(entry.path.clone());
                outermost = Some(&entry.path);
            }
        }
    }
}

impl Keeper {
    fn with_sight<T>(&self, work: impl FnOnce(&mut Sight) -> Result<T>) -> Result<T> {
        work(
            self.sight
                .lock()
                .as_mut()
                .ok_or_else(|| Error::Ended("it has been destroyed".into()))?,
        )
    }

    fn look(
        &self,
        sight: &mut Sight,
        mut listings: Vec<Listing>,
        step: Step,
        job: &Job,
    ) -> Result<Option<Step>> {
        let options = &self.collector.options;
        let state = sight.ledger.read().map_err(cannot_record)?;
        if sight.scope.is_outdated_by(&state) {
            sight.seen = sight.timeline(job)?.0.newest().files;
            sight.scope = Scope::new(&state, &sight.start.private);
            sight.skipped = Parts::new(|part| state.origin.shown_live_in(part));
            for listing in &mut listings {
                listing.entries = options.files.list(&listing.root, &[], job)?;
            }
        }
        listings.iter().for_each(|listing| sight.learn_to_skip(listing));
        for place in self.places.lock().iter_mut() {
            place.skipped = sight.skipped[place.part].iter().take(MOST_SKIPPED).cloned().collect();
        }

        let mut listed = Vec::new();
        let last = sight.seen.clone();
        let mut seen = last.clone();
        for Listing { part, root, entries, .. } in listings {
            let mut wants =
                |path: &Path, _: &RegularFile| !sight.scope.leaves_out(part, path, false);
            let capture = self.capture(&root, job);
            let reading =
                Reading { skipped: &sight.skipped[part], wants: &mut wants, remembers: true };
            let found =
                capture.read(entries, reading, sight.start.mounted[part].tree(), &last[part])?;
            seen[part] = found.tree.clone();
            listed.push((part, root, found));
        }
        if !differ_in(&mut sight.scope, &last, &seen) {
            sight.seen = seen;
            return Ok(None);
        }

        let (timeline, scope) = sight.timeline(job)?;
        let draft = timeline.series.draft();
        let record = || {
            for (part, root, found) in listed {
                seen[part] = self.capture(&root, job).fetch(found, &draft)?;
            }
            timeline.record((&last, &seen), (&state, scope), &draft, step).map_err(cannot_record)
        };
        let recorded = record();
        timeline.series.tidy(draft);
        let step = recorded?;
        let merged = timeline.keep_within(self.budget);
        sight.seen = seen;
        merged.map_err(|error| Error::io("merge", "the oldest steps", error))?;
        Ok(step)
    }

    fn capture<'a>(&'a self, root: &'a Path, job: &'a Job) -> Capture<'a> {
        let options = &self.collector.options;
        Capture { files: &*options.files, root, budget: budget(options.disk_limit), job }
    }

    fn travel(&self, sight: &mut Sight, travel: Travel, job: &Job) -> Result<Vec<String>> {
        let stored = sight.ledger.read().map_err(super::cannot_read)?;
        let seen = sight.seen.clone();
        let now = State { current: Stacks::unstacked(seen.clone()), ..stored };
        let (timeline, scope) = sight.timeline(job)?;
        let destination = timeline.plan(travel, &now, scope)?;
        timeline.note_rewound().map_err(cannot_record)?;
        let mut wanted = destination.state.current.trees();
        let manner = match travel {
            Travel::Revert(_) => Manner::Careful,
            Travel::Rewind(_) => {
                self.collector.turn().session()?.move_bases(&destination.state)?;
                put_back_pointers(&sight.start, &mut wanted);
                Manner::Forced
            }
        };
        match self.collector.send(&now, (&seen, &wanted), manner, job) {
            Err(error) if error.io_kind() == Some(io::ErrorKind::StaleNetworkFileHandle) => Err(Error::Other(
                "a command has just written one of the same files, so the revert is not whole; revert again".into(),
            )),
            sent => sent.map(|()| destination.notes),
        }
    }
}

fn differ_in(scope: &mut Scope, last: &Trees, seen: &Trees) -> bool {
    Part::ALL.into_iter().any(|part| {
        last[part].compare(&seen[part]).iter().any(|found| match (found.old, found.new) {
            (Some(Node::Directory(old)), Some(Node::Directory(new))) if old.mode == new.mode => {
                false
            }
            (old, new) => {
                old.into_iter().chain(new).any(|node| scope.takes(part, &found.path, node))
            }
        })
    })
}

/// The `.git` of a worktree is a file that only this sandbox has, so no step could bring it back.
fn put_back_pointers(start: &WorkspaceFiles, wanted: &mut Trees) {
    for pointer in &start.state.origin.pointers {
        let path = &pointer.path.0;
        let tree = &mut wanted[pointer.part];
        let has_room = tree.get(path).is_none()
            && path.parent().is_some_and(|it| tree.directory(it).is_some());
        if has_room {
            tree.put(path, start.mounted[pointer.part].tree().get(path).cloned());
        }
    }
}
