//! Finds the applies that were cut off, and settles each in its own directory.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_leftovers::{abandoned_in, has_label, is_own, temporary_directory};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Error, Result};

use super::journal::{Journal, Target};
use super::open_locked;
use crate::HostDir;
use crate::blocking::{Job, LOCK_PAUSE, Lock};

pub(super) const STAGING_PREFIX: &str = ".cofferdam-apply-";
/// The word in the name of a journal's directory.
pub(crate) const JOURNAL_LABEL: &str = "apply";

pub(crate) fn is_staging(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(STAGING_PREFIX.as_bytes())
}

pub(crate) fn journals_in(store: &Path) -> PathBuf {
    store.join("journals")
}

/// This user's journals in a directory. Another user's are that user's to settle.
fn journal_places(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| has_label(path, JOURNAL_LABEL) && is_own(path))
        .collect()
}

/// The journals of the applies that are running in this directory, or were cut off there.
fn unfinished_in(root: &Path, store: Option<&Path>) -> Vec<PathBuf> {
    let mut names = fs::read_dir(root).into_iter().flatten().flatten();
    if !names.any(|entry| is_staging(&entry.file_name())) {
        return Vec::new();
    }
    // A journal that cannot be read may be another project's, and must not hold this one up.
    let is_unfinished = |place: &PathBuf| {
        Target::read(place).ok().flatten().is_some_and(|target| target.is_unfinished_in(root))
    };
    let parents = store.map(journals_in).into_iter().chain([temporary_directory()]);
    parents.flat_map(|parent| journal_places(&parent)).filter(is_unfinished).collect()
}

/// Settles the applies that were cut off in this directory, under whatever name it had then.
pub(crate) fn recover_in(root: &Path, store: Option<&Path>) -> Result<()> {
    for place in unfinished_in(root, store) {
        let journal = Journal::open_abandoned(&place)
            .map_err(|error| Error::io("read the journal", &place, error))?;
        // Its apply may have got further since we looked.
        if let Some(journal) = journal.filter(|journal| journal.target.is_unfinished_in(root)) {
            settle(journal, root)?;
        }
    }
    Ok(())
}

/// Takes this directory's turn, at a moment when no other apply is unfinished in it.
///
/// The apply that we wait for may be killed. If we built on what it left, its recovery would take
/// back a part of ours.
pub(crate) fn open_settled(
    root: &Path,
    store: Option<&Path>,
    job: &Job,
    failed: impl Fn(io::Error) -> Error,
) -> Result<(HostDir, Lock)> {
    loop {
        recover_in(root, store)?;
        let locked = open_locked(root, job).map_err(&failed)?;
        if unfinished_in(root, store).is_empty() {
            return Ok(locked);
        }
        // A recovery needs the directory's lock, and another process may be waiting to make one.
        drop(locked);
        job.check().map_err(&failed)?;
        std::thread::sleep(LOCK_PAUSE);
    }
}

/// Settles every apply that has an abandoned journal in this directory, and describes each.
pub(crate) fn recover_all(parent: &Path) -> Vec<Result<String>> {
    let mut outcomes = Vec::new();
    for place in journal_places(parent) {
        match Journal::open_abandoned(&place) {
            Ok(Some(journal)) => outcomes.push(recover(journal, &place)),
            Ok(None) => remove_if_unused(parent, &place, &mut outcomes),
            Err(error) => outcomes.push(Err(Error::io("read the journal", place, error))),
        }
    }
    outcomes
}

/// A process can die just before it writes a journal, or while it removes one.
fn remove_if_unused(parent: &Path, place: &Path, outcomes: &mut Vec<Result<String>>) {
    if !abandoned_in(parent).iter().any(|abandoned| abandoned == place)
        || place.join("target").exists()
    {
        return;
    }
    if place.join("journal-1").exists() {
        let cause =
            io::Error::other("an earlier release wrote it; run that release's \"cofferdam gc\"");
        outcomes.push(Err(Error::io("read the journal", place, cause)));
    } else if let Err(error) = cofferdam_leftovers::remove_tree(place) {
        outcomes.push(Err(Error::io("remove", place, error)));
    }
}

fn recover(journal: Journal, place: &Path) -> Result<String> {
    let named = journal.target.path.clone();
    let root = if journal.target.has_staging_in(&named) {
        Some(named.clone())
    } else {
        find_directory(&named, journal.target.inode)
    };
    let Some(root) = root else {
        let cause = format!(
            "it has been moved or removed, so the journal is kept. The next run or apply in its new \
             place undoes the apply. If it is gone for good, remove {}",
            place.display()
        );
        return Err(Error::io(
            "undo the apply that was cut off in",
            named,
            io::Error::other(cause),
        ));
    };
    match journal.target.has_staging_in(&root) {
        true => settle(journal, &root)?,
        // The apply had not begun, or had ended.
        false => journal.forget()?,
    }
    Ok(format!("the remains of an apply in {}", printable(root)))
}

/// The directory with this inode: the one that is named, or one beside it that it was renamed to.
pub(crate) fn find_directory(named: &Path, inode: u64) -> Option<PathBuf> {
    let is_meant = |path: &PathBuf| {
        path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.ino() == inode)
    };
    let beside =
        || fs::read_dir(named.parent()?).ok()?.flatten().map(|entry| entry.path()).find(is_meant);
    Some(named.to_owned()).filter(is_meant).or_else(beside)
}

fn settle(journal: Journal, root: &Path) -> Result<()> {
    let locked = open_locked(root, &Job::default());
    let (directory, _lock) = locked.map_err(|error| Error::io("undo an apply in", root, error))?;
    journal.recover(&directory, root)
}
