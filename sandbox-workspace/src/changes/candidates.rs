//! From a sandbox's listing to every path that may differ. No I/O.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use crate::scan::{Listed, Listing};
use crate::{Entry, EntryKind};

#[derive(Clone)]
pub(crate) struct Candidate {
    /// What the path was at the start.
    pub(crate) was: Option<Listed>,
    /// What the sandbox has there.
    pub(crate) now: Option<Entry>,
}

impl Candidate {
    pub(crate) fn is_file(&self) -> bool {
        let kind = self.now.as_ref().map(|entry| &entry.kind);
        matches!(kind, Some(EntryKind::File | EntryKind::WrittenFile { .. } | EntryKind::Untouched))
    }
}

/// The paths that may have changed, sorted so that parents come first.
pub(crate) type Candidates = BTreeMap<PathBuf, Candidate>;

/// `added` are paths that an earlier apply added. They are in no listing of the start, and leave no
/// trace when the sandbox removes them. Fails if the entries are not those of a tree.
pub(crate) fn find<'a>(
    entries: Vec<Entry>,
    start: &Listing,
    added: impl Iterator<Item = &'a PathBuf>,
) -> Result<Candidates, String> {
    let listed: BTreeMap<PathBuf, Entry> =
        entries.into_iter().map(|entry| (entry.path.clone(), entry)).collect();
    let mut found = originals_in_listed_directories(&listed, start)?;
    for path in added {
        found.entry(path.clone()).or_insert(Candidate { was: None, now: None });
    }
    for (path, entry) in listed {
        let was = found.remove(&path).and_then(|candidate| candidate.was);
        let is_root = path.as_os_str().is_empty();
        if is_root || (entry.kind == EntryKind::Untouched && was.is_some()) {
            continue;
        }
        let now = (entry.kind != EntryKind::Removed).then_some(entry);
        found.insert(path, Candidate { was, now });
    }
    Ok(found)
}

/// The paths of the start that are listed again, or that are gone with a directory.
fn originals_in_listed_directories(
    listed: &BTreeMap<PathBuf, Entry>,
    start: &Listing,
) -> Result<Candidates, String> {
    let is_directory =
        |entry: &Entry| matches!(entry.kind, EntryKind::Directory | EntryKind::WholeDirectory);
    let mut found = Candidates::new();
    let mut whole: HashSet<&Path> = HashSet::new();
    for (path, entry) in listed {
        let is_in_tree = match path.parent() {
            Some(parent) => listed.get(parent).is_some_and(is_directory),
            None => is_directory(entry),
        };
        if !is_in_tree {
            return Err(format!("it listed {path:?} outside any directory"));
        }
        if entry.kind == EntryKind::TooDeep {
            continue;
        }
        let is_whole = entry.kind != EntryKind::Directory
            || path.parent().is_some_and(|parent| whole.contains(parent));
        if is_whole && is_directory(entry) {
            whole.insert(path);
        }
        for (name, was) in start.children(path) {
            let child = path.join(name);
            if listed.contains_key(&child) {
                found.insert(child, Candidate { was: Some(was), now: None });
            } else if is_whole {
                for (gone, was) in start.descendants(&child).into_iter().chain([(child, was)]) {
                    found.insert(gone, Candidate { was: Some(was), now: None });
                }
            }
        }
    }
    Ok(found)
}
