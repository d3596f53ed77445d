//! Which remotes a repository has, and where they led when some work began.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use cofferdam_leftovers::{Readers, write_whole};
use cofferdam_runtime::network::HOST_REMOTE;
use cofferdam_runtime::{Error, Result};

use super::upstream::Upstream;
use crate::git::settings::Listing;

/// The remotes of the repository at the top of a directory that the host can lend to a sandbox. This call blocks.
pub fn remotes_of(directory: &Path) -> BTreeSet<String> {
    if !directory.join(".git").exists() {
        return BTreeSet::new();
    }
    // Where git cannot say, it could not talk to a remote either.
    let output = Listing::command(directory).output().map(|output| output.stdout);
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
    let file = work.join("remotes");
    let failed = |error| Error::io("record the remotes in", &file, error);
    let before = read(&file).map_err(failed)?;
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
        let text = serde_json::json!(recorded).to_string();
        write_whole(&file, Readers::Owner, |mut out| out.write_all(text.as_bytes()))
            .map_err(failed)?;
    }
    Ok(notes)
}

fn read(file: &Path) -> io::Result<BTreeMap<String, [String; 2]>> {
    match std::fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(BTreeMap::new()),
        text => Ok(serde_json::from_slice(&text?)?),
    }
}
