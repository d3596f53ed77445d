//! What a sandbox has changed in its workspace.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::text::printable;
use crate::{FileType, autorun};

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
    /// [`include_git_control_files`](crate::ApplyOptions::include_git_control_files) applies it.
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
    /// What a new or changed link leads to.
    #[serde(default, with = "crate::encoding")]
    pub link_target: Option<PathBuf>,
}

impl Change {
    /// Describes one change. This is for backends.
    pub fn new(path: impl Into<PathBuf>, kind: ChangeKind, file_type: FileType) -> Self {
        Self {
            path: path.into(),
            kind,
            file_type,
            withheld: None,
            is_ignored: false,
            link_target: None,
        }
    }

    /// Whether an editor, an agent, git or a build service acts on this file without being asked.
    pub fn runs_by_itself(&self) -> bool {
        self.kind != ChangeKind::Deleted && autorun::runs_by_itself(&self.path)
    }

    /// Whether it is a link that could lead out of the work tree.
    pub fn leads_out(&self) -> bool {
        self.link_target.as_ref().is_some_and(|target| autorun::leads_out(&self.path, target))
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
