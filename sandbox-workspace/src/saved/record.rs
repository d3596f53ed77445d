//! What describes a piece of saved work, apart from its changes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::changes::changeset::Manifest;
use crate::format::StoredPath;
use crate::scan::Listing;

/// Written before the sandbox starts, and never changed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) agent: String,
    pub(crate) task: String,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) started: Timestamp,
    /// The user's directory that the work is for, with its inode.
    pub(crate) directory: Option<(StoredPath, u64)>,
    /// A clone that the sandbox started on, which is removed once the work is sealed.
    pub(crate) clone: Option<StoredPath>,
    pub(crate) disk_limit: u64,
    /// The list is empty if the work is saved by checkpoints.
    pub(crate) layers: Vec<LayerPlan>,
}

/// A host directory that receives a sandbox's writes, and so can be read after any crash.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LayerPlan {
    /// Where it is while the sandbox runs.
    #[serde(with = "crate::format::path")]
    pub source: PathBuf,
    /// What it holds.
    pub kind: LayerKind,
    /// Whether it is of the linked git directory, and not of the workspace.
    pub is_linked_git: bool,
}

/// What a [`LayerPlan`] holds.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LayerKind {
    /// An overlay's upper layer, which holds all changes and nothing else.
    Upper,
    /// A whole copy, of which most is unchanged. Only the changes go into the store.
    Copy,
}

impl LayerPlan {
    /// The layer's name in the directory of the saved work.
    pub(crate) fn name(&self) -> &'static str {
        if self.is_linked_git { "git-layer" } else { "layer" }
    }

    pub(crate) fn copy_file(&self) -> &'static str {
        if self.is_linked_git { "git-copy" } else { "copy" }
    }
}

/// A copy as it was before any command ran.
#[derive(Serialize, Deserialize)]
pub(crate) struct FreshCopy<L = Listing> {
    pub(crate) finished: Timestamp,
    pub(crate) listing: L,
}

/// The sealed changes. `M` is a reference when it is written.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sealed<M = Manifest> {
    /// Names the file with the content.
    pub(crate) spool_number: u64,
    pub(crate) manifest: M,
}

/// What a listing shows, so that it need not read the changes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) saved: Timestamp,
    /// Whether the sandbox may have done more after this was saved.
    pub(crate) is_checkpoint: bool,
    /// Whether all but the ignored and the withheld changes have been applied.
    pub(crate) is_applied: bool,
    pub(crate) files: u64,
    pub(crate) ignored_files: u64,
    pub(crate) commits: u64,
    pub(crate) bytes: u64,
    pub(crate) ignored_bytes: u64,
}
