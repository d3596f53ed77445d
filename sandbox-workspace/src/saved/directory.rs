//! The directory of one piece of saved work, and the files in it.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_leftovers::remove_tree;

use super::record::{Record, Sealed, Summary};
use crate::changes::changeset::{Changeset, Content};
use crate::changes::node::{Difference, Node};
use crate::changes::spool::Spool;
use crate::format::{self, Durability, damaged};
use crate::{HostDir, Timestamp};

pub(crate) const RECORD_FILE: &str = "record";
pub(super) const BASE_FILE: &str = "base";
const CHANGES_FILE: &str = "changes";
const SUMMARY_FILE: &str = "summary";
/// The sandbox's application holds a lock on this file for as long as the sandbox lives.
pub(super) const LIVE_FILE: &str = "live";
const SPOOL_PREFIX: &str = "content-";
const APPLY_PREFIX: &str = "applied-";
const UNDO_PREFIX: &str = "undone-";

#[derive(Debug, Clone)]
pub(crate) struct WorkDirectory {
    store: PathBuf,
    id: String,
    path: PathBuf,
}

pub(super) fn all_work_in(store: &Path) -> PathBuf {
    store.join("work")
}

impl WorkDirectory {
    pub(crate) fn new(store: &Path, id: &str) -> Self {
        Self { store: store.into(), id: id.into(), path: all_work_in(store).join(id) }
    }

    pub(crate) fn store(&self) -> &Path {
        &self.store
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    /// This lock is held while the work is sealed, pruned or removed.
    pub(super) fn lock(&self) -> io::Result<File> {
        let directory = File::open(&self.path)?;
        // Where a file system cannot lock a directory, two such steps at once are rare enough.
        directory.lock().ok();
        Ok(directory)
    }

    pub(super) fn is_live(&self) -> bool {
        let would_block =
            |live: File| matches!(live.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        File::open(self.path.join(LIVE_FILE)).is_ok_and(would_block)
    }

    pub(super) fn record(&self) -> io::Result<Option<Record>> {
        format::read(&self.path, RECORD_FILE)
    }

    pub(super) fn summary(&self) -> io::Result<Option<Summary>> {
        format::read(&self.path, SUMMARY_FILE)
    }

    pub(super) fn write_summary(&self, summary: &Summary) -> io::Result<()> {
        format::write(&self.path, SUMMARY_FILE, summary, Durability::Synced)
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.path.join(SUMMARY_FILE).exists()
    }

    /// False if there is no such work, or it has neither a layer nor a checkpoint.
    pub(super) fn has_content(&self) -> bool {
        self.has_changes()
            || self
                .record()
                .is_ok_and(|record| record.is_some_and(|record| !record.layers.is_empty()))
    }

    /// The base is removed once the work is sealed and its layers outside the store are gone.
    pub(super) fn has_base(&self) -> bool {
        self.path.join(BASE_FILE).exists()
    }

    /// A crash can come between the changes and their summary.
    pub(super) fn has_changes(&self) -> bool {
        self.path.join(CHANGES_FILE).exists()
    }

    /// The numbers of the entries that have this prefix, from the lowest.
    fn numbers(&self, prefix: &str) -> Vec<u64> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let number =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok();
        let mut numbers: Vec<u64> = entries.filter_map(number).collect();
        numbers.sort_unstable();
        numbers
    }

    fn next_number(&self, prefix: &str) -> u64 {
        self.numbers(prefix).last().map_or(1, |last| last.saturating_add(1))
    }

    fn numbered(&self, prefix: &str, number: u64) -> PathBuf {
        self.path.join(format!("{prefix}{number}"))
    }

    pub(crate) fn new_spool(&self) -> io::Result<(Spool, u64)> {
        let number = self.next_number(SPOOL_PREFIX);
        Ok((Spool::create(&self.numbered(SPOOL_PREFIX, number))?, number))
    }

    /// The records of the applies that can be undone, from the oldest.
    pub(crate) fn apply_directories(&self) -> Vec<PathBuf> {
        self.numbers(APPLY_PREFIX)
            .into_iter()
            .map(|number| self.numbered(APPLY_PREFIX, number))
            .collect()
    }

    pub(crate) fn next_apply_directory(&self) -> PathBuf {
        self.numbered(APPLY_PREFIX, self.next_number(APPLY_PREFIX))
    }

    pub(crate) fn next_undo_directory(&self) -> PathBuf {
        self.numbered(UNDO_PREFIX, self.next_number(UNDO_PREFIX))
    }

    /// Whether it holds files that an apply or an undo has displaced.
    pub(super) fn has_displaced_files(&self) -> bool {
        !self.numbers(APPLY_PREFIX).is_empty() || !self.numbers(UNDO_PREFIX).is_empty()
    }

    /// Makes a changeset, whose content is in this directory, the durable state of the work.
    pub(crate) fn write_changes(&self, changeset: &Changeset, summary: &Summary) -> io::Result<()> {
        let spool_number = changeset.spool_number.ok_or(ErrorKind::InvalidInput)?;
        changeset.content.spool.sync()?;
        let sealed = Sealed { spool_number, manifest: &changeset.manifest };
        format::write(&self.path, CHANGES_FILE, &sealed, Durability::Synced)?;
        self.write_summary(summary)?;
        for older in self.numbers(SPOOL_PREFIX).into_iter().filter(|number| *number < spool_number)
        {
            fs::remove_file(self.numbered(SPOOL_PREFIX, older))?;
        }
        Ok(())
    }

    pub(crate) fn read_changes(&self) -> io::Result<Changeset> {
        let sealed: Sealed = format::read(&self.path, CHANGES_FILE)?
            .ok_or_else(|| damaged("its changes are missing"))?;
        sealed.manifest.check()?;
        let directory = HostDir::open(&self.path)?;
        let spool_name = format!("{SPOOL_PREFIX}{}", sealed.spool_number);
        let spool = Spool::of_file(directory.open_file(spool_name.as_ref()).map_err(damaged)?)?;
        // Work that needs no layer has none, and content that needs a missing one is reported as damaged.
        let layer = directory.subdirectory("layer".as_ref()).ok().map(Arc::new);
        Ok(Changeset {
            manifest: sealed.manifest,
            content: Content { spool: Arc::new(spool), layer },
            states: Vec::new(),
            spool_number: Some(sealed.spool_number),
        })
    }

    /// Marks the work as applied if nothing that matters is left of it.
    pub(crate) fn note_applied(
        &self,
        changeset: &Changeset,
        chosen: &[&Difference],
        whole_repositories: &[PathBuf],
    ) -> io::Result<()> {
        let chosen: HashSet<&Path> = chosen.iter().map(|difference| &*difference.path).collect();
        let is_left = |change: &cofferdam_core::Change| {
            let is_repository =
                whole_repositories.iter().any(|work_tree| change.path == work_tree.join(".git"));
            change.withheld.is_none()
                && !change.is_ignored
                && !is_repository
                && !chosen.contains(&*change.path)
        };
        if changeset.list().iter().any(is_left) {
            return Ok(());
        }
        self.set_applied(true)
    }

    pub(crate) fn is_applied(&self) -> bool {
        self.summary().is_ok_and(|summary| summary.is_some_and(|summary| summary.is_applied))
    }

    pub(super) fn set_applied(&self, is_applied: bool) -> io::Result<()> {
        match self.summary()? {
            Some(summary) if summary.is_applied != is_applied => {
                self.write_summary(&Summary { is_applied, ..summary })
            }
            _ => Ok(()),
        }
    }

    /// Removes a file or a tree in it, if that exists.
    pub(super) fn remove_part(&self, name: &str) -> io::Result<()> {
        let path = self.path.join(name);
        match path.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => remove_tree(&path),
            Ok(_) => fs::remove_file(path),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        // Once the record is gone, what is left of the work is never read.
        self.remove_part(RECORD_FILE)?;
        match remove_tree(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}

impl Summary {
    pub(super) fn of(changeset: &Changeset, is_checkpoint: bool) -> Self {
        let mut summary = Self { saved: Timestamp::now(), is_checkpoint, ..Self::default() };
        summary.is_applied = changeset.is_empty();
        let manifest = &changeset.manifest;
        let repositories: HashSet<PathBuf> =
            manifest.repositories.iter().map(|change| change.dot_git()).collect();
        for change in changeset.list().iter().filter(|change| !repositories.contains(&change.path))
        {
            if change.is_ignored { summary.ignored_files += 1 } else { summary.files += 1 }
        }
        for difference in &manifest.differences {
            let contents =
                [&difference.old, &difference.new].into_iter().flatten().filter_map(Node::content);
            let bytes = contents.map(|blob| blob.length).fold(0, u64::saturating_add);
            summary.bytes = summary.bytes.saturating_add(bytes);
            if difference.is_ignored {
                summary.ignored_bytes = summary.ignored_bytes.saturating_add(bytes);
            }
        }
        let refs = manifest.repositories.iter().flat_map(|change| &change.refs);
        let commits: HashSet<&String> =
            refs.flat_map(|update| &update.commits).map(|(id, _)| id).collect();
        summary.commits = commits.len() as u64;
        let packs = manifest.repositories.iter().filter_map(|change| change.pack);
        for pack in packs {
            summary.bytes = summary.bytes.saturating_add(pack.length);
        }
        summary
    }
}
