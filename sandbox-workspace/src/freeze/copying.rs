//! Copies the files that a base lacks, on several threads.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cofferdam_layers::{
    Directory, Draft, LayerStore, Node, RegularFile, Snapshot, Status, Unequal, is_missing,
};
use cofferdam_runtime::WorkStage;

use super::{indexes, is_git_object};
use crate::HostWorkspace;
use crate::blocking::{Job, in_threads};
use crate::git::control::within_git;
use crate::git::repository::Repository;
use crate::state::Part;

/// Neighbours go to one thread, so that two threads seldom wait for one directory.
const BATCH: usize = 256;

/// How often a file is copied, if it keeps changing meanwhile.
const MOST_COPIES: usize = 3;

/// Which files are shared with the directory by a hard link. A link to any other would let a later
/// write show through.
#[derive(Clone, Copy)]
pub(crate) enum Sharing {
    Nothing,
    Objects(Part),
    Everything,
}

pub(super) struct Copier<'a> {
    pub(super) layers: &'a LayerStore,
    pub(super) sharing: Sharing,
    pub(super) job: &'a Job,
    /// The repositories whose indexes are in this tree.
    pub(super) repositories: &'a [Repository],
    /// The frozen workspace, if this tree is the git directory that it points to.
    pub(super) workspace: Option<&'a Directory>,
}

type Copied<'a> = (&'a (PathBuf, RegularFile), io::Result<RegularFile>);

/// The files that one tree has and another lacks, as a scan has listed them.
pub(super) type NewFiles = [(PathBuf, RegularFile)];

/// The regular files on the new side of a comparison.
pub(super) fn new_files(differences: Vec<Unequal<'_>>) -> Vec<(PathBuf, RegularFile)> {
    let new_file = |found: Unequal<'_>| Some((found.path, found.new?.as_file()?.clone()));
    differences.into_iter().filter_map(new_file).collect()
}

impl<'s> Copier<'s> {
    pub(super) fn new(layers: &'s LayerStore, sharing: Sharing, job: &'s Job) -> Self {
        Self { layers, sharing, job, repositories: &[], workspace: None }
    }

    /// Makes a snapshot of the wanted tree, with as much as possible from the last one. `changed`
    /// are the files that the last one lacks.
    pub(super) fn copy_changes(
        &self,
        scanned: &mut HostWorkspace,
        mut wanted: Directory,
        last: &Snapshot,
        changed: &NewFiles,
    ) -> io::Result<Snapshot> {
        self.job.begin(WorkStage::Freezing);
        let draft = self.layers.draft();
        for ((path, listed), copied) in self.copy_all(scanned, changed, &draft)? {
            let is_as_listed = copied.as_ref().is_ok_and(|copy| copy.modified == listed.modified);
            let is_in_git = matches!(self.sharing, Sharing::Objects(Part::LinkedGit))
                || within_git(path).is_some();
            scanned.is_git_busy |= is_in_git && !is_as_listed;
            match copied {
                Ok(copy) => wanted.put(path, Some(Node::File(copy))),
                // The user has removed or replaced it since the scan.
                Err(error) if is_missing(&error) || error.kind() == ErrorKind::InvalidInput => {
                    wanted.put(path, None);
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    wanted.put(path, None);
                    scanned.hide(path);
                }
                Err(error) => return Err(about(path, &error)),
            }
        }
        for repository in self.repositories {
            let trees =
                self.workspace.map_or_else(|| vec![&wanted, last.tree()], |tree| vec![tree]);
            if let Some(index) = indexes::restamp(repository, &wanted, &trees, &draft)? {
                wanted.put(&repository.index_path(), Some(index));
            }
        }
        draft.publish(last, &wanted)
    }

    fn copy_all<'a>(
        &self,
        scanned: &HostWorkspace,
        files: &'a NewFiles,
        draft: &Draft,
    ) -> io::Result<Vec<Copied<'a>>> {
        let next_batch = AtomicUsize::new(0);
        let work = || -> io::Result<Vec<Copied<'a>>> {
            let mut done = Vec::new();
            while let Some(batch) = files.chunks(BATCH).nth(next_batch.fetch_add(1, Relaxed)) {
                for file in batch {
                    self.job.count_file()?;
                    match copy_file(scanned, &file.0, &file.1, draft, self.sharing) {
                        Err(error) if error.kind() == ErrorKind::StorageFull => return Err(error),
                        copied => done.push((file, copied)),
                    }
                }
            }
            Ok(done)
        };
        Ok(in_threads(files.len().div_ceil(BATCH), work)?.into_iter().flatten().collect())
    }
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("./{}: {error}", path.display()))
}

/// Gives a draft one file of a scan, as a sandbox is to see it.
pub(crate) fn copy_file(
    scanned: &HostWorkspace,
    path: &Path,
    listed: &RegularFile,
    draft: &Draft,
    sharing: Sharing,
) -> io::Result<RegularFile> {
    if let Some(Some(shown)) = scanned.edits.get(path) {
        return draft.add_version(path, listed.mode, listed.modified, listed.stamp, &shown[..]);
    }
    let is_shared = match sharing {
        Sharing::Nothing => false,
        Sharing::Objects(part) => is_git_object(part, path),
        Sharing::Everything => true,
    };
    // Another user's file would be nobody's inside. A link also fails between file systems.
    let can_be_linked = |status: Status| status.is_ours() && status.mode & 0o7400 == 0o400;
    if is_shared
        && scanned.directory.status(path)?.is_some_and(can_be_linked)
        && let Ok(content) = draft.link(path, &scanned.directory, path)
    {
        return Ok(RegularFile { content, ..listed.clone() });
    }
    let mut copies = 1;
    loop {
        let source = scanned.directory.open_file(path)?;
        let before = Status::of_file(&source)?;
        let mut copy = draft.copy(path, &source, &before)?;
        let after = Status::of_file(&source)?;
        let is_whole = after.stamp() == before.stamp() && after.size == before.size;
        // A stamp is kept only if the scan found it old enough to tell versions apart.
        let is_as_listed = is_shared || listed.stamp == Some(after.stamp());
        copy.stamp = if is_whole && is_as_listed { listed.stamp } else { None };
        if is_whole || copies == MOST_COPIES {
            return Ok(copy);
        }
        copies += 1;
    }
}
