//! Keeps the host's file I/O off the caller's runtime threads.

use std::io;

use cofferdam_core::{Error, Result, WorkProgress, WorkStage};
use tokio::sync::watch;

/// Runs `work` on a thread where it may block. It finishes even if the caller stops waiting.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Other(error.into()))?
}

/// Works like [`run_blocking`], but the job is cancelled if the caller stops waiting.
pub async fn run_cancellable<T: Send + 'static>(
    progress: &WorkProgress,
    work: impl FnOnce(&Job) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (_waiting, caller) = watch::channel(());
    let job = Job { progress: progress.clone(), caller: Some(caller), can_be_cancelled: true };
    run_blocking(move || work(&job)).await
}

/// One blocking piece of work, which reports its progress and can be cancelled.
#[derive(Debug, Clone, Default)]
pub struct Job {
    progress: WorkProgress,
    /// Closed when the caller has stopped waiting.
    caller: Option<watch::Receiver<()>>,
    can_be_cancelled: bool,
}

impl Job {
    /// A job that goes on when its caller stops waiting, and that only `progress` can cancel.
    pub(crate) fn new(progress: &WorkProgress) -> Self {
        Self { progress: progress.clone(), caller: None, can_be_cancelled: true }
    }

    /// A job that nothing cancels.
    pub(crate) fn uncancellable(progress: &WorkProgress) -> Self {
        Self { progress: progress.clone(), caller: None, can_be_cancelled: false }
    }

    pub(crate) fn begin(&self, stage: WorkStage) {
        self.progress.begin(stage);
    }

    /// Fails if the job has been cancelled.
    pub fn check(&self) -> io::Result<()> {
        let is_abandoned = self.caller.as_ref().is_some_and(|caller| caller.has_changed().is_err());
        if is_abandoned || (self.can_be_cancelled && self.progress.is_cancelled()) {
            // `ErrorKind::Interrupted` would make the standard library try again.
            return Err(io::Error::other("it was cancelled"));
        }
        Ok(())
    }

    /// Counts one file, and fails if the job has been cancelled.
    pub fn count_file(&self) -> io::Result<()> {
        self.progress.count_file();
        self.check()
    }

    /// Returns when the caller has stopped waiting, if it ever does.
    pub async fn abandoned(&self) {
        match self.caller.clone() {
            // Nothing is ever sent, so this returns only when the channel closes.
            Some(mut caller) => drop(caller.changed().await),
            None => std::future::pending().await,
        }
    }
}
