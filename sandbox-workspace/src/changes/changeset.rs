//! The changes at one moment, with their content.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::text::hex;
use cofferdam_core::{ApplyOptions, Change, ChangeKind, FileType};
use serde::{Deserialize, Serialize};

use super::compare::danger_of;
use super::node::{Difference, Node, is_directory};
use super::spool::{Blob, Digest, Place, Spool, Verified, digest_of};
use crate::HostDir;
use crate::blocking::Job;
use crate::entry::{is_safe_path, parent_of};
use crate::format::damaged;
use crate::git::state::{RepositoryChange, State};

pub(crate) struct Changeset {
    pub(crate) manifest: Manifest,
    pub(crate) content: Content,
    /// What a live sandbox has in each of the manifest's repositories.
    pub(crate) states: Vec<Arc<State>>,
    /// Names the spool, if that is in saved work.
    pub(crate) spool_number: Option<u64>,
}

/// All of a changeset but the content of its files.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// The differences are sorted by path, so parents come first.
    pub(crate) differences: Vec<Difference>,
    pub(crate) repositories: Vec<RepositoryChange>,
    pub(crate) notes: Vec<String>,
    /// The workspace, relative to the top of the repository that it is in.
    #[serde(with = "crate::format::path")]
    pub(crate) patch_prefix: PathBuf,
    pub(crate) is_sha256: bool,
}

pub(crate) struct Content {
    pub(crate) spool: Arc<Spool>,
    pub(crate) layer: Option<Arc<HostDir>>,
}

impl Content {
    /// The reader fails at the end if the content is damaged.
    pub(crate) fn reader(
        &self,
        path: &Path,
        blob: Blob,
    ) -> io::Result<Verified<Box<dyn Read + '_>>> {
        let source: Box<dyn Read> = match (blob.place, &self.layer) {
            (Place::Spool(_), _) => Box::new(self.spool.unverified_reader(blob)),
            (Place::Layer, Some(layer)) => Box::new(layer.open_file(path).map_err(damaged)?),
            _ => return Err(damaged("the content of a file is missing")),
        };
        Ok(Verified::new(source, blob))
    }

    pub(crate) fn digest(&self, path: &Path, blob: Blob, job: &Job) -> io::Result<Digest> {
        match blob.digest {
            Some(digest) => Ok(digest),
            None => digest_of(self.reader(path, blob)?, job),
        }
    }
}

impl Manifest {
    /// A stored manifest could name any path, and leave any file unmarked.
    pub(crate) fn check(&self) -> io::Result<()> {
        for difference in &self.differences {
            let path = &difference.path;
            if path.as_os_str().is_empty() || !is_safe_path(path) {
                return Err(damaged(format_args!("it has the unsafe path {path:?}")));
            }
            let has_odd_mode = matches!(
                difference.new,
                Some(Node::File { mode, .. } | Node::Directory { mode }) if mode > 0o777
            );
            if has_odd_mode || (difference.withheld.is_none() && danger_of(difference).is_some()) {
                return Err(damaged(format_args!(
                    "it would apply {path:?}, which is never applied as it is"
                )));
            }
        }
        if !self.differences.is_sorted_by(|first, second| first.path <= second.path) {
            return Err(damaged("its paths are out of order"));
        }
        if !is_safe_path(&self.patch_prefix)
            || !self.repositories.iter().all(RepositoryChange::is_well_formed)
        {
            return Err(damaged("it names a repository or a branch in an unsafe way"));
        }
        Ok(())
    }

    pub(crate) fn blobs(&mut self) -> impl Iterator<Item = &mut Blob> {
        let nodes = self.differences.iter_mut().flat_map(|found| [&mut found.old, &mut found.new]);
        let packs = self.repositories.iter_mut().filter_map(|repository| repository.pack.as_mut());
        nodes.flatten().filter_map(Node::content_mut).chain(packs)
    }
}

impl Changeset {
    pub(crate) fn is_empty(&self) -> bool {
        self.manifest.differences.is_empty() && self.manifest.repositories.is_empty()
    }

    /// Each difference, and whether others lie beneath it.
    fn with_children(&self) -> impl DoubleEndedIterator<Item = (&Difference, bool)> {
        let differences = &self.manifest.differences;
        differences.iter().enumerate().map(|(index, difference)| {
            let next = differences.get(index + 1);
            (difference, next.is_some_and(|next| next.path.starts_with(&difference.path)))
        })
    }

    pub(crate) fn list(&self) -> Vec<Change> {
        let mut changes = Vec::new();
        for (difference, has_children) in self.with_children() {
            let Difference { path, old, new, .. } = difference;
            let sides = if old.is_some() && new.is_some() && is_directory(old) == is_directory(new)
            {
                [(ChangeKind::Modified, new), (ChangeKind::Modified, &None)]
            } else {
                [(ChangeKind::Deleted, old), (ChangeKind::Added, new)]
            };
            for (kind, node) in sides {
                let is_implied = kind != ChangeKind::Modified && is_directory(node) && has_children;
                let Some(node) = node.as_ref().filter(|_| !is_implied) else { continue };
                let mut change = Change::new(path, kind, node.file_type());
                change.withheld = difference.withheld();
                change.is_ignored = difference.is_ignored;
                changes.push(change);
            }
        }
        for repository in &self.manifest.repositories {
            changes.push(Change::new(
                repository.dot_git(),
                ChangeKind::Modified,
                FileType::Directory,
            ));
        }
        changes.sort_by(|first, second| first.path.cmp(&second.path));
        changes
    }

    /// The differences that the options take, with the new directories that those need.
    pub(crate) fn choose(&self, options: &ApplyOptions) -> Vec<&Difference> {
        let mut chosen = Vec::new();
        let mut needed: HashSet<&Path> = HashSet::new();
        for (difference, has_children) in self.with_children().rev() {
            let is_only_a_parent =
                has_children && difference.old.is_none() && is_directory(&difference.new);
            let is_wanted = if is_only_a_parent {
                needed.contains(&*difference.path)
            } else {
                options.selects_path(&difference.path, difference.is_ignored)
            };
            if is_wanted && options.applies(difference.withheld()) {
                needed.insert(parent_of(&difference.path));
                chosen.push(difference);
            }
        }
        chosen.reverse();
        chosen
    }

    /// `direct` is the host's directory, if the sandbox has written the files there.
    pub(crate) fn digests(&self, direct: Option<&HostDir>, job: &Job) -> BTreeMap<PathBuf, String> {
        let mut digests = BTreeMap::new();
        for Difference { path, new, .. } in &self.manifest.differences {
            let Some(blob) = new.as_ref().and_then(Node::content) else { continue };
            let digest = match direct {
                Some(directory) => directory.open_file(path).and_then(|file| digest_of(file, job)),
                None => self.content.digest(path, blob, job),
            };
            // A file that cannot be read is recorded without a digest.
            digests.extend(digest.ok().map(|digest| (path.clone(), hex(&digest))));
        }
        digests
    }
}
