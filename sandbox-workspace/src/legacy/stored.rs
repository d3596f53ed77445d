//! The types of the first version, field for field. Postcard goes by position, so a type of today's
//! stands in only where it has the very same encoding.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use cofferdam_layers::format::{StoredPath, damaged};
use cofferdam_layers::{Directory, Draft, Node, RegularFile, Timestamp};
use serde::Deserialize;

use crate::apply::Step;
use crate::blocking::Job;
use crate::changes::{Digest, digest_of};
use crate::git::change::{DETACHED, IndexUpdate, RefUpdate, RepositoryChange};
use crate::git::standing::{Head, Staged};
use crate::saved::{LayerPlan, Record};
use crate::state::UserDirectory;

#[derive(Deserialize)]
pub(super) struct OldRecord {
    agent: String,
    task: String,
    labels: BTreeMap<String, String>,
    started: Timestamp,
    pub(super) directory: Option<UserDirectory>,
    pub(super) clone: Option<StoredPath>,
    disk_limit: u64,
    pub(super) layers: Vec<LayerPlan>,
}

impl OldRecord {
    pub(super) fn to_record(&self) -> Record {
        Record {
            agent: self.agent.clone(),
            task: self.task.clone(),
            labels: self.labels.clone(),
            started: self.started,
            directory: self.directory.clone(),
            disk_limit: self.disk_limit,
            is_kept_unchanged: false,
        }
    }
}

#[derive(Clone, Deserialize)]
pub(super) enum OldNode {
    File { mode: u32, modified: Timestamp, content: Blob },
    Directory { mode: u32 },
    Symlink(StoredPath),
    Special,
    Unknown { _is_link: bool },
}

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Blob {
    pub(super) place: Place,
    pub(super) length: u64,
    pub(super) digest: Option<Digest>,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) enum Place {
    /// At this offset of the file that holds the content of many.
    Spool(u64),
    /// In the directory `layer`, under the file's own path.
    Layer,
    Unfetched,
}

impl Blob {
    pub(super) fn reader(self, mut spool: &File) -> io::Result<impl Read + use<'_>> {
        let Place::Spool(offset) = self.place else {
            return Err(damaged("the content of a file is missing"));
        };
        spool.seek(io::SeekFrom::Start(offset))?;
        self.check(spool.take(self.length))?;
        spool.seek(io::SeekFrom::Start(offset))?;
        Ok(spool.take(self.length))
    }

    pub(super) fn check(self, content: impl Read) -> io::Result<()> {
        match self.digest {
            Some(digest) if digest != digest_of(content, &Job::default())? => {
                Err(damaged("the saved content does not match its checksum"))
            }
            _ => Ok(()),
        }
    }
}

impl OldNode {
    pub(super) fn to_node(&self, path: &Path, spool: &File, draft: &Draft) -> io::Result<Node> {
        Ok(match self {
            Self::File { content: Blob { place: Place::Unfetched, .. }, .. }
            | Self::Unknown { .. } => Node::File(RegularFile::unknown()),
            Self::File { mode, modified, content } => {
                let content = content.reader(spool)?;
                Node::File(draft.add_version(path, *mode, *modified, None, content)?)
            }
            Self::Directory { mode } => Node::Directory(Directory::new(*mode, Timestamp::now())),
            Self::Symlink(target) => Node::Symlink(target.0.clone()),
            Self::Special => Node::Special,
        })
    }
}

#[derive(Deserialize)]
pub(super) struct ApplyRecord {
    pub(super) steps: Vec<Step>,
    pub(super) repositories: Vec<OldRepositoryChange>,
}

/// The mode and the id of a staged path.
type OldStaged = Option<(u32, String)>;

#[derive(Deserialize)]
pub(super) struct OldRepositoryChange {
    work_tree: StoredPath,
    is_sha256: bool,
    linked_git_directory: Option<StoredPath>,
    head_before: Head,
    head_after: Head,
    is_head_withheld: bool,
    /// Whether the user had moved the same refs, so that what the work started from is not known.
    is_contested: bool,
    refs: Vec<RefUpdate>,
    index: Vec<(StoredPath, OldStaged, OldStaged)>,
    pub(super) pack: Option<Blob>,
}

impl OldRepositoryChange {
    pub(super) fn to_change(&self) -> RepositoryChange {
        let staged = |old: &OldStaged| old.as_ref().map(|(mode, id)| Staged::new(*mode, id));
        let index = self.index.iter().map(|(path, before, after)| IndexUpdate {
            path: path.0.clone(),
            before: staged(before),
            after: staged(after),
        });
        let own_name = self.head_after.branch.as_deref().unwrap_or(DETACHED);
        let own = self.refs.iter().filter(|update| update.name == own_name);
        let mut change = RepositoryChange {
            work_tree: self.work_tree.0.clone(),
            is_sha256: self.is_sha256,
            linked_git_directory: self.linked_git_directory.clone(),
            head_before: self.head_before.clone(),
            head_after: self.head_after.clone(),
            head_paths: own.flat_map(|update| update.paths.clone()).collect(),
            is_head_withheld: self.is_head_withheld,
            refs: self.refs.clone(),
            index: index.collect(),
        };
        if self.is_contested {
            // A ref that seems new moves only where that costs the user no commit.
            change.head_before.commit = None;
            change.refs.retain(|update| update.after.is_some());
            change.refs.iter_mut().for_each(|update| update.before = None);
        }
        change
    }
}
