//! Finds which candidates really differ from the host's files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::PoisonError;

use cofferdam_core::{Error, FileType, Result, Withheld};

use super::candidates::{Candidate, Candidates};
use super::node::{Node, is_same, look_alike};
use super::spool::Spool;
use super::store::Difference;
use super::{Collector, Detail};
use crate::git::control::{is_control_file, within_git};
use crate::git::index;
use crate::workspace::Origin;

/// For a directory that the sandbox writes directly: whatever it wrote counts as changed.
pub(super) fn without_content(candidates: Candidates, origin: Option<&Origin>) -> Vec<Difference> {
    let difference = |(path, Candidate { was, now })| Difference {
        path,
        old: was.map(Node::of_type),
        new: now.as_ref().map(Node::from_entry),
        edited_on_host: false,
        withheld: None,
    };
    let is_directory = |node: &Option<Node>| node.as_ref().is_some_and(Node::is_directory);
    let is_change = |found: &Difference| !(is_directory(&found.old) && is_directory(&found.new));
    // What covers a secret is new, but the sandbox cannot have written it.
    let is_cover = |path: &Path| {
        origin.is_some_and(|origin| origin.edits.contains_key(path)) && !index::is_index(path)
    };
    candidates
        .into_iter()
        .filter(|(path, _)| !is_cover(path))
        .map(difference)
        .filter(is_change)
        .collect()
}

pub(super) async fn with_content(
    collector: &Collector,
    candidates: Candidates,
    detail: Detail,
    spool: &mut Spool,
) -> Result<Vec<Difference>> {
    let origin = collector.origin.as_deref();
    let failed = |path: &Path, error| {
        Error::io("compare", origin.map_or(path.into(), |origin| origin.root().join(path)), error)
    };

    let mut found = BTreeMap::new();
    for (path, candidate) in candidates {
        let difference = inspect(origin, &path, candidate).map_err(|error| failed(&path, error))?;
        found.extend(difference.map(|difference| (path, difference)));
    }
    let needs_content = |found: &&Difference| {
        let is_edit = origin.is_some_and(|origin| origin.edits.contains_key(&found.path));
        let is_file = matches!(found.new, Some(Node::File { .. }));
        is_file
            && (detail == Detail::Content
                || is_edit
                || look_alike(&found.path, found.old.as_ref(), found.new.as_ref()))
    };
    let paths: Vec<_> =
        found.values().filter(needs_content).map(|found| found.path.clone()).collect();
    for (path, item) in collector.fetch(&paths, spool).await? {
        let node = item.map(|(entry, content)| match Node::from_entry(&entry) {
            Node::File { mode, .. } => Node::File { mode, content },
            other => other,
        });
        found.entry(path).and_modify(|difference| difference.new = node);
    }

    let mut differences = Vec::new();
    for (path, mut difference) in found {
        if settle(origin, &mut difference, detail, spool).map_err(|error| failed(&path, error))? {
            differences.push(difference);
        }
    }
    Ok(differences)
}

/// Looks at the host's side. Nothing if the path must not be reported.
fn inspect(
    origin: Option<&Origin>,
    path: &Path,
    Candidate { was, now }: Candidate,
) -> io::Result<Option<Difference>> {
    let new = now.as_ref().map(Node::from_entry);
    let mut difference =
        Difference { path: path.into(), old: None, new, edited_on_host: false, withheld: None };
    let Some(origin) = origin else { return Ok(Some(difference)) };

    let holds_hidden = || {
        origin
            .edits
            .range(path.to_owned()..)
            .take_while(|(edited, _)| edited.starts_with(path))
            .any(|(edited, _)| !index::is_index(edited))
    };
    if difference.new.is_none()
        && (origin.hides(path) || holds_hidden() || was == Some(FileType::Special))
    {
        return Ok(None);
    }
    if origin.hides(path) {
        return Ok(Some(Difference { withheld: Some(Withheld::HiddenOnHost), ..difference }));
    }
    let (old, changed) = Node::on_host(&origin.directory, path)?.unzip();
    let applied = origin.applied.lock().unwrap_or_else(PoisonError::into_inner).get(path).copied();
    let is_as_left = match applied {
        Some(stamp) => stamp == changed,
        None => {
            was == old.as_ref().map(Node::file_type)
                && changed.is_none_or(|changed| changed <= origin.started)
        }
    };
    // A directory's time changes with its children, which are judged by themselves.
    let is_still_directory = old.as_ref().is_some_and(Node::is_directory)
        && (was == Some(FileType::Directory) || applied.is_some());
    let has_original = applied.is_none() && original_index(origin, path).is_some();
    difference.edited_on_host = !(is_as_left || is_still_directory || has_original);
    difference.old = old;
    Ok(Some(difference))
}

/// Whether the user has changed a path since the sandbox started.
pub(crate) fn is_edited_on_host(
    origin: &Origin,
    path: &Path,
    candidate: &Candidate,
) -> io::Result<bool> {
    let candidate = Candidate { was: candidate.was, now: candidate.now.clone() };
    let is_edited =
        inspect(Some(origin), path, candidate)?.is_some_and(|found| found.edited_on_host);
    Ok(is_edited || origin.is_contested(path))
}

fn original_index<'a>(origin: &'a Origin, path: &Path) -> Option<&'a File> {
    let is_applied =
        || origin.applied.lock().unwrap_or_else(PoisonError::into_inner).contains_key(path);
    origin.git_index.as_ref().filter(|_| path == Path::new(index::PATH) && !is_applied())
}

/// Returns whether it is a difference, and if so stores the old content and decides on withholding.
fn settle(
    origin: Option<&Origin>,
    difference: &mut Difference,
    detail: Detail,
    spool: &mut Spool,
) -> io::Result<bool> {
    let Difference { path, old, new, withheld, .. } = difference;
    if let Some(origin) = origin.filter(|_| withheld.is_none()) {
        if let (Some(Some(shown)), Some(Node::File { content, .. })) =
            (origin.edits.get(path), &mut *new)
        {
            let is_small = content.length <= index::LARGEST;
            let bytes = if is_small { spool.read(*content)? } else { Vec::new() };
            if bytes == *shown {
                return Ok(false);
            }
            // The marks that we set for the sandbox must not reach the host's index.
            let work_tree = path.ancestors().nth(2).unwrap_or(path);
            if let Some(unmarked) = index::assume_unchanged(bytes, false, |tracked| {
                origin.hides(&work_tree.join(tracked))
            }) {
                *content = spool.store(&unmarked[..])?;
            }
        }
        let open = || match original_index(origin, path) {
            // Opened anew, to read from the start without disturbing other readers.
            Some(file) => File::open(format!("/proc/self/fd/{}", file.as_raw_fd())),
            None => origin.directory.open_file(path),
        };
        if is_same(path, (old.as_ref(), open), (new.as_ref(), spool))? {
            return Ok(false);
        }
        if origin.edits.contains_key(path) && !index::is_index(path) {
            *withheld = Some(Withheld::HiddenOnHost);
        } else if let (Some(Node::File { content, .. }), Detail::Content) = (&mut *old, detail) {
            *content = spool.store(open()?)?;
        }
    }
    let is_link_in_git = matches!(new, Some(Node::Symlink(_))) && within_git(path).is_some();
    let is_directory = [&*old, &*new].into_iter().flatten().all(Node::is_directory);
    *withheld = withheld
        .or((*new == Some(Node::Special)).then_some(Withheld::SpecialFile))
        .or((is_link_in_git || (!is_directory && is_control_file(path)))
            .then_some(Withheld::GitControlFile));
    Ok(old.is_some() || new.is_some())
}
