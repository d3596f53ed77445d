//! What a sandbox has changed in its workspace.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::backend::ChangeStore;
use crate::text::printable;
use crate::{Applied, ApplyOptions, FileType, RefChange, Result};

/// How many lines a change adds to a text file, and how many it removes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LineCounts {
    /// The lines that only the new file has.
    pub added: u64,
    /// The lines that only the old file has.
    pub removed: u64,
}

impl LineCounts {
    /// This is for backends.
    pub fn new(added: u64, removed: u64) -> Self {
        Self { added, removed }
    }
}

/// What happened to a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// The path is new.
    Added,
    /// The path's content, mode or type differs.
    Modified,
    /// The path is gone.
    Deleted,
}

/// Why a change is left out of an apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Withheld {
    /// The file could make git run code on the host, as a hook or a configuration file can.
    /// [`ApplyOptions::include_git_control_files`] applies it.
    GitControlFile,
    /// The host has a file here that was hidden from the sandbox. It is never overwritten.
    HiddenOnHost,
    /// The file is a socket, pipe or device.
    SpecialFile,
    /// The directory has paths beneath it of more than 256 levels or 4095 bytes.
    TooDeep,
    /// Copying it out would take far more room than the sandbox's disk limit.
    TooLarge,
    /// The path is part of a repository that the host already had, and is no sound commit, branch
    /// or tag.
    Repository,
}

impl fmt::Display for Withheld {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::GitControlFile => "it could make git run code on the host",
            Self::HiddenOnHost => "the host's file was hidden from the sandbox",
            Self::SpecialFile => "it is a socket, pipe or device",
            Self::TooDeep => "what is beneath it is nested too deeply to be kept",
            Self::TooLarge => "it would take far more room than the disk limit",
            Self::Repository => "only sound commits, branches and tags are taken from a repository",
        })
    }
}

/// One changed path. A directory is listed only if nothing beneath it is.
///
/// A repository with new commits, or other staged files, is listed as one modified `.git` directory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// The path, relative to the workspace.
    #[serde(with = "crate::encoding")]
    pub path: PathBuf,
    /// What happened.
    pub kind: ChangeKind,
    /// What it is now or, if deleted, what it was.
    pub file_type: FileType,
    /// Why an apply leaves this change out, if it does.
    pub withheld: Option<Withheld>,
    /// Whether git does not track it, and ignores it by the rules that the host had at the start.
    pub is_ignored: bool,
}

impl Change {
    /// Describes one change. This is for backends.
    pub fn new(path: impl Into<PathBuf>, kind: ChangeKind, file_type: FileType) -> Self {
        Self { path: path.into(), kind, file_type, withheld: None, is_ignored: false }
    }
}

/// Shows the change as git does: `M src/main.rs`.
impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = match self.kind {
            ChangeKind::Added => 'A',
            ChangeKind::Modified => 'M',
            ChangeKind::Deleted => 'D',
        };
        let slash = if self.file_type == FileType::Directory { "/" } else { "" };
        write!(formatter, "{letter} {}{slash}", printable(&self.path))
    }
}

/// A copy of the changes at one moment. It stays usable after the sandbox is destroyed.
#[derive(Clone)]
pub struct Changes {
    pub(crate) all: Arc<[Change]>,
    pub(crate) refs: Arc<[RefChange]>,
    pub(crate) notes: Vec<String>,
    pub(crate) store: Arc<dyn ChangeStore>,
}

impl Changes {
    /// The list, sorted by path, and the store that holds the content. This is for backends.
    pub fn new(changes: Vec<Change>, store: Arc<dyn ChangeStore>) -> Self {
        Self { all: changes.into(), refs: Arc::default(), notes: Vec::new(), store }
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
    #[doc(hidden)]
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

    /// The changes that an apply makes, sorted by path.
    pub fn iter(&self) -> impl Iterator<Item = &Change> {
        self.all.iter().filter(|change| change.withheld.is_none())
    }

    /// The changes that an apply leaves out.
    pub fn withheld(&self) -> impl Iterator<Item = &Change> {
        self.all.iter().filter(|change| change.withheld.is_some())
    }

    /// Whether an apply would change nothing.
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// The changes as a patch for `git apply`. A patch cannot hold commits or empty directories.
    pub async fn patch(&self) -> Result<Vec<u8>> {
        self.store.patch().await
    }

    /// Writes the [`patch`](Self::patch) to a file, without holding all of it in memory.
    /// The file gets its name only when it is whole.
    pub async fn save_patch(&self, file: impl AsRef<Path>) -> Result<()> {
        self.store.save_patch(file.as_ref()).await
    }

    /// How many lines are added and how many are removed, for each selected text file.
    pub async fn line_counts(
        &self,
        options: &ApplyOptions,
    ) -> Result<BTreeMap<PathBuf, LineCounts>> {
        self.store.line_counts(options).await
    }

    /// Writes a patch of the changes that the options select.
    pub async fn write_patch(
        &self,
        out: impl std::io::Write + Send + 'static,
        options: &ApplyOptions,
    ) -> Result<()> {
        self.store.write_patch(Box::new(out), options).await
    }

    /// Works like [`save_patch`](Self::save_patch), for the changes that the options select.
    pub async fn save_patch_with(
        &self,
        file: impl AsRef<Path>,
        options: &ApplyOptions,
    ) -> Result<()> {
        self.store.save_selected_patch(file.as_ref(), options).await
    }

    /// Makes all of the changes in a host directory, or none.
    ///
    /// If the host has changed one of the same files, this fails with
    /// [`Error::Conflict`](crate::Error::Conflict). Once begun, it finishes even if the future is
    /// dropped.
    pub async fn apply_to(&self, directory: impl AsRef<Path>) -> Result<()> {
        self.apply_with(directory, &ApplyOptions::new()).await
    }

    /// Works like [`apply_to`](Self::apply_to), with options.
    pub async fn apply_with(
        &self,
        directory: impl AsRef<Path>,
        options: &ApplyOptions,
    ) -> Result<()> {
        self.apply(directory, options).await.map(drop)
    }

    /// Works like [`apply_with`](Self::apply_with), and reports what was merged and where commits
    /// went.
    pub async fn apply(
        &self,
        directory: impl AsRef<Path>,
        options: &ApplyOptions,
    ) -> Result<Applied> {
        self.store.apply_selected(directory.as_ref(), options).await
    }
}

impl fmt::Debug for Changes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.all.iter()).finish()
    }
}
