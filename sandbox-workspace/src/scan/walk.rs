//! One pass over a tree, which finds its names and its secrets. A large tree gets more threads.
//!
//! It reads directories and leaves files alone, but for the suspicious ones: a `stat` of each would
//! take several times as long.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use cofferdam_core::FileType;

use super::listing::{Directory, Listed, Listing};
use super::secrets::{self, Patterns, SNIFFED};
use super::{Edits, Survey};
use crate::git::config;
use crate::host_dir::{self, HostDir, Status};
use crate::sys;

/// Entries that one thread reads before others are worth starting.
const ENTRIES_BEFORE_THREADS: usize = 1000;
const MOST_THREADS: usize = 8;
/// Files whose owner is checked.
const OWNER_SAMPLE: usize = 128;

pub(super) struct Tree<'a> {
    pub(super) root: &'a Path,
    pub(super) directory: &'a HostDir,
    pub(super) status: Status,
    pub(super) patterns: &'a Patterns,
    /// Whether the root itself is a git directory.
    pub(super) is_git: bool,
}

#[derive(Default)]
pub(super) struct Found {
    pub(super) listing: Listing,
    pub(super) edits: Edits,
    pub(super) survey: Survey,
    pub(super) git_files: Vec<PathBuf>,
    entries: usize,
}

pub(super) fn walk(tree: &Tree<'_>) -> io::Result<Found> {
    let mut found = Found::default();
    let mut pending = vec![PathBuf::new()];
    while found.entries < ENTRIES_BEFORE_THREADS
        && let Some(directory) = pending.pop()
    {
        found.visit(tree, directory, &mut pending)?;
    }
    if !pending.is_empty() {
        walk_in_threads(tree, pending, &mut found)?;
    }
    // A link's target can be hidden after it was entered.
    let hidden = found.edits.iter().filter(|(_, content)| content.is_none());
    let hidden: BTreeSet<PathBuf> = hidden.map(|(path, _)| path.clone()).collect();
    found.edits.retain(|path, _| !path.ancestors().skip(1).any(|above| hidden.contains(above)));
    Ok(found)
}

fn walk_in_threads(tree: &Tree<'_>, pending: Vec<PathBuf>, found: &mut Found) -> io::Result<()> {
    let state = Mutex::new(QueueState { pending, being_read: 0 });
    let queue = Queue { state, changed: Condvar::new() };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    thread::scope(|scope| {
        // A thread that cannot be started leaves more work for the others.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, || queue.work(tree)).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        found.merge(queue.work(tree)?);
        for helper in helpers {
            found.merge(helper.join().map_err(|_| io::Error::other("a scan failed"))??);
        }
        Ok(())
    })
}

struct Queue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

struct QueueState {
    pending: Vec<PathBuf>,
    being_read: usize,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, tree: &Tree<'_>) -> io::Result<Found> {
        let mut found = Found { entries: ENTRIES_BEFORE_THREADS, ..Found::default() };
        let mut children = Vec::new();
        loop {
            let must_wait =
                |state: &mut QueueState| state.pending.is_empty() && state.being_read > 0;
            let waited = self.changed.wait_while(self.lock(), must_wait);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(directory) = state.pending.pop() else { return Ok(found) };
            state.being_read += 1;
            drop(state);

            let result = found.visit(tree, directory, &mut children);

            let mut state = self.lock();
            let others_may_wait = state.pending.is_empty();
            state.pending.append(&mut children);
            state.being_read -= 1;
            if others_may_wait {
                self.changed.notify_all();
            }
            result?;
        }
    }
}

impl Found {
    fn merge(&mut self, other: Self) {
        self.listing.merge(other.listing);
        self.edits.extend(other.edits);
        self.git_files.extend(other.git_files);
        self.survey.other_owners.extend(other.survey.other_owners);
        self.survey.mount_point = self.survey.mount_point.take().or(other.survey.mount_point);
        self.survey.endpoints.extend(other.survey.endpoints);
        self.survey.git_directories.extend(other.survey.git_directories);
    }

    fn visit(
        &mut self,
        tree: &Tree<'_>,
        path: PathBuf,
        pending: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let is_root = path.as_os_str().is_empty();
        let opened = match tree.directory.open_directory(&path) {
            Ok(opened) => opened,
            Err(error) => {
                match error.kind() {
                    ErrorKind::NotFound if !is_root => {}
                    // We cannot know what is in it, and the sandbox might make it readable.
                    ErrorKind::PermissionDenied | ErrorKind::InvalidFilename if !is_root => {
                        self.edits.insert(path, None);
                    }
                    _ => {
                        let cause = format!("cannot list ./{}: {error}", path.display());
                        return Err(io::Error::other(cause));
                    }
                }
                return Ok(());
            }
        };
        let status = Status::of_file(&opened)?;
        self.note_owner(tree, status.owner, || path.clone());
        if status.device != tree.status.device {
            self.survey.mount_point.get_or_insert_with(|| path.clone());
        }
        let is_in_git = tree.is_git || path.iter().any(|name| name == ".git");

        let mut directory = Directory::new(status.mode & 0o777, status.inode);
        sys::read_directory(&opened, |name, raw_type, inode| {
            let child = || path.join(name);
            let mut file_type = host_dir::file_type(raw_type);
            self.entries += 1;
            if raw_type == rustix::fs::FileType::Unknown || self.entries <= OWNER_SAMPLE {
                let Ok(stat) =
                    rustix::fs::statat(&opened, name, rustix::fs::AtFlags::SYMLINK_NOFOLLOW)
                else {
                    return;
                };
                self.note_owner(tree, (stat.st_uid, stat.st_gid), child);
                file_type = host_dir::file_type(rustix::fs::FileType::from_raw_mode(stat.st_mode));
            }
            if self.conceal(tree, name.as_bytes(), file_type, is_in_git, &child) {
                return;
            }
            directory.push(name, Listed { file_type, inode });
            match (file_type, name.as_bytes()) {
                (FileType::Directory, b".git") => self.survey.git_directories.push(child()),
                (FileType::File, b".git") => self.git_files.push(child()),
                (FileType::Special, _) => self.survey.endpoints.push(child()),
                _ => {}
            }
            if file_type == FileType::Directory {
                pending.push(child());
            }
        })?;
        self.listing.insert(path, directory);
        Ok(())
    }

    fn note_owner(&mut self, tree: &Tree<'_>, owner: (u32, u32), path: impl FnOnce() -> PathBuf) {
        if owner != tree.status.owner {
            self.survey.other_owners.entry(owner).or_insert_with(path);
        }
    }

    /// Records any edit that this entry needs. Returns whether it is hidden.
    fn conceal(
        &mut self,
        tree: &Tree<'_>,
        name: &[u8],
        file_type: FileType,
        is_in_git: bool,
        path: &dyn Fn() -> PathBuf,
    ) -> bool {
        let is_directory = file_type == FileType::Directory;
        // What a link with a secret's name leads to is as secret, if that is in the tree.
        let target = || {
            let resolved = tree.root.join(path()).canonicalize().ok()?;
            resolved.strip_prefix(tree.root).ok().map(Path::to_owned)
        };
        let is_hidden = match tree.patterns.hides(path, is_directory) {
            Some(ruling) => ruling,
            None if is_in_git => {
                if file_type == FileType::File && matches!(name, b"config" | b"config.worktree") {
                    self.scrub_git_config(tree, path());
                }
                matches!(name, b"credentials" | b".git-credentials")
                    && path().ends_with(Path::new(".git").join(OsStr::from_bytes(name)))
            }
            None if is_directory => secrets::is_secret_directory(name),
            None if file_type == FileType::Symlink => {
                // A link to a directory is no secret: `.env` can be a Python environment.
                let read = || tree.directory.read(&target()?, SNIFFED).ok();
                secrets::secret_likelihood(name).holds(|| read().or(Some(Vec::new())))
                    && !tree.root.join(path()).is_dir()
            }
            None => secrets::secret_likelihood(name)
                .holds(|| tree.directory.read(&path(), SNIFFED).ok()),
        };
        if !is_hidden {
            return false;
        }
        self.edits.insert(path(), None);
        if file_type == FileType::Symlink
            && let Some(target) = target().filter(|target| target.file_name().is_some())
        {
            self.edits.insert(target, None);
        }
        true
    }

    fn scrub_git_config(&mut self, tree: &Tree<'_>, path: PathBuf) {
        let Ok(content) = tree.directory.read(&path, config::LARGEST) else {
            // We cannot take the credentials out of what we cannot read.
            self.edits.insert(path, None);
            return;
        };
        if let Some(scrubbed) = config::without_credentials(&content) {
            self.edits.insert(path, Some(scrubbed));
        }
    }
}
