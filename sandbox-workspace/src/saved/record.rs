//! The files that describe a piece of saved work.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use cofferdam_layers::format::Format;
use cofferdam_layers::{Node, Timestamp};
use cofferdam_runtime::backend::Spec;
use serde::{Deserialize, Serialize};

use crate::changes::Changeset;
use crate::state::{Origin, StackNames, State, UserDirectory};

pub(crate) const RECORD: Format = Format { name: "record", version: 2 };
pub(crate) const SUMMARY: Format = Format { name: "summary", version: 1 };
pub(super) const STATE: Format = Format { name: "state", version: 1 };
/// Beside the record of an apply, the merge base that an undo goes back to.
pub(super) const MERGE_BASE: Format = Format { name: "merge-base", version: 1 };

/// Whose work it is. No reader looks at work that has none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) agent: String,
    pub(crate) task: String,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) started: Timestamp,
    pub(crate) directory: Option<UserDirectory>,
    pub(crate) disk_limit: u64,
    /// Whether it stays even if it has no change, so that a sandbox can go on from it.
    pub(crate) is_kept_unchanged: bool,
}

impl Record {
    /// The record of work that begins now.
    pub(super) fn of(spec: &Spec, state: &State) -> Self {
        Self {
            agent: spec.identity().agent().into(),
            task: spec.identity().task().into(),
            labels: spec.work_labels(),
            started: Timestamp::now(),
            directory: state.origin.directory.clone(),
            disk_limit: spec.limits().disk().as_u64(),
            is_kept_unchanged: false,
        }
    }
}

/// A state, with its layers by name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredState {
    pub(super) origin: Origin,
    pub(super) base: StackNames,
    pub(super) merge_base: StackNames,
    /// While a run has layers, this is what lies beneath those.
    pub(super) current: StackNames,
    /// When `current` was taken from the sandbox.
    pub(super) saved: Timestamp,
    /// Whether the sandbox may have done more after that.
    pub(super) is_checkpoint: bool,
    /// The last run whose writes are in `current`.
    pub(super) settled_run: String,
}

/// What a listing shows, so that it need not compare the state. It is made again if it is missing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) saved: Timestamp,
    pub(crate) is_checkpoint: bool,
    /// Whether all but the ignored and the withheld changes have been applied.
    pub(crate) is_applied: bool,
    pub(crate) files: u64,
    pub(crate) ignored_files: u64,
    pub(crate) commits: u64,
    pub(crate) bytes: u64,
    pub(crate) ignored_bytes: u64,
}

impl Summary {
    pub(crate) fn of(changeset: &Changeset) -> Self {
        let mut summary = Self { saved: Timestamp::now(), ..Self::default() };
        let changes = changeset.repositories.iter().map(|commits| &commits.change);
        let repositories: HashSet<PathBuf> =
            changes.clone().map(|change| change.dot_git()).collect();
        for change in changeset.list().iter().filter(|change| !repositories.contains(&change.path))
        {
            if change.is_ignored { summary.ignored_files += 1 } else { summary.files += 1 }
        }
        for difference in &changeset.differences {
            let bytes = difference.new.as_ref().and_then(Node::as_file).map_or(0, |file| file.size);
            summary.bytes = summary.bytes.saturating_add(bytes);
            if difference.is_ignored {
                summary.ignored_bytes = summary.ignored_bytes.saturating_add(bytes);
            }
        }
        let commits = changes.flat_map(|change| &change.refs).flat_map(|update| &update.commits);
        summary.commits = commits.map(|(id, _)| id).collect::<HashSet<_>>().len() as u64;
        summary
    }
}
