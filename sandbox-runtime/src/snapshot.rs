//! A workspace at one moment.

use std::any::Any;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use crate::{Result, Workspace};

/// A workspace at one moment: what it started from, and all that the sandbox had done to it.
///
/// It stays usable after the sandbox is destroyed. [`Sandbox::restore`](crate::Sandbox::restore) goes
/// back to it, and [`Workspace::from_snapshot`] starts a new sandbox from it, on any backend. It has
/// no hidden file, process or credential, and nothing from outside the workspace unless
/// [that was asked for](crate::Copying::include_environment).
///
/// Nothing that the user does in the host directory afterwards changes it.
#[derive(Clone)]
pub struct Snapshot {
    pub(crate) base: Box<Workspace>,
    pub(crate) store: Arc<dyn SnapshotStore>,
    left_out: Vec<PathBuf>,
}

impl Snapshot {
    /// The workspace to start from, and the store that has what was done to it. This is for
    /// backends.
    pub fn new(base: Workspace, store: Arc<dyn SnapshotStore>) -> Self {
        Self { base: Box::new(base), store, left_out: Vec::new() }
    }

    /// Names the files that were left out of its environment. This is for backends.
    #[must_use]
    pub fn with_left_out(self, left_out: Vec<PathBuf>) -> Self {
        Self { left_out, ..self }
    }

    /// The files of the home and the system layer that were left out when it was taken, because they
    /// hold a secret, a placeholder or the gateway's certificate.
    pub fn left_out(&self) -> &[PathBuf] {
        &self.left_out
    }

    /// The store that holds the snapshot's content. This is for backends.
    pub fn store(&self) -> &Arc<dyn SnapshotStore> {
        &self.store
    }

    /// Writes all of it to a file, which `cofferdam::storage::open_snapshot` reads on any machine.
    pub async fn save(&self, file: impl AsRef<Path>) -> Result<()> {
        self.store.save(file.as_ref()).await
    }

    /// What a sandbox that starts from it should know.
    pub(crate) fn note_on_left_out(&self) -> Option<String> {
        const MOST_SHOWN: usize = 10;
        let paths = crate::text::command_line(self.left_out.iter().take(MOST_SHOWN));
        (!paths.is_empty())
            .then(|| format!("files that hold a secret were not taken along, such as {paths}"))
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Snapshot").field("base", self.base.source()).finish_non_exhaustive()
    }
}

/// The content behind a [`Snapshot`].
#[async_trait]
pub trait SnapshotStore: Any + Send + Sync {
    /// Writes it to a file.
    async fn save(&self, file: &Path) -> Result<()>;
    /// A copy that a new sandbox can start from, if the content is in another process.
    async fn download(&self) -> Result<Option<Snapshot>> {
        Ok(None)
    }
}
