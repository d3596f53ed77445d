//! The steps of some work: its files after each command, without those that git ignores.
//!
//! Each step is an entry of a [`Series`], which also has the base and the merge base of that moment. Its note is the
//! [`Step`] in JSON. A running sandbox's steps are made by a [`StepKeeper`]. Work that has ended gets its last step
//! from its saved state, when that is first needed, so that the end of a sandbox copies nothing.

mod describe;
mod keeper;
mod report;
mod saved;
mod scope;
mod travel;

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::format::{Durability, Format, damaged};
use cofferdam_layers::{Directory, Draft, Node, Series};
use cofferdam_leftovers::{make_private, temporary_directory};
use cofferdam_runtime::text::{first_few, printable};
use cofferdam_runtime::{Cause, CauseKind, Error, History, Result, Step};
pub use keeper::{Listing, StepKeeper};
pub(crate) use saved::save_fork;
use scope::Scope;
pub use travel::Travel;

use crate::blocking::{LOCK_PAUSE, Lock};
use crate::changes::are_alike;
use crate::git::index;
use crate::saved::{WorkDirectory, layers_in};
use crate::state::{Part, Parts, StackNames, Stacks, State, Trees};

const DIRECTORY: &str = "timeline";
/// The layers of step 0.
const START: Format = Format { name: "start", version: 1 };
/// In the work's own directory, what has caused the changes that are in no step yet.
const PENDING: Format = Format { name: "pending", version: 1 };
/// Shows that steps may hold work that the saved state does not.
const REWOUND: &str = "rewound";
const MOST_STEPS: usize = 10_000;

#[derive(Debug)]
pub(crate) struct Timeline {
    series: Series,
    work: Option<WorkDirectory>,
    /// The layers of the base and the merge base that the newest step has, if that is known.
    bases: Option<[StackNames; 2]>,
    _start: Stacks,
    _writing: Option<Lock>,
}

/// What an entry of the series has.
struct Moment {
    files: Trees,
    base: Trees,
    merge_base: Trees,
}

impl Moment {
    fn of(trees: &[Directory]) -> Self {
        let pair = |first: usize| Parts::new(|part| trees[first + part as usize].clone());
        Self { files: pair(0), base: pair(2), merge_base: pair(4) }
    }

    fn side_by_side(&self) -> Vec<Directory> {
        [&self.files, &self.base, &self.merge_base]
            .into_iter()
            .flat_map(Parts::iter)
            .cloned()
            .collect()
    }

    fn at_start(base: &Stacks) -> Vec<Directory> {
        Self { files: base.trees(), base: base.trees(), merge_base: base.trees() }.side_by_side()
    }
}

fn directory_of(work: &WorkDirectory) -> PathBuf {
    work.path().join(DIRECTORY)
}

/// The layers that the steps of this work lie on.
pub(crate) fn layers_of(work: &WorkDirectory) -> io::Result<Option<StackNames>> {
    match START.read(&directory_of(work)) {
        // Steps whose start is damaged cannot be used, and must not keep the whole store from being tidied.
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(None),
        read => read,
    }
}

/// Whether the work must stay for the sake of its steps, even if it has no change.
pub(crate) fn was_rewound(work: &WorkDirectory) -> bool {
    directory_of(work).join(REWOUND).exists()
}

fn cannot_read(error: io::Error) -> Error {
    Error::io("read", "the steps", error)
}

impl Timeline {
    /// Steps that go with their sandbox.
    fn temporary(base: &Stacks) -> io::Result<Self> {
        let series = Series::temporary(&temporary_directory(), Moment::at_start(base))?;
        Ok(Self { series, work: None, bases: None, _start: base.clone(), _writing: None })
    }

    /// Opens the steps of some work, to read them. If it has none yet, they begin at this base.
    fn read(work: &WorkDirectory, base: &Stacks) -> io::Result<Self> {
        let start = match layers_of(work)? {
            Some(names) => Stacks::load(&layers_in(work.store())?, &names)?,
            None => base.clone(),
        };
        let series = Series::open(&directory_of(work), Moment::at_start(&start))?;
        Ok(Self { series, work: Some(work.clone()), bases: None, _start: start, _writing: None })
    }

    /// Works like [`read`](Self::read), once nobody else writes them. `check` may end the wait for that.
    fn write(
        work: &WorkDirectory,
        base: &Stacks,
        check: impl Fn() -> io::Result<()>,
    ) -> io::Result<Self> {
        let directory = directory_of(work);
        let content = directory.join("files");
        make_private(&content)?;
        let lock = File::open(content)?;
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            check()?;
            std::thread::sleep(LOCK_PAUSE);
        }
        if layers_of(work)?.is_none() {
            START.write(&directory, &base.names(), Durability::Unsynced)?;
        }
        Ok(Self { _writing: Some(Lock(lock)), ..Self::read(work, base)? })
    }

    fn newest(&self) -> Moment {
        Moment::of(self.series.newest())
    }

    /// Fails if there is no such step, or it has been merged into a later one.
    fn at(&self, step: u64) -> Result<Moment> {
        let numbers = self.series.numbers();
        let reason = match numbers.iter().find(|number| **number >= step) {
            _ if step == 0 || numbers.contains(&step) => return Ok(self.before(step + 1)),
            Some(merged) => format!("step {step} has been merged into step {merged}, to save room"),
            None => format!("there is no step {step}; the newest is {}", self.series.last_number()),
        };
        Err(Error::invalid("step", reason))
    }

    fn before(&self, step: u64) -> Moment {
        Moment::of(&self.series.trees_at(step.saturating_sub(1)))
    }

    fn step(&self, number: u64) -> io::Result<Step> {
        serde_json::from_str(&self.series.note(number)?).map_err(damaged)
    }

    fn history(&self) -> Result<History> {
        let mut history = History::default();
        for number in self.series.numbers() {
            history.steps.push(self.step(number).map_err(cannot_read)?);
        }
        let lost =
            self.series.damage().map(|cause| format!("some later steps are lost, as {cause}"));
        history.notes.extend(lost.map(printable));
        Ok(history)
    }

    /// Makes a step of what leads from one sight of the files to the next, unless that is no change. `state` has
    /// the bases, and `step` the causes.
    fn record(
        &mut self,
        (last, seen): (&Trees, &Trees),
        (state, scope): (&State, &mut Scope),
        draft: &Draft,
        mut step: Step,
    ) -> io::Result<Option<Step>> {
        let before = self.newest();
        let mut after = self.newest();
        let mut too_large = Vec::new();
        let mut has_changed = false;
        for part in Part::ALL {
            for found in last[part].compare(&seen[part]) {
                let path = &*found.path;
                let new = found.new.filter(|node| scope.takes(part, path, node));
                let old = before.files[part].get(path).filter(|node| scope.takes(part, path, node));
                if new.and_then(Node::as_file).is_some_and(|file| !file.is_kept()) {
                    too_large.push(found.path);
                } else if differ(path, old, new)
                    && !is_refreshed_index(state, (part, path), old, new)
                {
                    after.files[part].put(path, new.cloned());
                    has_changed = true;
                }
            }
        }
        if !has_changed && too_large.is_empty() {
            return Ok(None);
        }
        let bases = Some([state.base.names(), state.merge_base.names()]);
        if bases != self.bases {
            after.base = state.base.trees();
            after.merge_base = state.merge_base.trees();
        }
        step.step = self.series.last_number() + 1;
        step.first = step.step;
        step.files = describe::list(&before.files, &after.files);
        if !too_large.is_empty() {
            step.notes.push(format!("too large to keep: {}", first_few(&too_large)));
        }
        self.series.append(draft, &after.side_by_side(), serde_json::to_string(&step)?)?;
        self.bases = bases;
        Ok(Some(step))
    }

    /// Makes a step of all that a state has and the newest step lacks.
    fn record_state(
        &mut self,
        state: &State,
        scope: &mut Scope,
        step: Step,
    ) -> io::Result<Option<Step>> {
        let draft = self.series.draft();
        let sights = (&self.newest().files, &state.current.trees());
        let recorded = self.record(sights, (state, scope), &draft, step);
        self.series.tidy(draft);
        recorded
    }

    /// Makes the step that the last sandbox has left for later. `otherwise` is the cause if it has named none.
    fn catch_up(&mut self, state: &State, scope: &mut Scope, otherwise: &str) -> io::Result<()> {
        // A power cut may have damaged the note, and then only the cause is unknown.
        let note = self.work.as_ref().and_then(|work| PENDING.read::<String>(work.path()).ok()?);
        let pending = note.as_ref().and_then(|note| serde_json::from_str(note).ok());
        let unknown = || Step::caused_by(vec![Cause::new(CauseKind::Other, otherwise)]);
        self.record_state(state, scope, pending.unwrap_or_else(unknown))?;
        self.work.as_ref().map_or(Ok(()), |work| work.remove_part(PENDING.name))
    }

    /// Merges the oldest steps, if old versions take more than the budget.
    fn keep_within(&mut self, budget: u64) -> io::Result<()> {
        const MOST_DETAILS: usize = 200;
        let Some(last) = self.series.overflow(budget, MOST_STEPS) else { return Ok(()) };
        let mut merged = self.step(last)?;
        let older = self.series.numbers().into_iter().rev().filter(|number| *number < last);
        let mut hosts: HashSet<String> = merged.hosts.iter().cloned().collect();
        for number in older {
            let step = self.step(number)?;
            merged.causes.splice(
                ..0,
                step.causes.into_iter().take(MOST_DETAILS.saturating_sub(merged.causes.len())),
            );
            merged.records.splice(
                ..0,
                step.records.into_iter().take(MOST_DETAILS.saturating_sub(merged.records.len())),
            );
            merged.hosts.extend(step.hosts.into_iter().filter(|host| hosts.insert(host.clone())));
        }
        merged.first = 1;
        merged.files = describe::list(&self.before(0).files, &self.before(last + 1).files);
        self.series.merge_up_to(last, serde_json::to_string(&merged)?)
    }

    fn note_rewound(&self) -> io::Result<()> {
        self.work
            .as_ref()
            .map_or(Ok(()), |work| File::create(directory_of(work).join(REWOUND)).map(drop))
    }
}

/// A version that is damaged equals no other, so that it cannot keep later steps from being made.
fn differ(path: &Path, old: Option<&Node>, new: Option<&Node>) -> bool {
    !are_alike(path, old, new).unwrap_or(false)
}

/// Every `git status` may rewrite the index, which is no step.
fn is_refreshed_index(
    state: &State,
    (part, path): (Part, &Path),
    old: Option<&Node>,
    new: Option<&Node>,
) -> bool {
    let (Some(Node::File(old)), Some(Node::File(new))) = (old, new) else { return false };
    let mut repositories = state.origin.repositories.iter();
    let is_index =
        index::is_index(path) || repositories.any(|it| it.part == part && it.index_path() == path);
    if !is_index || old.size.max(new.size) > index::LARGEST {
        return false;
    }
    let [old, new] =
        [old, new].map(|file| file.read(path).ok().map(|it| index::staged_digest(&it)));
    old.is_some() && old == new
}
