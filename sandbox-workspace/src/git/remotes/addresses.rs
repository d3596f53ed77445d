//! Which remotes a repository has, and where they led when some work began.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use cofferdam_layers::format::{Durability, Format};
use cofferdam_runtime::network::HOST_REMOTE;
use cofferdam_runtime::{Error, Result};

use super::upstream::Upstream;
use crate::git::settings::Listing;

const REMOTES: Format = Format { name: "remotes", version: 1 };

/// The remotes of the repository at the top of a directory that the host can lend to a sandbox. This call blocks.
pub fn remotes_of(directory: &Path) -> BTreeSet<String> {
    if !directory.join(".git").exists() {
        return BTreeSet::new();
    }
    // Where git cannot say, it could not talk to a remote either.
    let output = Listing::command(directory).and_then(|mut git| Ok(git.output()?.stdout));
    let listing = Listing::new(&output.unwrap_or_default());
    let keys = listing.settings().map(|(key, _)| key);
    let names = keys.filter_map(|key| key.strip_prefix("remote.")?.strip_suffix(".url"));
    let can_be_lent = |name: &&str| {
        // A partial clone asks for single files, which a mirror does not hand out.
        let is_partial = listing.values(&format!("remote.{name}.promisor")).next().is_some();
        let is_plain = cofferdam_runtime::text::check_name(name, 255).is_ok();
        is_plain && !is_partial && *name != HOST_REMOTE
    };
    names.filter(can_be_lent).map(Into::into).collect()
}

/// Rules name a remote, and were meant for where it led then. So the work records each address at its first
/// use, and a remote that leads elsewhere now is taken out. Returns a note for each of those.
pub(super) fn keep_those_recorded(
    work: &Path,
    upstreams: &mut BTreeMap<String, Upstream>,
) -> Result<Vec<String>> {
    if upstreams.is_empty() {
        return Ok(Vec::new());
    }
    let failed = |error| Error::io("record the remotes in", work, error);
    let before: BTreeMap<String, [String; 2]> =
        REMOTES.read(work).map_err(failed)?.unwrap_or_default();
    let mut recorded = before.clone();
    let mut notes = Vec::new();
    upstreams.retain(|name, upstream| {
        let first = recorded.entry(name.clone()).or_insert_with(|| upstream.addresses());
        let is_the_same = *first == upstream.addresses();
        if !is_the_same {
            notes.push(format!("the remote {name} is closed, as it has another address than when this work began; new work can use it"));
        }
        is_the_same
    });
    if recorded != before {
        REMOTES.write(work, &recorded, Durability::Synced).map_err(failed)?;
    }
    Ok(notes)
}
