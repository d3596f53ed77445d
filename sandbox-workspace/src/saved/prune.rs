//! Keeps a store from growing without end, and never at the cost of recent work that is not applied.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cofferdam_core::{Error, Result};

use super::directory::RECORD_FILE;
use super::record::Summary;
use super::{SavedWork, WorkDirectory, WorkState, WorkStore};
use crate::blocking::Job;
use crate::changes::node::Node;
use crate::changes::spool::Place;

/// A directory has no record for a moment while it is made.
const RECORDLESS_AGE: Duration = Duration::from_secs(3600);

pub(super) fn prune(
    store: &WorkStore,
    age: Duration,
    size: u64,
    spared: &[String],
) -> Result<Vec<String>> {
    let is_older =
        |time: SystemTime, age: Duration| time.elapsed().is_ok_and(|elapsed| elapsed > age);
    let mut removed = Vec::new();
    let mut rest: Vec<SavedWork> = Vec::new();
    let may_go = |work: &WorkDirectory| !work.is_live() && !spared.iter().any(|id| id == work.id());
    for work in store.directories()?.into_iter().filter(may_go) {
        let modified = work.path().metadata().and_then(|directory| directory.modified());
        let is_untouched_for =
            |age| modified.as_ref().is_ok_and(|modified| is_older(*modified, age));
        if !work.path().join(RECORD_FILE).exists() {
            if is_untouched_for(RECORDLESS_AGE) {
                work.remove().map_err(|error| Error::io("remove", work.path(), error))?;
            }
            continue;
        }
        // Sealing can take long, so it is left to whoever reads the work, unless that is long overdue.
        if !work.is_sealed() && !is_untouched_for(age) {
            continue;
        }
        let Some(saved) = store.open_work(work, &Job::default()) else { continue };
        // Work that cannot be read may be a later release's.
        if saved.state() == WorkState::Unreadable {
            continue;
        }
        if is_older(saved.saved_at(), age) {
            saved.remove_now()?;
            removed.push(format!("the old work {}", saved.id()));
        } else {
            rest.push(saved);
        }
    }

    rest.sort_by_key(SavedWork::saved_at);
    let mut total = rest.iter().map(|saved| saved.summary.bytes).fold(0, u64::saturating_add);
    let (applied, unapplied): (Vec<_>, Vec<_>) =
        rest.iter().partition(|saved| saved.state() == WorkState::Applied);
    for saved in applied {
        if total > size {
            saved.remove_now()?;
            total = total.saturating_sub(saved.summary.bytes);
            removed.push(format!("the applied work {}", saved.id()));
        }
    }
    for saved in unapplied.into_iter().filter(|saved| saved.summary.ignored_files > 0) {
        if total > size {
            let dropped = drop_ignored_files(&saved.work, &saved.summary);
            dropped.map_err(|error| {
                Error::io("remove the ignored files of", saved.location(), error)
            })?;
            total = total.saturating_sub(saved.summary.ignored_bytes);
            removed.push(format!("the ignored files of {}", saved.id()));
        }
    }
    Ok(removed)
}

fn drop_ignored_files(work: &WorkDirectory, before: &Summary) -> io::Result<()> {
    let _lock = work.lock()?;
    let mut changeset = work.read_changes()?;
    let differences = std::mem::take(&mut changeset.manifest.differences);
    let (ignored, kept): (Vec<_>, Vec<_>) =
        differences.into_iter().partition(|found| found.is_ignored);
    changeset.manifest.differences = kept;
    changeset
        .manifest
        .notes
        .push("its ignored files were removed, to keep the store within its size".into());

    let (spool, number) = work.new_spool()?;
    for blob in changeset.manifest.blobs().filter(|blob| matches!(blob.place, Place::Spool(_))) {
        *blob = spool.store(changeset.content.spool.reader(*blob), &Job::default())?;
    }
    changeset.content.spool = Arc::new(spool);
    changeset.spool_number = Some(number);
    let summary = Summary { saved: before.saved, ..Summary::of(&changeset, before.is_checkpoint) };
    work.write_changes(&changeset, &summary)?;

    let Some(layer) = &changeset.content.layer else { return Ok(()) };
    let is_in_layer = |node: &Option<Node>| {
        node.as_ref().and_then(Node::content).is_some_and(|blob| blob.place == Place::Layer)
    };
    ignored
        .iter()
        .filter(|found| is_in_layer(&found.new))
        .try_for_each(|found| layer.remove_file(&found.path))
}
