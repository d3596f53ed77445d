//! Makes a frozen index of git's describe the frozen files.
//!
//! git knows a clean file by its inode, owner and change time, so it would read each copy once more. Telling
//! it to pass over those would be quicker still, but then it misses a file that is renamed over another of
//! the same size and age.

use std::io;
use std::path::Path;

use cofferdam_layers::{Directory, Draft, Node, RegularFile};

use crate::git::index;
use crate::git::repository::Repository;

/// The user and the group that an overlay shows for each frozen file.
const OWNER_INSIDE: u32 = 1000;

/// Returns the new index, if the draft has just taken the one in `holder`. `trees` have the files
/// of the workspace, and the first that has a file's content counts.
pub(super) fn restamp(
    repository: &Repository,
    holder: &Directory,
    trees: &[&Directory],
    draft: &Draft,
) -> io::Result<Option<Node>> {
    let path = repository.index_path();
    let is_new = |file: &&RegularFile| file.is_kept() && file.size <= index::LARGEST;
    let Some(copy) = holder.file(&path).filter(is_new) else { return Ok(None) };
    let stamp_of_copy = |entry: &index::IndexEntry<'_>| {
        let path: &Path = &repository.work_tree.join(entry.path);
        let file = trees.iter().filter_map(|tree| tree.file(path)).find(|file| file.is_kept())?;
        file.stamp.filter(|original| entry.has_stamp(*original))?;
        Some(file.status(path).ok()?.stamp())
    };
    let Some(content) = index::restamp(copy.read(&path)?, OWNER_INSIDE, stamp_of_copy) else {
        return Ok(None);
    };
    let file = draft.add_version(&path, copy.mode, copy.modified, copy.stamp, &content[..])?;
    Ok(Some(Node::File(file)))
}
