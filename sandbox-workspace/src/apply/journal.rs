//! What an apply writes down before it acts, so that one cut off by a kill or a power cut can be undone.
//!
//! The journal is in a private directory. In the workspace, a repository could forge one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cofferdam_layers::format::{self, Durability, Format, StoredPath, damaged};
use cofferdam_layers::paths::{is_safe_path, parent_of};
use cofferdam_layers::{HostDir, Timestamp, is_missing, sys};
use cofferdam_leftovers::{OwnedDirectory, make_private, remove_tree, temporary_directory};
use cofferdam_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::keep;
use super::recovery::{JOURNAL_LABEL, STAGING_PREFIX, journals_in};
use super::steps::{self, Action, Step, fault_point, slot_name};
use crate::blocking::Lock;
use crate::git::change::RepositoryChange;
use crate::legacy;

const TARGET: Format = Format { name: "target", version: 1 };
pub(super) const STEPS: Format = Format { name: "steps", version: 2 };
/// Exists once every step has been taken and checked.
const COMMITTED_FILE: &str = "committed";
/// Up to this many files are synced one by one, which does not wait for other programs' writes.
const MOST_SINGLE_SYNCS: usize = 16;

#[derive(Serialize, Deserialize)]
pub(super) struct Target {
    #[serde(with = "format::path")]
    pub(super) path: PathBuf,
    /// Finds the directory again if it is renamed.
    pub(super) inode: u64,
    /// A name in that directory.
    #[serde(with = "format::path")]
    pub(super) staging: PathBuf,
    /// Where what is displaced goes, if the work is saved.
    keep_in: Option<StoredPath>,
}

impl Target {
    /// Returns `None` if the journal's apply has not begun or has just ended.
    pub(super) fn read(place: &Path) -> io::Result<Option<Self>> {
        let Some(target) = TARGET.read::<Self>(place)? else { return Ok(None) };
        if target.staging.file_name() != Some(target.staging.as_os_str()) {
            return Err(damaged("its staging directory is no plain name"));
        }
        Ok(Some(target))
    }

    pub(super) fn has_staging_in(&self, root: &Path) -> bool {
        root.join(&self.staging).symlink_metadata().is_ok_and(|staging| staging.is_dir())
    }

    /// Whether the apply is unfinished in this directory, under whatever name that had then.
    pub(super) fn is_unfinished_in(&self, root: &Path) -> bool {
        let is_only_a_copy = self.path != root && self.has_staging_in(&self.path);
        self.has_staging_in(root) && !is_only_a_copy
    }
}

/// All that one apply does, which is also all that it takes to undo it.
#[derive(Serialize, Deserialize)]
pub(super) struct ApplyRecord {
    pub(super) steps: Vec<Step>,
    pub(super) repositories: Vec<RepositoryChange>,
}

impl ApplyRecord {
    pub(super) fn read(directory: &Path) -> io::Result<Option<Self>> {
        let record = match legacy::read_apply(directory)? {
            Some((steps, repositories)) => Some(Self { steps, repositories }),
            None => STEPS.read(directory)?,
        };
        let Some(record) = record else { return Ok(None) };
        let is_safe = |step: &Step| is_safe_path(&step.path) && step.path.file_name().is_some();
        if !record.steps.iter().all(is_safe)
            || !record.repositories.iter().all(RepositoryChange::is_well_formed)
        {
            return Err(damaged("the record of an apply has an unsafe path"));
        }
        Ok(Some(record))
    }
}

/// The journal of one apply. Dropping it removes nothing, since its files are what a recovery goes
/// by.
pub(super) struct Journal {
    place: PathBuf,
    pub(super) target: Target,
    /// Tells others that the apply is still running.
    _lock: Lock,
}

impl Journal {
    /// Begins the journal, and also makes the staging directory.
    pub(super) fn begin(
        directory: &HostDir,
        target: &Path,
        store: Option<&Path>,
        keep_in: Option<PathBuf>,
    ) -> Result<Self> {
        let parent = store.map_or_else(temporary_directory, journals_in);
        let made = make_private(&parent);
        made.map_err(|error| Error::io("create", &parent, error))?;
        let place = OwnedDirectory::new(&parent, JOURNAL_LABEL)?;
        let cannot_write = |error| Error::io("write a journal in", &parent, error);
        let failed = |error| Error::io("apply changes to", target, error);

        let lock = Lock::exclusive(place.path()).map_err(cannot_write)?;
        let Timestamp { seconds, nanos } = Timestamp::now();
        let described = Target {
            path: target.into(),
            inode: directory.status("".as_ref()).map_err(failed)?.map_or(0, |status| status.inode),
            staging: format!("{STAGING_PREFIX}{}-{seconds}{nanos:09}", std::process::id()).into(),
            keep_in: keep_in.map(StoredPath),
        };
        TARGET.write(place.path(), &described, Durability::Synced).map_err(cannot_write)?;
        directory.make_directory(&described.staging, 0o700).map_err(failed)?;
        Ok(Self { place: place.keep(), target: described, _lock: lock })
    }

    /// Returns `None` if its apply is still running, or has not begun or has just ended.
    pub(super) fn open_abandoned(place: &Path) -> io::Result<Option<Self>> {
        // `Lock::if_unused` would take a journal that cannot be opened for one that is in use.
        let opened = match File::open(place) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        if opened.try_lock().is_err() {
            return Ok(None);
        }
        let lock = Lock(opened);
        let Some(target) = Target::read(place)? else { return Ok(None) };
        Ok(Some(Self { place: place.into(), target, _lock: lock }))
    }

    pub(super) fn staging(&self) -> &Path {
        &self.target.staging
    }

    /// Makes the staged content durable, and then the steps that will swap it in.
    pub(super) fn write_steps(&self, directory: &HostDir, record: &ApplyRecord) -> io::Result<()> {
        fault_point();
        let slots = directory.names(self.staging())?;
        let sync_one = |name| directory.open_file(&self.staging().join(name))?.sync_all();
        // A link, or a file that cannot be read, cannot be synced by itself.
        if slots.len() > MOST_SINGLE_SYNCS || slots.iter().try_for_each(sync_one).is_err() {
            sys::sync_file_system(directory.open_directory(self.staging())?)?;
        } else {
            directory.open_directory(self.staging())?.sync_all()?;
        }
        STEPS.write(&self.place, record, Durability::Synced)?;
        format::sync_directory(parent_of(&self.place))
    }

    /// From here on, a recovery finishes the apply and does not undo it.
    pub(super) fn commit(&self, directory: &HostDir, record: &ApplyRecord) -> io::Result<()> {
        fault_point();
        self.sync_renames(directory, &record.steps)?;
        File::create(self.place.join(COMMITTED_FILE))?;
        format::sync_directory(&self.place)
    }

    fn sync_renames(&self, directory: &HostDir, steps: &[Step]) -> io::Result<()> {
        let mut parents: BTreeSet<&Path> = steps.iter().map(|step| parent_of(&step.path)).collect();
        parents.insert(self.staging());
        let sync_one = |parent: &&Path| match directory.open_directory(parent) {
            Err(error) if is_missing(&error) => Ok(()),
            opened => opened?.sync_all(),
        };
        if parents.len() > MOST_SINGLE_SYNCS || parents.iter().try_for_each(sync_one).is_err() {
            return sys::sync_file_system(directory.open_directory("".as_ref())?);
        }
        Ok(())
    }

    /// Settles an apply whose process has died. `root` is where its directory is now.
    pub(super) fn recover(self, directory: &HostDir, root: &Path) -> Result<()> {
        let record = ApplyRecord::read(&self.place)
            .map_err(|error| Error::io("read the journal", &self.place, error))?;
        match record {
            Some(record) if self.place.join(COMMITTED_FILE).exists() => {
                self.finish(directory, root, &record)
            }
            Some(record) => self.roll_back(directory, root, &record.steps),
            None => self.roll_back(directory, root, &[]),
        }
    }

    /// Hands what was displaced to the saved work, and removes the rest.
    pub(super) fn finish(
        self,
        directory: &HostDir,
        root: &Path,
        record: &ApplyRecord,
    ) -> Result<()> {
        fault_point();
        // If the saved work has been removed meanwhile, nobody can undo this any more.
        let keep_in = self.target.keep_in.as_ref().filter(|keep_in| parent_of(&keep_in.0).exists());
        if let Some(StoredPath(keep_in)) = keep_in
            && let Err(error) =
                keep::move_to_store(directory, root, self.staging(), keep_in, record)
        {
            let displaced =
                record.steps.iter().filter_map(|step| Some((step.displaced()?.0, &step.path)));
            let displaced =
                displaced.map(|(slot, path)| (self.staging().join(slot_name(slot)), path.clone()));
            let displaced: Vec<_> = displaced.collect();
            let place = self.rescue(directory, root, &displaced)?;
            return Err(Error::io("save the replaced files, so they are left in", place, error));
        }
        self.discard(directory, root)
    }

    /// If it fails, the journal stays, so that it can be tried again.
    pub(super) fn roll_back(self, directory: &HostDir, root: &Path, steps: &[Step]) -> Result<()> {
        let stranded = self.take_back(directory, root, steps)?;
        if stranded.is_empty() {
            return self.discard(directory, root);
        }
        Err(self.report_stranded(directory, root, &stranded))
    }

    /// Works like [`roll_back`](Self::roll_back), and the saved work gets what is taken out of the
    /// directory.
    pub(super) fn undo(self, directory: &HostDir, root: &Path, record: &ApplyRecord) -> Result<()> {
        let stranded = self.take_back(directory, root, &record.steps)?;
        if !stranded.is_empty() {
            return Err(self.report_stranded(directory, root, &stranded));
        }
        if let Some(StoredPath(keep_in)) = &self.target.keep_in {
            let installed = record.steps.iter().filter_map(|step| match step.action {
                Action::Install { slot, .. } => {
                    Some((self.staging().join(slot_name(slot)), &*step.path))
                }
                _ => None,
            });
            let kept = keep::copy_by_path(directory, installed, keep_in);
            kept.map_err(|error| Error::io("keep the undone files in", keep_in, error))?;
        }
        self.discard(directory, root)
    }

    fn take_back(
        &self,
        directory: &HostDir,
        root: &Path,
        steps: &[Step],
    ) -> Result<Vec<(PathBuf, PathBuf)>> {
        let stuck = |error| {
            Error::io("undo an apply; the replaced files are in", root.join(self.staging()), error)
        };
        let stranded = steps::roll_back(directory, self.staging(), steps).map_err(stuck)?;
        self.sync_renames(directory, steps).map_err(stuck)?;
        Ok(stranded)
    }

    fn report_stranded(
        self,
        directory: &HostDir,
        root: &Path,
        stranded: &[(PathBuf, PathBuf)],
    ) -> Error {
        let first =
            stranded.first().map(|(_, path)| path.display().to_string()).unwrap_or_default();
        let more = if stranded.len() > 1 { " and others" } else { "" };
        let cause = io::Error::other(format!(
            "{first}{more} changed after being replaced, and stayed as changed"
        ));
        match self.rescue(directory, root, stranded) {
            Ok(place) => Error::io(
                "put back every file of an unfinished apply; the earlier versions are in",
                place,
                cause,
            ),
            Err(error) => error,
        }
    }

    /// Moves slots to a directory that nothing clears away, under their own paths, and returns that.
    fn rescue(
        self,
        directory: &HostDir,
        root: &Path,
        slots: &[(PathBuf, PathBuf)],
    ) -> Result<PathBuf> {
        let name = self.staging().to_string_lossy().replace(STAGING_PREFIX, ".cofferdam-kept-");
        let moved = keep::move_within(directory, slots, name.as_ref());
        moved.map_err(|error| {
            Error::io("keep the replaced files; they are in", root.join(self.staging()), error)
        })?;
        self.discard(directory, root).map(|()| root.join(name))
    }

    /// Removing is never recursive here, so that it cannot reach into a directory of the user's.
    pub(super) fn discard(self, directory: &HostDir, root: &Path) -> Result<()> {
        let remove_staging = || -> io::Result<()> {
            // The steps go first, because a slot that is missing looks like a step that was taken.
            if self.place.join(STEPS.name).exists() && !self.place.join(COMMITTED_FILE).exists() {
                fs::remove_file(self.place.join(STEPS.name))?;
            }
            if !directory.has(self.staging())? {
                return Ok(());
            }
            let slots = directory.subdirectory(self.staging())?;
            for name in slots.names("".as_ref())? {
                slots.remove_file(name.as_ref())?;
            }
            directory.remove_directory(self.staging())
        };
        remove_staging().map_err(|error| Error::io("remove", root.join(self.staging()), error))?;
        self.forget()
    }

    pub(super) fn forget(self) -> Result<()> {
        // Without this file, what is left of the journal is never acted on.
        let removed =
            fs::remove_file(self.place.join(TARGET.name)).and_then(|()| remove_tree(&self.place));
        match removed {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Error::io("remove", &self.place, error))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_that_cannot_be_opened_is_not_taken_for_a_running_apply() {
        let parent = tempfile::tempdir().unwrap();
        let place = parent.path().join("journal");
        assert!(Journal::open_abandoned(&place).unwrap().is_none());

        // Not even root can open a link to itself.
        std::os::unix::fs::symlink(&place, &place).unwrap();
        assert!(Journal::open_abandoned(&place).is_err());
    }
}
