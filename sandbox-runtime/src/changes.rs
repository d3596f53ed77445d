//! A sandbox's changes at one moment, to show, save or apply.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::{Applied, ApplyOptions, Change, Gate, LineCounts, RefChange, Result};

/// The content behind [`Changes`]. Each method takes only the changes that the options select.
#[async_trait]
pub trait ChangeStore: Any + Send + Sync {
    /// Writes the patch to a stream.
    async fn write_patch(&self, out: Box<dyn Write + Send>, options: &ApplyOptions) -> Result<()>;

    /// Writes the patch to a file, which gets its name only when it is whole.
    async fn save_patch(&self, file: &Path, options: &ApplyOptions) -> Result<()>;

    /// Writes each new commit with its own patch.
    async fn write_commits(&self, out: Box<dyn Write + Send>) -> Result<()>;

    /// The lines added and removed in each text file.
    async fn line_counts(&self, options: &ApplyOptions) -> Result<BTreeMap<PathBuf, LineCounts>>;

    /// The SHA-256 of each changed file's new content, in hexadecimal, for the audit trail.
    async fn digests(&self) -> Result<BTreeMap<PathBuf, String>>;

    /// Applies all of the changes, or none.
    async fn apply(&self, directory: &Path, options: &ApplyOptions) -> Result<Applied>;
}

/// A copy of the changes at one moment. It stays usable after the sandbox is destroyed.
#[derive(Clone)]
pub struct Changes {
    pub(crate) all: Arc<[Change]>,
    pub(crate) refs: Arc<[RefChange]>,
    notes: Vec<String>,
    selection: ApplyOptions,
    pub(crate) store: Arc<dyn ChangeStore>,
    /// What an apply must pass.
    pub(crate) gate: Option<Gate>,
}

impl Changes {
    /// The list, sorted by path, and the store that holds the content. This is for backends.
    pub fn new(changes: Vec<Change>, store: Arc<dyn ChangeStore>) -> Self {
        Self {
            all: changes.into(),
            refs: Arc::default(),
            notes: Vec::new(),
            selection: ApplyOptions::new(),
            store,
            gate: None,
        }
    }

    /// Adds the branches and tags that have changed. This is for backends.
    #[must_use]
    pub fn with_refs(self, refs: Vec<RefChange>) -> Self {
        Self { refs: refs.into(), ..self }
    }

    /// Adds what else the user should know. This is for backends.
    #[must_use]
    pub fn with_notes(mut self, notes: Vec<String>) -> Self {
        self.notes.extend(notes);
        self
    }

    /// The store that holds the content. This is for backends.
    pub fn store(&self) -> &Arc<dyn ChangeStore> {
        &self.store
    }

    /// What else the user should know, such as why a repository's commits are left out. Each is one
    /// sentence that is safe to print.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The branches and tags that have changed, with their new commits.
    pub fn refs(&self) -> &[RefChange] {
        &self.refs
    }

    /// Every change, withheld or not, sorted by path.
    pub fn all(&self) -> &[Change] {
        &self.all
    }

    /// The changes that an apply can make, sorted by path. It makes those to ignored files only if asked to.
    pub fn iter(&self) -> impl Iterator<Item = &Change> {
        self.all.iter().filter(|change| change.withheld.is_none())
    }

    /// The changes that an apply leaves out.
    pub fn withheld(&self) -> impl Iterator<Item = &Change> {
        self.all.iter().filter(|change| change.withheld.is_some())
    }

    /// Whether there is no change that an apply can make.
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// The same changes, of which a patch, the counts of lines and [`apply_to`](Self::apply_to) take those
    /// that these options select.
    #[must_use]
    pub fn select(&self, options: &ApplyOptions) -> Self {
        Self { selection: options.clone(), ..self.clone() }
    }

    /// The changes as a patch for `git apply`. A patch cannot hold commits or empty directories.
    pub async fn patch(&self) -> Result<Vec<u8>> {
        let buffer = SharedBuffer::default();
        self.write_patch(buffer.clone()).await?;
        Ok(std::mem::take(&mut buffer.0.lock()))
    }

    /// Writes the patch to a stream, without holding all of it in memory.
    pub async fn write_patch(&self, out: impl Write + Send + 'static) -> Result<()> {
        self.store.write_patch(Box::new(out), &self.selection).await
    }

    /// Writes the patch to a file, which gets its name only when it is whole.
    pub async fn save_patch(&self, file: impl AsRef<Path>) -> Result<()> {
        self.store.save_patch(file.as_ref(), &self.selection).await
    }

    /// Writes each new commit with its own patch, as `git log --patch` does. A commit can hold what no
    /// changed file has.
    pub async fn write_commits(&self, out: impl Write + Send + 'static) -> Result<()> {
        self.store.write_commits(Box::new(out)).await
    }

    /// How many lines are added and how many are removed, for each text file.
    pub async fn line_counts(&self) -> Result<BTreeMap<PathBuf, LineCounts>> {
        self.store.line_counts(&self.selection).await
    }

    /// Works like [`apply`](Self::apply), with the default options or the [selected](Self::select) ones.
    pub async fn apply_to(&self, directory: impl AsRef<Path>) -> Result<()> {
        self.apply(directory, &self.selection).await.map(drop)
    }

    /// Makes all of the chosen changes in a host directory, or none, and reports what was merged and where
    /// commits went.
    ///
    /// If the host has changed the same lines, this fails with [`Error::Conflict`](crate::Error::Conflict).
    /// Once begun, it finishes even if the future is dropped.
    pub async fn apply(
        &self,
        directory: impl AsRef<Path>,
        options: &ApplyOptions,
    ) -> Result<Applied> {
        match &self.gate {
            Some(gate) => gate.apply(self, directory.as_ref(), options.clone()).await,
            None => self.store.apply(directory.as_ref(), options).await,
        }
    }
}

impl fmt::Debug for Changes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.all.iter()).finish()
    }
}

#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl Write for SharedBuffer {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.lock().write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
