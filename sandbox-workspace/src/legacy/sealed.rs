//! Reads the list of changes that sealed work is.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use cofferdam_layers::format::{StoredPath, damaged};
use cofferdam_layers::paths::is_safe_path;
use cofferdam_layers::{Directory, HostDir, Node, RegularFile, read_in_place};
use cofferdam_runtime::Withheld;
use serde::Deserialize;

use super::CHANGES;
use super::stored::{Blob, OldNode, OldRepositoryChange, Place};
use crate::changes::{Changeset, Difference, danger_of};
use crate::git::export::Commits;
use crate::git::quarantine::Quarantine;
use crate::git::repository::Repository;
use crate::git::view::View;
use crate::private::temporary_layers;
use crate::saved::WorkDirectory;
use crate::state::Part;

#[derive(Deserialize)]
struct Sealed {
    spool_number: u64,
    differences: Vec<OldDifference>,
    repositories: Vec<OldRepositoryChange>,
    notes: Vec<String>,
    patch_prefix: StoredPath,
    is_sha256: bool,
}

#[derive(Deserialize)]
struct OldDifference {
    path: StoredPath,
    old: Option<OldNode>,
    new: Option<OldNode>,
    /// The reasons were stored in the order in which this type has them.
    withheld: Option<Withheld>,
    is_ignored: bool,
    _parent_inode: Option<u64>,
}

/// Work that had nothing to save has no list, and so no changes.
pub(crate) fn read_changes(work: &WorkDirectory) -> io::Result<Changeset> {
    let Some(sealed) = CHANGES.read::<Sealed>(work.path())? else {
        return Ok(Changeset::default());
    };
    let spool_name = format!("content-{}", sealed.spool_number);
    let spool = HostDir::open(work.path())?.open_file(spool_name.as_ref()).map_err(damaged)?;
    let mut layer = Directory::default();
    if work.path().join("layer").is_dir() {
        layer = read_in_place(&work.path().join("layer"), &layer)?;
    }
    let olds = temporary_layers().draft();
    let news = temporary_layers().draft();
    let mut differences = Vec::new();
    for OldDifference { path: StoredPath(path), old, new, withheld, is_ignored, .. } in
        sealed.differences
    {
        if path.file_name().is_none() || !is_safe_path(&path) {
            return Err(damaged(format_args!("it has the unsafe path {path:?}")));
        }
        let old = old.map(|old| old.to_node(&path, &spool, &olds)).transpose()?;
        let new = match new {
            Some(OldNode::File {
                mode,
                content: content @ Blob { place: Place::Layer, .. },
                ..
            }) => Some(from_layer(&layer, &path, mode, content)?),
            new => new.map(|new| new.to_node(&path, &spool, &news)).transpose()?,
        };
        let difference = Difference { is_ignored, ..Difference::new(path, old, new) };
        differences
            .push(Difference { withheld: withheld.or(danger_of(&difference)), ..difference });
    }
    differences.sort_by(|first, second| first.path.cmp(&second.path));
    if !is_safe_path(&sealed.patch_prefix.0) {
        return Err(damaged("it has an unsafe path"));
    }
    Ok(Changeset {
        differences,
        repositories: sealed
            .repositories
            .iter()
            .map(|old| to_commits(old, &spool))
            .collect::<io::Result<_>>()?,
        notes: sealed.notes,
        patch_prefix: sealed.patch_prefix.0,
        is_sha256: sealed.is_sha256,
        basis: None,
        is_of_a_step: false,
    })
}

fn from_layer(layer: &Directory, path: &Path, mode: u32, blob: Blob) -> io::Result<Node> {
    let file = layer.file(path).filter(|file| file.size == blob.length);
    let file = file.ok_or_else(|| damaged(format_args!("the content of {path:?} is missing")))?;
    if blob.digest.is_some() {
        blob.check(file.open(path)?)?;
    }
    Ok(Node::File(RegularFile { mode: mode & 0o777, ..file.clone() }))
}

fn to_commits(old: &OldRepositoryChange, spool: &File) -> io::Result<Commits> {
    let change = old.to_change();
    if !change.is_well_formed() {
        return Err(damaged("it names a repository or a branch in an unsafe way"));
    }
    let repository = Repository {
        work_tree: change.work_tree.clone(),
        part: Part::Workspace,
        common: change.dot_git(),
        own: Default::default(),
        is_sha256: change.is_sha256,
        has_reftable: false,
    };
    let quarantine = Quarantine::new(&repository, &[], None)?;
    if let Some(pack) = old.pack {
        let git = View::new(&quarantine, &Directory::default())?.git;
        std::fs::write(git.directory().join("HEAD"), "ref: refs/heads/main\n")?;
        git.bytes(&["index-pack", "--stdin"], pack.reader(spool)?)?;
    }
    let quarantine = Arc::new(quarantine);
    Ok(Commits { change, quarantine, large_files: Vec::new(), unfinished: None, notes: Vec::new() })
}
