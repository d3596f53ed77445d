//! Copies out all that a sandbox has written to its workspace, whether or not it is a change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use cofferdam_core::{Error, Result};
use cofferdam_wire::EntryKind;

use super::{Base, Frozen, Item};
use crate::changes::spool::Spool;
use crate::changes::{Collector, is_edited_on_host};

pub(super) async fn capture(collector: Collector, base: Option<Arc<Base>>) -> Result<Frozen> {
    let taken = UNIX_EPOCH.elapsed().unwrap_or_default();
    let (candidates, mut contested) = (collector.candidates().await?, BTreeSet::new());
    if let Some(origin) = &collector.origin {
        // Linking a clone's files has changed their times.
        let is_owned = base.as_ref().is_some_and(|base| base.is_owned());
        for (path, candidate) in &candidates {
            let is_contested = match is_owned {
                true => origin.is_contested(path),
                false => is_edited_on_host(origin, path, candidate)
                    .map_err(|error| Error::io("compare", origin.root().join(path), error))?,
            };
            contested.extend(is_contested.then(|| path.clone()));
        }
    }
    // The listing has times of change. Fetching gives times of modification, which builds go by.
    let present = Vec::from_iter(
        candidates.iter().filter(|(_, it)| it.now.is_some()).map(|(path, _)| path.clone()),
    );
    let mut spool = Spool::new(collector.spool.clone());
    let mut layer = BTreeMap::from_iter(candidates.into_keys().map(|path| (path, None)));
    layer.extend(collector.fetch(&present, &mut spool).await?);
    Ok(Frozen { base, layer: without_orphans(layer), contested, spool, taken })
}

/// What is beneath a path that is no directory goes with that path.
fn without_orphans(layer: BTreeMap<PathBuf, Item>) -> BTreeMap<PathBuf, Item> {
    let mut kept = BTreeMap::new();
    for (path, item) in layer {
        if super::has_directory_above(&kept, &path) {
            kept.insert(path, item.filter(|(entry, _)| entry.kind != EntryKind::Special));
        }
    }
    kept
}
