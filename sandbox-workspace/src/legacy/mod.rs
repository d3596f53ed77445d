//! Saved work in version 1 of its format, which had no layers. No other module knows that format.
//!
//! Work that was *sealed* is a list of changes with their content. It is read as it is, because it can be
//! applied without its directory. Work that was not, and any that a sandbox goes on with, becomes a state.

mod sealed;
mod stored;
mod unsealed;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use cofferdam_layers::format::{Durability, Format};
use cofferdam_leftovers::{has_label, remove_tree};
use cofferdam_policy::Rules;
use cofferdam_runtime::{Error, Result};
pub(crate) use sealed::read_changes;
use stored::{ApplyRecord, OldRecord};

use crate::HostWorkspace;
use crate::apply::Step;
use crate::blocking::Job;
use crate::freeze::Freezer;
use crate::git::change::RepositoryChange;
use crate::live::resume::lay_over;
use crate::saved::work::cannot_read;
use crate::saved::{RECORD, Record, WorkDirectory, gone_is_fine, layers_in};
use crate::scan::Depth;
use crate::state::State;

const fn first(name: &'static str) -> Format {
    Format { name, version: 1 }
}

const OLD_RECORD: Format = first("record");
const OLD_STEPS: Format = first("steps");
const CHANGES: Format = first("changes");
/// The files of the format, but for its content.
const FILES: [&str; 10] = [
    "base",
    "changes",
    "copy",
    "empty",
    "git-copy",
    "git-layer",
    "layer",
    "originals",
    "originals-notes",
    "summary",
];

pub(crate) fn holds(work: &WorkDirectory) -> bool {
    OLD_RECORD.is_in(work.path())
}

pub(crate) fn read_record(work: &WorkDirectory) -> io::Result<Option<Record>> {
    Ok(OLD_RECORD.read::<OldRecord>(work.path())?.as_ref().map(OldRecord::to_record))
}

/// Returns `None` unless the directory has the record of an apply in the first version.
pub(crate) fn read_apply(
    directory: &Path,
) -> io::Result<Option<(Vec<Step>, Vec<RepositoryChange>)>> {
    if !OLD_STEPS.is_in(directory) {
        return Ok(None);
    }
    let convert = |record: ApplyRecord| {
        (record.steps, record.repositories.iter().map(|it| it.to_change()).collect())
    };
    Ok(OLD_STEPS.read(directory)?.map(convert))
}

/// Makes a state of work that was never sealed.
pub(crate) fn settle(work: &WorkDirectory, job: &Job) -> Result<()> {
    let failed = |error| cannot_read(work, error);
    let _lock = work.lock().map_err(failed)?;
    if !holds(work) || work.path().join(CHANGES.name).exists() {
        return Ok(());
    }
    let Some(record) = OLD_RECORD.read::<OldRecord>(work.path()).map_err(failed)? else {
        return Ok(());
    };
    if record.layers.is_empty() {
        return Ok(());
    }
    let state = unsealed::read(work, &record, job)?;
    replace(work, &record, &state).map_err(failed)
}

/// Makes a state of sealed work, by laying it over its directory as that is now.
pub(crate) fn migrate(work: &WorkDirectory, freezer: &Freezer<'_>) -> Result<()> {
    let failed = |error| cannot_read(work, error);
    let _lock = work.lock().map_err(failed)?;
    let Some(record) = OLD_RECORD.read::<OldRecord>(work.path()).map_err(failed)? else {
        return Ok(());
    };
    let mut fresh = State::default();
    if let Some(directory) = &record.directory {
        let scanned =
            HostWorkspace::open(&directory.path(), freezer.rules, Depth::Versions, freezer.store)?;
        let frozen = freezer.freeze(scanned)?;
        fresh = State::fresh(frozen.origin, frozen.stacks);
    }
    let mut changeset = read_changes(work).map_err(failed)?;
    // The user may have edited applied work since, and that is the newer version.
    if work.summary().map_err(failed)?.is_some_and(|summary| summary.is_applied) {
        changeset.differences.retain(|found| found.is_ignored || found.withheld.is_some());
        changeset.repositories.clear();
    }
    let (state, left_out) = lay_over(&fresh, &changeset).map_err(failed)?;
    if let Some(path) = left_out.iter().find(|path| path.ends_with(".git")) {
        let reason = format!(
            "an earlier release saved it, and its commits no longer fit {}; apply the work, and start afresh",
            path.display()
        );
        return Err(Error::invalid("work", reason));
    }
    replace(work, &record, &state).map_err(failed)
}

/// The new record is what makes the change, so a crash before it leaves the old work whole.
fn replace(work: &WorkDirectory, record: &OldRecord, state: &State) -> io::Result<()> {
    let layers = layers_in(work.store())?;
    let base = state.base.showing(&state.base.trees(), &layers)?;
    let merge_base = base.showing(&state.merge_base.trees(), &layers)?;
    let current = base.showing(&state.current.trees(), &layers)?;
    let state = State { origin: state.origin.clone(), base, merge_base, current };
    work.write_state(&state, Durability::Synced)?;
    RECORD.write(work.path(), &record.to_record(), Durability::Synced)?;
    clear_outside(work, record)?;
    for entry in work.path().read_dir()? {
        let name = entry?.file_name();
        if name.to_str().is_some_and(|name| FILES.contains(&name) || name.starts_with("content-")) {
            work.remove_part(name)?;
        }
    }
    Ok(())
}

/// Removes what the work has outside its own directory.
pub(crate) fn clear_away(work: &WorkDirectory) -> io::Result<()> {
    // A record that cannot be read names nothing.
    let record = OLD_RECORD.read::<OldRecord>(work.path()).ok().flatten();
    record.map_or(Ok(()), |record| clear_outside(work, &record))
}

fn clear_outside(work: &WorkDirectory, record: &OldRecord) -> io::Result<()> {
    record.layers.iter().try_for_each(|layer| layer.clear_away(work.id()))?;
    let clone = record.clone.as_ref().filter(|clone| has_label(&clone.0, work.id()));
    clone.map_or(Ok(()), |clone| gone_is_fine(remove_tree(&clone.0)))
}

/// The policy and the ceiling of work that names their files, and does not carry their content.
pub(crate) fn rules_named_in(labels: &BTreeMap<String, String>) -> [Result<Vec<Rules>>; 2] {
    let later = (2..).map_while(|number| labels.get(&format!("policy-{number}")));
    let combine = |names: Vec<&String>| {
        let mut rules = Rules::builder();
        for name in names {
            rules = rules.extend(&Rules::load(name)?);
        }
        Ok(vec![rules.build()?])
    };
    let policy = labels.get("policy").into_iter().chain(later).collect();
    [combine(policy), combine(labels.get("ceiling").into_iter().collect())]
}
