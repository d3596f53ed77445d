//! The state of one path, and how it differs between the start and now.

use std::path::PathBuf;

use cofferdam_core::{FileType, Withheld};
use serde::{Deserialize, Serialize};

use super::spool::Blob;
use crate::format::StoredPath;
use crate::{Entry, EntryKind, Timestamp};

/// Modes hold permission bits only, so no set-id bit gets from a sandbox to the host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Node {
    File {
        mode: u32,
        modified: Timestamp,
        content: Blob,
    },
    Directory {
        mode: u32,
    },
    Symlink(StoredPath),
    Special,
    /// A file or a link whose content is not known. It equals nothing, so it can only conflict.
    Unknown {
        is_link: bool,
    },
}

impl Node {
    pub(crate) fn from_entry(entry: &Entry) -> Self {
        let mode = entry.mode & 0o777;
        match &entry.kind {
            EntryKind::File | EntryKind::Untouched | EntryKind::WrittenFile { .. } => {
                Self::File { mode, modified: entry.time, content: Blob::unfetched(entry.size) }
            }
            EntryKind::Directory | EntryKind::WholeDirectory | EntryKind::TooDeep => {
                Self::Directory { mode }
            }
            EntryKind::Symlink(target) => Self::Symlink(StoredPath(target.clone())),
            EntryKind::Special | EntryKind::Removed => Self::Special,
        }
    }

    pub(crate) fn file_type(&self) -> FileType {
        match self {
            Self::File { .. } | Self::Unknown { is_link: false } => FileType::File,
            Self::Directory { .. } => FileType::Directory,
            Self::Symlink(_) | Self::Unknown { is_link: true } => FileType::Symlink,
            Self::Special => FileType::Special,
        }
    }

    pub(crate) fn content(&self) -> Option<Blob> {
        match self {
            Self::File { content, .. } => Some(*content),
            _ => None,
        }
    }

    pub(crate) fn content_mut(&mut self) -> Option<&mut Blob> {
        match self {
            Self::File { content, .. } => Some(content),
            _ => None,
        }
    }
}

pub(crate) fn is_directory(node: &Option<Node>) -> bool {
    matches!(node, Some(Node::Directory { .. }))
}

/// One path whose two sides differ.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Difference {
    #[serde(with = "crate::format::path")]
    pub(crate) path: PathBuf,
    /// What the sandbox started from.
    pub(crate) old: Option<Node>,
    pub(crate) new: Option<Node>,
    pub(crate) withheld: Option<Reason>,
    pub(crate) is_ignored: bool,
    /// The inode that the directory above had at the start. In another one, a file of the same name is
    /// another file, and must not be merged with.
    pub(crate) parent_inode: Option<u64>,
}

impl Difference {
    pub(crate) fn new(path: PathBuf, old: Option<Node>, new: Option<Node>) -> Self {
        Self { path, old, new, withheld: None, is_ignored: false, parent_inode: None }
    }

    pub(crate) fn withheld(&self) -> Option<Withheld> {
        self.withheld.map(Withheld::from)
    }

    /// Whether only their content can tell the two sides apart.
    pub(crate) fn looks_alike(&self) -> bool {
        match (&self.old, &self.new) {
            (
                Some(Node::File { mode: old_mode, content: old, .. }),
                Some(Node::File { mode: new_mode, content: new, .. }),
            ) => old_mode == new_mode && old.length == new.length,
            _ => false,
        }
    }

    pub(crate) fn is_no_change(&self) -> bool {
        match (&self.old, &self.new) {
            (Some(Node::File { content: old, .. }), Some(Node::File { content: new, .. })) => {
                self.looks_alike() && old.digest.is_some() && old.digest == new.digest
            }
            (Some(Node::Unknown { .. }), _) => false,
            (old, new) => old == new,
        }
    }
}

/// [`Withheld`], as it is stored.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reason {
    GitControlFile,
    HiddenOnHost,
    SpecialFile,
    TooDeep,
    TooLarge,
    Repository,
}

impl From<Reason> for Withheld {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::GitControlFile => Self::GitControlFile,
            Reason::HiddenOnHost => Self::HiddenOnHost,
            Reason::SpecialFile => Self::SpecialFile,
            Reason::TooDeep => Self::TooDeep,
            Reason::TooLarge => Self::TooLarge,
            Reason::Repository => Self::Repository,
        }
    }
}
