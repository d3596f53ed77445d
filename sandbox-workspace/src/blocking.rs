//! Keeps the host's file I/O off the caller's runtime threads.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::thread;
use std::time::Duration;

pub(crate) use cofferdam_leftovers::Lock;
use cofferdam_runtime::{Error, Result, WorkProgress, WorkStage};
use sha2::digest::{Digest, Output};
use tokio::sync::watch;

/// Runs `work` on a thread where it may block. It finishes even if the caller stops waiting.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::other)?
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

    /// Hashes all of some content, unless the job is cancelled.
    pub fn hash<D: Digest>(&self, mut hasher: D, mut content: impl Read) -> io::Result<Output<D>> {
        let mut buffer = [0; 32 << 10];
        while let count @ 1.. = content.read(&mut buffer)? {
            self.check()?;
            hasher.update(&buffer[..count]);
        }
        Ok(hasher.finalize())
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

/// How long to wait before asking for a lock again.
pub(crate) const LOCK_PAUSE: Duration = Duration::from_millis(5);

/// Not every network file system can lock a directory. There this returns at once.
pub(crate) fn wait_for_lock(file: File, job: &Job) -> io::Result<Lock> {
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        job.check()?;
        std::thread::sleep(LOCK_PAUSE);
    }
    Ok(Lock(file))
}

/// Runs `work` on this thread and on others, `wanted` in all as far as there are processors for them.
pub(crate) fn in_threads<T: Send>(
    wanted: usize,
    work: impl Fn() -> io::Result<T> + Sync,
) -> io::Result<Vec<T>> {
    const MOST_THREADS: usize = 8;
    if wanted <= 1 {
        // Counting the processors reads the control group's files, which a small job need not wait for.
        return Ok(vec![work()?]);
    }
    let processors = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        // A thread that cannot be started leaves more work for the others.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, &work).ok();
        let helpers: Vec<_> =
            (1..wanted.min(processors).min(MOST_THREADS)).filter_map(spawn).collect();
        let own = work();
        let others = helpers
            .into_iter()
            .map(|it| it.join().map_err(|_| io::Error::other("a thread failed"))?);
        [own].into_iter().chain(others).collect()
    })
}
