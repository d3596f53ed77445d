//! Works out the files that a rewind, a revert or a fork is to have. It writes nothing to the work.

use std::io;

use cofferdam_layers::{LayerStore, Node};
use cofferdam_runtime::{Cause, CauseKind, Change, Error, Result};

use super::describe::git_around;
use super::{Scope, Timeline, cannot_read, differ};
use crate::changes::edit;
use crate::changes::merge::merge_into;
use crate::git::control::within_git;
use crate::snapshot::merge_base_after_restore;
use crate::state::{Part, Parts, Stacks, State, Trees};

/// A way back.
#[derive(Debug, Clone, Copy)]
pub enum Travel {
    /// To the files of this step.
    Rewind(u64),
    /// To the present files, without what this step has changed.
    Revert(u64),
}

impl Travel {
    /// What the step that it makes is caused by.
    pub fn cause(self) -> Cause {
        match self {
            Self::Rewind(step) => Cause::new(CauseKind::Rewind, format!("rewind to step {step}")),
            Self::Revert(step) => Cause::new(CauseKind::Revert, format!("revert step {step}")),
        }
    }
}

pub(super) struct Destination {
    /// The state to be, whose stacks are only trees.
    pub(super) state: State,
    pub(super) notes: Vec<String>,
}

impl Timeline {
    /// `now` must have the files of the newest step, beside all that steps leave out. That stays as it is.
    pub(super) fn plan(
        &self,
        travel: Travel,
        now: &State,
        scope: &mut Scope,
    ) -> Result<Destination> {
        let newest = self.newest().files;
        match travel {
            Travel::Rewind(step) => self.plan_return(step, (&newest, now), scope),
            Travel::Revert(step) => {
                let mut notes = Vec::new();
                let current = lay((&newest, &self.without(step, &mut notes)?), now, scope)?;
                Ok(Destination { state: State { current, ..now.clone() }, notes })
            }
        }
    }

    /// Works like a rewind, from a state that has all of its content and may be older or newer than the steps.
    pub(super) fn plan_fork(
        &self,
        step: u64,
        now: &State,
        scope: &mut Scope,
    ) -> Result<Destination> {
        self.plan_return(step, (&now.current.trees(), now), scope)
    }

    fn plan_return(
        &self,
        step: u64,
        (files, now): (&Trees, &State),
        scope: &mut Scope,
    ) -> Result<Destination> {
        let then = self.at(step)?;
        let mut state = State {
            origin: now.origin.clone(),
            base: Stacks::unstacked(then.base),
            merge_base: Stacks::unstacked(then.merge_base),
            current: lay((files, &then.files), now, scope)?,
        };
        state.merge_base = merge_base_after_restore(now, &state).map_err(cannot_read)?;
        Ok(Destination { state, notes: Vec::new() })
    }

    /// The newest files, without what one step has changed in the work tree.
    fn without(&self, number: u64, notes: &mut Vec<String>) -> Result<Trees> {
        let [before, after] = self.around(number)?;
        let step = self.step(number).map_err(cannot_read)?;
        let refuse = |reason: &str| Err(Error::invalid("step", format!("step {number} {reason}")));
        let mut changes = after[Part::Workspace].compare(&before[Part::Workspace]);
        changes.retain(|found| git_around(&found.path).is_none());
        // A rewind or a restore across a sync carries the user's work in or out too.
        let [old_base, new_base] = [number, number + 1].map(|step| self.before(step).base);
        let moves_the_base = |file: &Change| {
            let [old, new] =
                [&old_base, &new_base].map(|base| base[Part::Workspace].get(&file.path));
            differ(&file.path, old, new)
        };
        let has_kind =
            |kinds: &[CauseKind]| step.causes.iter().any(|cause| kinds.contains(&cause.kind));
        let goes_across_a_sync = has_kind(&[CauseKind::Rewind, CauseKind::Other])
            && step.files.iter().any(moves_the_base);
        if has_kind(&[CauseKind::Sync]) || goes_across_a_sync {
            return refuse(
                "carries the user's own work, which an apply would then take back; rewind instead",
            );
        }
        if step.files.iter().all(|file| git_around(&file.path).is_some()) {
            return refuse(
                "has changed only git's own files, which a revert leaves alone; rewind instead",
            );
        }
        if step.files.iter().any(|file| git_around(&file.path).is_some()) {
            notes.push(format!(
                "what step {number} has done in .git stays; only a rewind takes that back"
            ));
        }
        let mut files = self.newest().files;
        let merged = merge_into(&mut files[Part::Workspace], changes).map_err(cannot_read)?;
        if !merged.conflicts.is_empty() {
            return Err(Error::RevertConflict { paths: merged.conflicts });
        }
        Ok(files)
    }
}

/// The files of a state, with the edits that lead from one step's files to another's.
fn lay((from, to): (&Trees, &Trees), now: &State, scope: &mut Scope) -> Result<Stacks> {
    let mut seen = now.current.trees();
    for part in Part::ALL {
        let mut edits = Vec::new();
        for found in from[part].compare(&to[part]) {
            let path = &*found.path;
            let [old, new] =
                [found.old, found.new].map(|it| it.filter(|node| scope.takes(part, path, node)));
            let named = |error| Error::io("bring back", path, error);
            if !differ(path, old, new) {
                continue;
            }
            if old.is_some() && seen[part].file(path).is_some_and(|file| !file.is_kept()) {
                return Err(named(io::Error::other(
                    "no step has its content, so it would be lost; move it away",
                )));
            }
            // A step that is damaged must be found out before anything is written.
            new.and_then(Node::as_file).map(|file| file.open(path)).transpose().map_err(named)?;
            edits.push((found.path.clone(), new));
        }
        edit(&mut seen[part], edits.iter().map(|(path, node)| (&**path, *node)));
    }
    Ok(Stacks::unstacked(seen))
}

impl Destination {
    /// The same state in layers on top of those of `now`. Each file that differs gets the present time, so that
    /// build tools notice it.
    pub(super) fn stacked_on(&self, now: &State, layers: &LayerStore) -> io::Result<State> {
        let mut state = now.clone();
        state.take_bases_of(&self.state, layers)?;
        state.current = Parts::try_new(|part| {
            let draft = layers.draft();
            let wanted = self.state.current[part].tree();
            let mut renewed = wanted.clone();
            for found in now.current[part].tree().compare(wanted) {
                let is_in_work_tree = part == Part::Workspace && within_git(&found.path).is_none();
                if let (Some(Node::File(file)), true) = (found.new, is_in_work_tree) {
                    let copy = draft.add(&found.path, file.mode, file.open(&found.path)?)?;
                    renewed.put(&found.path, Some(Node::File(copy)));
                }
            }
            layers.compact(draft.publish(&now.current[part], &renewed)?, 0)
        })?;
        Ok(state)
    }
}
