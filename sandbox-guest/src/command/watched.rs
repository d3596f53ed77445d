//! The commands whose programs the host decides on, so that it can be told when to forget one.

use std::collections::{BTreeMap, BTreeSet};

/// Looking for a command's processes means reading `/proc`, so it is done once for this many commands.
const COMMANDS_PER_SWEEP: usize = 64;

#[derive(Default)]
pub(crate) struct WatchedCommands {
    /// For each stream, whether the last sweep found none of its processes.
    was_missed: BTreeMap<u32, bool>,
    added_since_sweep: usize,
}

impl WatchedCommands {
    /// Returns whether a sweep is due.
    pub(super) fn add(&mut self, stream: u32) -> bool {
        self.was_missed.insert(stream, false);
        self.added_since_sweep += 1;
        self.added_since_sweep >= COMMANDS_PER_SWEEP
    }

    pub(super) fn contains(&self, stream: u32) -> bool {
        self.was_missed.contains_key(&stream)
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::default();
    }

    /// Forgets and returns the commands that two sweeps in a row have not found alive. One sweep alone
    /// can miss a process that is forking.
    pub(super) fn sweep(&mut self, alive: &BTreeSet<u32>) -> Vec<u32> {
        self.added_since_sweep = 0;
        let mut finished = Vec::new();
        self.was_missed.retain(|stream, was_missed| {
            let is_missed = !alive.contains(stream);
            let is_finished = is_missed && *was_missed;
            *was_missed = is_missed;
            if is_finished {
                finished.push(*stream);
            }
            !is_finished
        });
        finished
    }
}
