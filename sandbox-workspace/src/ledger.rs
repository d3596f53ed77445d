//! Holds the state of one piece of work: in its store if it is saved, and else in memory. A live
//! sandbox reads it anew each time, so that it learns of an undo by another process.

use std::io;
use std::sync::Arc;

use cofferdam_layers::LayerStore;
use parking_lot::Mutex;

use crate::apply::Delivery;
use crate::changes::{Basis, edit};
use crate::git::view::View;
use crate::private::temporary_layers;
use crate::saved::{WorkDirectory, layers_in};
use crate::state::{Part, State, Trees};

#[derive(Debug, Clone)]
pub(crate) enum Ledger {
    Memory(Arc<Mutex<State>>),
    Stored(WorkDirectory),
}

impl Ledger {
    pub(crate) fn in_memory(state: State) -> Self {
        Self::Memory(Arc::new(Mutex::new(state)))
    }

    /// Where the state's new layers go.
    pub(crate) fn layers(&self) -> io::Result<LayerStore> {
        match self {
            Self::Memory(_) => Ok(temporary_layers()),
            Self::Stored(work) => layers_in(work.store()),
        }
    }

    pub(crate) fn read(&self) -> io::Result<State> {
        match self {
            Self::Memory(state) => Ok(state.lock().clone()),
            Self::Stored(work) => work.read_state(),
        }
    }

    /// Changes the state, or else leaves it as it is. A stored one is on the disk when this returns.
    pub(crate) fn update(
        &self,
        change: impl FnOnce(&mut State, &LayerStore) -> io::Result<()>,
    ) -> io::Result<State> {
        let layers = self.layers()?;
        match self {
            Self::Stored(work) => work.update_state(|state| change(state, &layers)),
            Self::Memory(state) => {
                let mut state = state.lock();
                let mut changed = state.clone();
                change(&mut changed, &layers)?;
                *state = changed.clone();
                Ok(changed)
            }
        }
    }

    /// Moves the merge base to the sandbox's version of all that an apply has carried over. The merged
    /// version would make the user's own edits look like something that the sandbox has taken back.
    pub(crate) fn note_applied(&self, basis: &Basis, delivery: &Delivery<'_>) -> io::Result<()> {
        // Work that has been removed meanwhile has no merge base any more.
        if matches!(self, Self::Stored(work) if !work.exists()) {
            return Ok(());
        }
        let mut moved = basis.merge_base.clone();
        let files = delivery.files.iter().map(|found| (&*found.path, found.new.as_ref()));
        edit(&mut moved[Part::Workspace], files);
        for (commits, moves) in delivery.repositories.iter().filter(|(_, moves)| !moves.is_empty())
        {
            let holder = &mut moved[commits.quarantine.repository.part];
            let view = View::new(&commits.quarantine, holder)?;
            commits.quarantine.add_packs_to(holder)?;
            view.move_into(&moves.clone().for_merge_base(&commits.change.head_before), holder)?;
        }
        let move_merge_base = |state: &mut State, layers: &LayerStore| {
            if let Some(record) = &delivery.record {
                WorkDirectory::keep_merge_base_for_undo(record, &state.merge_base)?;
            }
            let trees =
                carry_over(&basis.state.merge_base.trees(), &moved, state.merge_base.trees());
            state.merge_base = state.merge_base.showing(&trees, layers)?;
            Ok(())
        };
        self.update(move_merge_base).map(drop)
    }
}

/// Makes in `trees` the edits that lead from one to the other. It may have had edits of its own.
pub(crate) fn carry_over(from: &Trees, to: &Trees, mut trees: Trees) -> Trees {
    for part in Part::ALL {
        let edits = from[part].compare(&to[part]);
        edit(&mut trees[part], edits.iter().map(|found| (&*found.path, found.new)));
    }
    trees
}
