//! What a collector remembers from one collection to the next.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::candidates::Candidates;
use super::changeset::{Changeset, Content};
use super::fetch::FetchCache;
use super::node::{Difference, Node};
use super::spool::{Blob, Place, Spool};
use crate::Entry;
use crate::blocking::Job;
use crate::git::export::ExportCache;
use crate::saved::WorkDirectory;

/// A spool is replaced when it has this much more than twice what is still needed.
const TOLERATED_GARBAGE: u64 = 64 << 20;

pub(crate) struct CollectorState {
    pub(crate) spool: Arc<Spool>,
    home: SpoolHome,
    pub(crate) fetched: FetchCache,
    /// The files and links of the start that have been found.
    pub(crate) bases: HashMap<PathBuf, Node>,
    /// What the sandbox had at each path when that was last applied, which then counts as its base.
    pub(crate) applied: BTreeMap<PathBuf, Option<Node>>,
    /// The cache of each work tree.
    pub(crate) exports: HashMap<PathBuf, ExportCache>,
    /// The listing that a mirror last carried back, and the one that it is about to.
    seen: BTreeMap<PathBuf, Option<Entry>>,
    about_to_be_seen: BTreeMap<PathBuf, Option<Entry>>,
}

enum SpoolHome {
    Temporary(PathBuf),
    /// The spool is in saved work, with this number in its name.
    Saved(WorkDirectory, u64),
}

impl CollectorState {
    pub(crate) fn new(temporary_directory: &Path) -> Self {
        Self::with_spool(
            Spool::nameless(temporary_directory),
            SpoolHome::Temporary(temporary_directory.into()),
        )
    }

    /// A state whose content goes straight into saved work.
    pub(crate) fn saved_in(work: &WorkDirectory) -> io::Result<Self> {
        let (spool, number) = work.new_spool()?;
        Ok(Self::with_spool(spool, SpoolHome::Saved(work.clone(), number)))
    }

    fn with_spool(spool: Spool, home: SpoolHome) -> Self {
        Self {
            spool: Arc::new(spool),
            home,
            fetched: FetchCache::new(),
            bases: HashMap::new(),
            applied: BTreeMap::new(),
            exports: HashMap::new(),
            seen: BTreeMap::new(),
            about_to_be_seen: BTreeMap::new(),
        }
    }

    pub(crate) fn spool_number(&self) -> Option<u64> {
        match self.home {
            SpoolHome::Temporary(_) => None,
            SpoolHome::Saved(_, number) => Some(number),
        }
    }

    pub(crate) fn added_by_applies(&self) -> impl Iterator<Item = &PathBuf> {
        self.applied.iter().filter(|(_, node)| node.is_some()).map(|(path, _)| path)
    }

    /// Takes over what another collector of the same sandbox knows of the bases.
    pub(crate) fn inherit_bases(&mut self, other: &Self, job: &Job) -> io::Result<()> {
        self.bases = other.bases.clone();
        self.applied = other.applied.clone();
        self.exports = other.exports.clone();
        let spool = self.spool.clone();
        self.copy_content(&other.spool, &spool, job)
    }

    fn blobs(&mut self) -> impl Iterator<Item = &mut Blob> {
        let nodes = self.bases.values_mut().chain(self.applied.values_mut().flatten());
        nodes.filter_map(Node::content_mut).chain(self.fetched.values_mut().map(|(_, blob)| blob))
    }

    /// Changes nothing if it fails.
    fn copy_content(&mut self, from: &Spool, to: &Spool, job: &Job) -> io::Result<()> {
        let mut copies = Vec::new();
        for blob in self.blobs() {
            copies.push(to.store(from.reader(*blob), job)?);
        }
        for (blob, copy) in self.blobs().zip(copies) {
            *blob = copy;
        }
        for export in self.exports.values_mut() {
            ExportCache::forget_pack(export);
        }
        Ok(())
    }

    /// A file that is rewritten all day must not fill the host's disk with its old versions.
    pub(super) fn compact(&mut self, job: &Job) -> io::Result<()> {
        let needed: u64 = self.blobs().map(|blob| blob.length).sum();
        if self.spool.length() <= needed.saturating_mul(2).saturating_add(TOLERATED_GARBAGE) {
            return Ok(());
        }
        let fresh = match &self.home {
            SpoolHome::Temporary(directory) => Self::new(directory),
            SpoolHome::Saved(work, _) => Self::saved_in(work)?,
        };
        self.copy_content(&self.spool.clone(), &fresh.spool, job)?;
        self.spool = fresh.spool;
        self.home = fresh.home;
        Ok(())
    }

    /// Makes what has been applied the base of later changes. A mirror needs no content for that.
    pub(super) fn note_applied(
        &mut self,
        differences: &[&Difference],
        content: &Content,
        keeps_content: bool,
    ) -> io::Result<()> {
        for Difference { path, new, .. } in differences {
            let mut node = new.clone();
            match &mut node {
                Some(Node::File { .. }) if !keeps_content => {
                    node = Some(Node::Unknown { is_link: false })
                }
                Some(Node::File { content: blob, .. })
                    if blob.place == Place::Layer || !Arc::ptr_eq(&content.spool, &self.spool) =>
                {
                    *blob = self.spool.store(content.reader(path, *blob)?, &Job::default())?;
                }
                _ => {}
            }
            self.bases.remove(path);
            self.applied.insert(path.clone(), node);
        }
        Ok(())
    }

    pub(super) fn note_repository_applied(&mut self, changeset: &Changeset, work_tree: &Path) {
        let mut repositories = changeset.manifest.repositories.iter().zip(&changeset.states);
        if let Some((_, state)) = repositories.find(|(change, _)| change.work_tree == work_tree) {
            self.exports.entry(work_tree.into()).or_default().note_applied(state.clone());
        }
    }

    /// Takes out what a mirror has carried back already, so that it does not undo a later edit on the host.
    pub(super) fn drop_already_mirrored(&mut self, candidates: &mut Candidates) {
        let listing =
            candidates.iter().map(|(path, candidate)| (path.clone(), candidate.now.clone()));
        self.about_to_be_seen = listing.collect();
        candidates.retain(|path, candidate| self.seen.get(path) != Some(&candidate.now));
    }

    pub(super) fn note_seen(&mut self) {
        self.seen = std::mem::take(&mut self.about_to_be_seen);
        self.fetched.clear();
    }
}

impl fmt::Debug for CollectorState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("CollectorState").finish_non_exhaustive()
    }
}
