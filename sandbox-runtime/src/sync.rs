//! Bringing the user's newer files and commits into a sandbox.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Sandbox};

/// The shortest pause between two looks at the directory.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
/// What is in a sync's way may be resolved inside the sandbox, where no look at the directory sees it.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// What a sync brings in.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SyncOptions {
    includes_ignored: bool,
}

impl SyncOptions {
    /// The commits, and all files but those that git ignores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to bring the files that git ignores too. Each side builds its own, so by default they
    /// stay apart. Where both sides have changed one, the sandbox's stays.
    #[must_use]
    pub fn include_ignored(self, include: bool) -> Self {
        Self { includes_ignored: include }
    }

    /// Whether ignored files are brought. This is for backends.
    pub fn includes_ignored(&self) -> bool {
        self.includes_ignored
    }
}

/// What a sync has brought into a sandbox.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Synced {
    /// The files that were written or removed, relative to the workspace.
    #[serde(with = "crate::encoding")]
    pub files: Vec<PathBuf>,
    /// Those of them that now hold the edits of both sides.
    #[serde(with = "crate::encoding")]
    pub merged: Vec<PathBuf>,
    /// The branches that have moved. Each is safe to print.
    pub branches: Vec<String>,
    /// What the user should know, such as a branch that both sides have moved. Each is one sentence
    /// that is safe to print.
    pub notes: Vec<String>,
}

impl Synced {
    /// Whether there was nothing to bring.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl dyn Sandbox + '_ {
    /// Syncs whenever the directory changes, until the sandbox ends.
    ///
    /// `report` hears of each sync that brought something, and once of each [conflict](Error::SyncConflict)
    /// or [unfinished merge](Error::Unfinished). Those are tried again, and any other error ends the call.
    pub async fn keep_in_sync(
        &self,
        options: &SyncOptions,
        mut report: impl FnMut(Result<Synced>) + Send,
    ) -> Result<()> {
        let mut obstacle = None;
        loop {
            let began = Instant::now();
            let needs_sync = if obstacle.is_some() { Ok(true) } else { self.needs_sync().await };
            // Looking at a large directory must not keep a processor busy.
            let mut pause = SHORTEST_PAUSE.max(began.elapsed() * 4);
            let synced = match needs_sync {
                Ok(true) => self.sync(options).await,
                other => other.map(|_| Synced::default()),
            };
            let last_obstacle = obstacle.take();
            match synced {
                Ok(synced) if synced.is_empty() => {}
                Ok(synced) => report(Ok(synced)),
                Err(error @ (Error::SyncConflict { .. } | Error::Unfinished(_))) => {
                    obstacle = Some(error.to_string());
                    pause = RETRY_PAUSE.max(began.elapsed() * 4);
                    if obstacle != last_obstacle {
                        report(Err(error));
                    }
                }
                Err(Error::Ended(_) | Error::Expired) => return Ok(()),
                Err(error) => return Err(error),
            }
            if tokio::time::timeout(pause, self.ended()).await.is_ok() {
                return Ok(());
            }
        }
    }
}
