//! Copies files out of a sandbox into a spool, each version of each file only once.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Result};

use super::spool::{Blob, BlobWriter, Spool};
use crate::blocking::Job;
use crate::{Entry, EntryKind, EntrySink, SandboxFiles, Timestamp};

/// Holes cost no room on the host, only time. This many of their bytes count as one.
const HOLE_DISCOUNT: u64 = 16;

/// What the sandbox has at one path. A file's content is in the spool.
pub(crate) type Item = (Entry, Blob);

/// One content of one file, under any of its hard links.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Version {
    inode: u64,
    changed: Timestamp,
    size: u64,
}

impl Version {
    fn of(listed: &Entry) -> Option<Self> {
        match listed.kind {
            EntryKind::WrittenFile { inode, .. } => {
                Some(Self { inode, changed: listed.time, size: listed.size })
            }
            _ => None,
        }
    }
}

pub(crate) type FetchCache = HashMap<Version, Item>;

#[derive(Default)]
pub(crate) struct Fetched {
    /// A path is missing if a command has removed it since it was listed.
    pub(crate) items: BTreeMap<PathBuf, Item>,
    /// What the budget had no room for.
    pub(crate) too_large: HashSet<PathBuf>,
}

pub(crate) struct Fetch<'a> {
    pub(crate) files: &'a dyn SandboxFiles,
    pub(crate) root: &'a Path,
    pub(crate) spool: &'a Spool,
    /// Sparse files cost a sandbox nothing, so its disk limit alone would not protect our disk.
    pub(crate) budget: u64,
    pub(crate) job: &'a Job,
}

impl Fetch<'_> {
    /// Fetches these listed entries. If not all fit the budget, the smallest do, and those that are mostly
    /// holes come last.
    pub(crate) fn run(&self, mut listed: Vec<&Entry>, cache: &mut FetchCache) -> Result<Fetched> {
        let mut fetched = Fetched::default();
        let mut budget = self.budget;
        let mut counted = HashSet::new();
        let mut wanted = Vec::new();
        listed.sort_by_key(|entry| (cost(entry) < entry.size / 2, cost(entry)));
        for entry in &listed {
            let version = Version::of(entry);
            if version.is_some_and(|version| counted.contains(&version)) {
                continue;
            }
            let Some(left) = budget.checked_sub(cost(entry)) else {
                fetched.too_large.insert(entry.path.clone());
                continue;
            };
            budget = left;
            counted.extend(version);
            if !version.is_some_and(|version| cache.contains_key(&version)) {
                wanted.push(*entry);
            }
        }
        let mut arrived = self.receive(&wanted)?;
        for entry in wanted {
            let item = arrived.get(&entry.path).filter(|(found, _)| found.kind == EntryKind::File);
            cache.extend(Version::of(entry).zip(item.cloned()));
        }
        for entry in listed {
            let cached = || Version::of(entry).and_then(|version| cache.get(&version).cloned());
            if let Some((found, content)) = arrived.remove(&entry.path).or_else(cached) {
                let path = entry.path.clone();
                fetched.items.insert(path.clone(), (Entry { path, ..found }, content));
            }
        }
        Ok(fetched)
    }

    fn receive(&self, wanted: &[&Entry]) -> Result<BTreeMap<PathBuf, Item>> {
        let mut paths: Vec<PathBuf> = wanted.iter().map(|entry| entry.path.clone()).collect();
        paths.sort_unstable();
        let mut sink = SpoolSink {
            awaited: paths.iter().cloned().collect(),
            arrived: BTreeMap::new(),
            current: None,
            fetch: self,
        };
        self.files.fetch(self.root, &paths, &mut sink, self.job)?;
        sink.finish_file()?;
        Ok(sink.arrived)
    }
}

/// Forgets the versions that the sandbox no longer has.
pub(crate) fn forget_others<'a>(cache: &mut FetchCache, listed: impl Iterator<Item = &'a Entry>) {
    let current: HashSet<Version> = listed.filter_map(Version::of).collect();
    cache.retain(|version, _| current.contains(version));
}

fn cost(entry: &Entry) -> u64 {
    let stored = match entry.kind {
        EntryKind::WrittenFile { allocated, .. } => allocated.min(entry.size),
        _ => entry.size,
    };
    stored + (entry.size - stored) / HOLE_DISCOUNT
}

struct SpoolSink<'a> {
    awaited: HashSet<PathBuf>,
    arrived: BTreeMap<PathBuf, Item>,
    current: Option<(Entry, BlobWriter<'a>)>,
    fetch: &'a Fetch<'a>,
}

impl SpoolSink<'_> {
    fn finish_file(&mut self) -> Result<()> {
        let Some((entry, writer)) = self.current.take() else { return Ok(()) };
        let content = writer.finish().map_err(|error| cannot_keep(&entry, error))?;
        self.arrived.insert(entry.path.clone(), (entry, content));
        Ok(())
    }
}

fn cannot_keep(entry: &Entry, error: std::io::Error) -> Error {
    Error::io("keep a copy of", &entry.path, error)
}

impl EntrySink for SpoolSink<'_> {
    fn entry(&mut self, entry: Entry) -> Result<()> {
        self.finish_file()?;
        self.fetch.job.count_file().map_err(|error| cannot_keep(&entry, error))?;
        if !self.awaited.remove(&entry.path) {
            return Err(Error::Protocol("an entry that was not asked for".into()));
        }
        match entry.kind {
            EntryKind::File => {
                let writer =
                    self.fetch.spool.writer().map_err(|error| cannot_keep(&entry, error))?;
                self.current = Some((entry, writer));
            }
            EntryKind::Directory | EntryKind::Symlink(_) | EntryKind::Special => {
                self.arrived.insert(entry.path.clone(), (entry, Blob::unfetched(0)));
            }
            _ => return Err(Error::Protocol("an entry of a kind that cannot be fetched".into())),
        }
        Ok(())
    }

    fn content(&mut self, data: &[u8]) -> Result<()> {
        let Some((entry, writer)) = &mut self.current else {
            return Err(Error::Protocol("content with no file".into()));
        };
        let written = self.fetch.job.check().and_then(|()| writer.write(data));
        written.map_err(|error| cannot_keep(entry, error))
    }
}
