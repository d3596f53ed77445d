//! Keeps a store from growing without end, and never at the cost of a change that is not applied.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use cofferdam_runtime::{ByteSize, Error, Result, Withheld};

use super::directory::{collect_layers, layers_in};
use super::{SavedWork, WorkDirectory, WorkState, WorkStore, work};
use crate::blocking::Job;
use crate::changes::{Changeset, edit};
use crate::freeze::bases;
use crate::state::{Part, State};

/// A directory has no record for a moment while it is made.
const RECORDLESS_AGE: Duration = Duration::from_secs(3600);

fn is_older(time: SystemTime, age: Duration) -> bool {
    time.elapsed().is_ok_and(|elapsed| elapsed > age)
}

fn is_untouched_for(path: &Path, age: Duration) -> bool {
    path.metadata().and_then(|metadata| metadata.modified()).is_ok_and(|time| is_older(time, age))
}

pub(super) fn prune(store: &WorkStore, age: Duration, size: ByteSize) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for work in store.directories()? {
        let failed = |error| Error::io("prune", work.path(), error);
        if !work.exists() {
            if !work.is_live() && is_untouched_for(work.path(), RECORDLESS_AGE) {
                work.remove().map_err(failed)?;
            }
            continue;
        }
        // The user's own files in a record that is damaged, or of a later release, stay with it.
        let Some(saved) = store.open_work(work.clone(), &Job::default()) else { continue };
        if saved.state() == WorkState::Unreadable {
            continue;
        }
        let (old, recent): (Vec<_>, Vec<_>) =
            work.displaced().into_iter().partition(|it| is_untouched_for(it, age));
        let has_ended =
            saved.state() != WorkState::Running && !store.spared.iter().any(|id| id == work.id());
        if has_ended && is_older(saved.saved_at(), age) {
            removed.extend(expire(&saved, !recent.is_empty())?);
        }
        if work.exists() && !old.is_empty() {
            old.iter().try_for_each(|record| work.remove_part(record)).map_err(failed)?;
            removed.push(format!("what an undo of {} needed", work.id()));
        }
    }
    removed.extend(bases::prune(store.path(), size, None));
    collect_layers(store.path());
    Ok(removed)
}

/// Removes old work that has nothing left to apply, and else only its ignored files.
fn expire(saved: &SavedWork, can_be_undone: bool) -> Result<Option<String>> {
    let summary = &saved.summary;
    let has_only_unapplied =
        !summary.is_applied && summary.files + summary.commits > 0 && summary.ignored_files == 0;
    let Some(record) = saved.record.as_ref().filter(|_| !has_only_unapplied) else {
        return Ok(None);
    };
    let changeset = work::changeset_of(&saved.work, record, &Job::default())?;
    if !has_unapplied(&changeset, summary.is_applied) && !can_be_undone {
        saved.remove_now()?;
        return Ok(Some(format!("the old work {}", saved.id())));
    }
    if changeset.basis.is_none() || !changeset.differences.iter().any(|found| found.is_ignored) {
        return Ok(None);
    }
    let dropped = drop_ignored_files(&saved.work, &changeset);
    dropped.map_err(|error| Error::io("remove the ignored files of", saved.location(), error))?;
    Ok(Some(format!("the ignored files of {}", saved.id())))
}

/// Whether anything but ignored files would be lost with the work. Work that counts as applied may have
/// commits that went to a side branch.
pub(super) fn has_unapplied(changeset: &Changeset, is_applied: bool) -> bool {
    let mut changes = changeset.list().into_iter().filter(|change| !change.is_ignored);
    changes.any(|change| match change.withheld {
        Some(Withheld::SpecialFile) => false,
        Some(_) => true,
        None => !is_applied,
    })
}

fn drop_ignored_files(work: &WorkDirectory, changeset: &Changeset) -> io::Result<()> {
    let layers = layers_in(work.store())?;
    let drop_them = |state: &mut State| {
        let mut trees = state.current.trees();
        let ignored = changeset.differences.iter().filter(|found| found.is_ignored);
        edit(&mut trees[Part::Workspace], ignored.map(|found| (&*found.path, found.old.as_ref())));
        // On top of the work's own layers, they would only be covered.
        state.current = state.merge_base.showing(&trees, &layers)?;
        Ok(())
    };
    work.update_state(drop_them)?;
    work.forget_summary()
}
