//! Clears away what dead processes left, but never work that has yet to be saved.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use cofferdam_leftovers::{LEASE, abandoned_in, has_label, remove_tree};

use crate::apply::recovery;

/// A link with this suffix marks the directory beside it as a sandbox's work. It leads to the record.
pub(crate) const KEEP_SUFFIX: &str = ".keep";

/// Whether a sandbox's scratch directory holds work that its store has yet to fetch.
pub fn holds_kept_work(scratch: &Path) -> bool {
    let entries = fs::read_dir(scratch).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).any(|link| {
        let kept = link.to_str().and_then(|link| link.strip_suffix(KEEP_SUFFIX));
        link.is_symlink() && link.exists() && kept.is_some_and(|kept| Path::new(kept).exists())
    })
}

/// Removes what is [abandoned](abandoned_in) in these directories, and settles the applies that were
/// cut off. Describes each. This call blocks.
pub fn sweep(parents: impl IntoIterator<Item = PathBuf>) -> cofferdam_runtime::Result<Vec<String>> {
    let mut parents: Vec<PathBuf> = parents.into_iter().collect();
    parents.sort();
    parents.dedup();
    let mut removed = Vec::new();
    for parent in parents {
        for outcome in recovery::recover_all(&parent) {
            match outcome {
                Ok(description) => removed.push(description),
                // One project's trouble must not hold up the rest. Its next use names it again.
                Err(error) => tracing::warn!(%error, "an apply that was cut off is left as it is"),
            }
        }
        for path in abandoned_in(&parent) {
            // A journal goes only with its apply, and a receipt only with its lease.
            if has_label(&path, recovery::JOURNAL_LABEL)
                || has_label(&path, LEASE)
                || holds_kept_work(&path)
            {
                continue;
            }
            match remove_tree(&path) {
                Ok(()) => {
                    removed.push(format!("directory {}", cofferdam_runtime::text::printable(&path)))
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(cofferdam_runtime::Error::io("remove", path, error)),
            }
        }
    }
    Ok(removed)
}
