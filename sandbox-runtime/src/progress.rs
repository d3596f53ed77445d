//! Watching and cancelling the slow steps of handling a sandbox's work.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// A step that can take long when there are many changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WorkStage {
    /// Finding and copying what has changed.
    Collecting,
    /// Making the work durable in a store.
    Saving,
    /// Writing a patch.
    Patching,
    /// Writing changes into a directory, or undoing that.
    Applying,
    /// Copying the user's directory, so that later changes there stay out of the sandbox's sight.
    Freezing,
    /// Bringing the directory's newer files and commits into a sandbox.
    Syncing,
}

impl fmt::Display for WorkStage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Collecting => "collecting the changes",
            Self::Saving => "saving the work",
            Self::Patching => "writing the patch",
            Self::Applying => "applying",
            Self::Freezing => "copying the directory",
            Self::Syncing => "syncing",
        })
    }
}

/// A handle for watching and cancelling those steps from another task. Clones share one state.
#[derive(Debug, Clone, Default)]
pub struct WorkProgress(Arc<ProgressState>);

#[derive(Debug, Default)]
struct ProgressState {
    stage: Mutex<Option<WorkStage>>,
    files: AtomicU64,
    is_cancelled: AtomicBool,
}

impl WorkProgress {
    /// A handle on which nothing has begun.
    pub fn new() -> Self {
        Self::default()
    }

    /// The step that began last.
    pub fn stage(&self) -> Option<WorkStage> {
        *self.0.stage.lock()
    }

    /// How many files that step has handled so far.
    pub fn files(&self) -> u64 {
        self.0.files.load(Relaxed)
    }

    /// Makes the running step and all later ones fail soon. An apply first undoes what it has done,
    /// and a patch leaves no file. Saving is never cancelled.
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Relaxed);
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Relaxed)
    }

    /// Begins a step. This is for backends.
    pub fn begin(&self, stage: WorkStage) {
        *self.0.stage.lock() = Some(stage);
        self.0.files.store(0, Relaxed);
    }

    /// Counts one more file. This is for backends.
    pub fn count_file(&self) {
        self.0.files.fetch_add(1, Relaxed);
    }
}
