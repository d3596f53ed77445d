//! Keeps a large directory from making a freeze unusable.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cofferdam_layers::{Directory, LayerStore};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{ByteSize, Error, Result};

use super::copying::NewFiles;
use crate::HostWorkspace;
use crate::git::control::is_object;

/// A cold build is slow but never wrong, so a cache that would take more copying is left out.
const LARGEST_CACHE: ByteSize = ByteSize::gib(1);
/// A file of this size is looked at for its holes.
const LARGE_FILE: u64 = 16 << 20;
const MOST_NAMED: usize = 3;

/// Each file that would have to be copied, with the bytes that this takes.
fn to_copy(scanned: &HostWorkspace, changed: &NewFiles) -> Vec<(PathBuf, u64)> {
    let mut files = Vec::new();
    for (path, file) in changed {
        let mut size = file.size;
        if size > LARGE_FILE
            && let Ok(Some(status)) = scanned.directory.status(path)
        {
            size = size.min(status.allocated);
        }
        files.push((path.clone(), size));
    }
    files
}

/// Leaves out the files that cost no room: all of them where there are reflinks, and else git's objects
/// where those can be linked.
fn really_copied(
    scanned: &HostWorkspace,
    mut files: Vec<(PathBuf, u64)>,
    layers: &LayerStore,
) -> Vec<(PathBuf, u64)> {
    let draft = layers.draft();
    let largest = files.iter().max_by_key(|(_, size)| *size);
    let probe = largest.and_then(|(path, _)| scanned.directory.open_file(path).ok());
    if probe.is_some_and(|probe| draft.can_share_blocks_with(&probe)) {
        return Vec::new();
    }
    let object = files.iter().find(|(path, _)| is_object(path));
    if object.is_some_and(|(path, _)| draft.link(path, &scanned.directory, path).is_ok()) {
        files.retain(|(path, _)| !is_object(path));
    }
    files
}

fn total(files: &[(PathBuf, u64)]) -> u64 {
    files.iter().map(|(_, size)| *size).fold(0, u64::saturating_add)
}

/// Takes the largest build caches out of the wanted tree until the rest fit. Returns a note on each.
pub(super) fn leave_out_large_caches(
    scanned: &HostWorkspace,
    wanted: &mut Directory,
    changed: &NewFiles,
    layers: &LayerStore,
) -> Vec<String> {
    let files = to_copy(scanned, changed);
    if total(&files) <= LARGEST_CACHE.as_u64() {
        return Vec::new();
    }
    // A virtual environment has the tag too, and no build makes it again.
    let is_cache = |path: &&Path| {
        let has = |name: &str| wanted.file(&path.join(name)).is_some();
        path.file_name().is_some() && has("CACHEDIR.TAG") && !has("pyvenv.cfg")
    };
    let mut sizes: BTreeMap<PathBuf, u64> = BTreeMap::new();
    for (path, size) in really_copied(scanned, files, layers) {
        if let Some(cache) = path.ancestors().skip(1).filter(is_cache).last() {
            *sizes.entry(cache.into()).or_default() += size;
        }
    }
    let mut rest: u64 = sizes.values().sum();
    let mut notes = Vec::new();
    for (cache, size) in largest_first(sizes) {
        if rest <= LARGEST_CACHE.as_u64() {
            break;
        }
        rest -= size;
        wanted.graft(&cache, None);
        notes.push(format!(
            "{}/ is left out, because it is a build cache of {}; a build inside starts cold",
            printable(cache),
            rounded(size)
        ));
    }
    notes
}

/// Refuses a freeze that would copy more than the limit, before anything is copied.
pub(super) fn check(
    scanned: &HostWorkspace,
    changed: &NewFiles,
    layers: &LayerStore,
    limit: ByteSize,
) -> Result<()> {
    let files = to_copy(scanned, changed);
    if total(&files) <= limit.as_u64() {
        return Ok(());
    }
    let files = really_copied(scanned, files, layers);
    if total(&files) <= limit.as_u64() {
        return Ok(());
    }
    let mut sizes: BTreeMap<PathBuf, u64> = BTreeMap::new();
    for (path, size) in &files {
        *sizes.entry(path.iter().take(1).collect()).or_default() += size;
    }
    let largest = largest_first(sizes).into_iter().take(MOST_NAMED);
    Err(Error::TooLargeToCopy {
        directory: scanned.root().into(),
        size: rounded(total(&files)),
        largest: largest.map(|(path, size)| (path, rounded(size))).collect(),
    })
}

fn largest_first(sizes: BTreeMap<PathBuf, u64>) -> Vec<(PathBuf, u64)> {
    let mut sizes = Vec::from_iter(sizes);
    sizes.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    sizes
}

fn rounded(size: u64) -> ByteSize {
    ByteSize::bytes(size.next_multiple_of(1 << 20))
}
