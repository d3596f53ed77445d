//! Copies the files that are dirty at the start, on a thread of its own, so that the start waits for
//! little of it. A file that the user changes before the thread has reached it has no known base.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

use cofferdam_core::{FileType, WorkProgress};
use tokio::sync::watch;

use super::originals::Note;
use super::{Bases, IgnoreRules, Originals};
use crate::blocking::Job;
use crate::changes::node::Node;
use crate::format::StoredPath;
use crate::git::repository::Repository;
use crate::scan::Listed;
use crate::{HostWorkspace, Status, Timestamp};

/// Larger files are seldom text that can be merged.
const LARGEST_COPY: u64 = 4 << 20;
const MOST_BYTES: u64 = 128 << 20;
/// In a tree of more directories, the thread first lets the sandbox start, and a short command end.
const SMALL_TREE: usize = 400;
const HEAD_START: Duration = Duration::from_millis(100);
/// In a small tree, the start waits until this many files have been looked at, or bytes copied.
const FIRST_FILES: usize = 64;
const FIRST_BYTES: u64 = 1 << 20;

/// Dropping this value stops the thread.
#[derive(Debug)]
pub(crate) struct Copying {
    stop: WorkProgress,
    thread: Option<Thread>,
    /// Closed once the first files are done.
    first_files: watch::Receiver<()>,
}

impl Copying {
    pub(crate) fn start(workspace: Arc<HostWorkspace>, originals: Arc<Originals>) -> Self {
        let stop = WorkProgress::new();
        let job = Job::new(&stop);
        let (awaited, first_files) = watch::channel(());
        let is_small = workspace.listing.directory_count() <= SMALL_TREE;
        let awaited = is_small.then_some(awaited);
        let spawned = thread::Builder::new().name("cofferdam-base".into()).spawn(move || {
            if !is_small {
                thread::park_timeout(HEAD_START);
            }
            if let Err(error) = copy_dirty_files(&workspace, &originals, awaited, &job) {
                tracing::debug!(%error, "not all dirty files were copied");
            }
        });
        // Without the thread, more edits of the user's are conflicts, and nothing is lost.
        Self { stop, thread: spawned.ok().map(|handle| handle.thread().clone()), first_files }
    }

    pub(crate) async fn wait_for_first_files(&self) {
        // Nothing is ever sent, so this returns when the channel closes.
        self.first_files.clone().changed().await.ok();
    }

    pub(crate) fn stop(&self) {
        self.stop.cancel();
        if let Some(thread) = &self.thread {
            thread.unpark();
        }
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        self.stop();
    }
}

/// `awaited` is dropped once the first files are done.
pub(crate) fn copy_dirty_files(
    workspace: &HostWorkspace,
    originals: &Originals,
    mut awaited: Option<watch::Sender<()>>,
    job: &Job,
) -> io::Result<()> {
    job.check()?;
    let mut copier = Copier {
        bases: Bases::new(workspace, originals, job),
        rules: IgnoreRules::new(workspace),
        originals,
        bytes_left: MOST_BYTES,
    };
    if originals.is_stored() {
        for repository in &workspace.repositories {
            copier.copy_index(repository)?;
        }
    }
    // Shallow files come first, since they are the ones that people edit most.
    let mut pending = VecDeque::from([(PathBuf::new(), false)]);
    let mut looked_at = 0;
    while let Some((directory, mut has_filter)) = pending.pop_front() {
        has_filter |= copier.names_a_filter(&directory);
        let mut notes = Vec::new();
        for (name, listed) in workspace.listing.children(&directory) {
            job.check()?;
            looked_at += 1;
            let has_done_enough =
                looked_at > FIRST_FILES || MOST_BYTES - copier.bytes_left > FIRST_BYTES;
            if awaited.is_some() && has_done_enough {
                originals.add(std::mem::take(&mut notes))?;
                awaited = None;
            }
            let path = directory.join(name);
            if listed.file_type != FileType::Directory {
                notes.extend(copier.look_at(path, listed, has_filter)?);
            } else if name != ".git" && !copier.rules.is_ignored(&mut copier.bases, &path, true) {
                pending.push_back((path, has_filter));
            }
        }
        notes.push(Note::Checked(StoredPath(directory)));
        originals.add(notes)?;
    }
    Ok(())
}

struct Copier<'a> {
    bases: Bases<'a>,
    rules: IgnoreRules,
    originals: &'a Originals,
    bytes_left: u64,
}

impl Copier<'_> {
    /// The open index goes with this process, and the saved work must do without it.
    fn copy_index(&self, repository: &Repository) -> io::Result<()> {
        let Some(index) = repository.read_held_index() else { return Ok(()) };
        let content = self.originals.spool.store(&index[..], self.bases.job)?;
        let node = Node::File { mode: 0o600, modified: Timestamp::default(), content };
        self.originals
            .add(vec![Note::Copied(StoredPath(repository.work_tree.join(".git/index")), node)])
    }

    /// Whether attributes here could make a file differ from its object. It errs towards yes.
    fn names_a_filter(&mut self, directory: &Path) -> bool {
        let attributes = [".gitattributes", ".git/info/attributes"];
        let contents =
            attributes.map(|name| self.bases.read(&directory.join(name)).unwrap_or_default());
        contents.iter().any(|content| String::from_utf8_lossy(content).contains("filter"))
    }

    /// Returns `None` if git has the file's content.
    fn look_at(
        &mut self,
        path: PathBuf,
        listed: Listed,
        has_filter: bool,
    ) -> io::Result<Option<Note>> {
        let workspace = self.bases.workspace;
        let status = workspace.directory.status(&path).unwrap_or(None);
        let Some(status) = status.filter(|status| workspace.is_as_listed(&path, listed, status))
        else {
            return Ok(Some(Note::Skipped(StoredPath(path))));
        };
        if listed.file_type == FileType::File && !has_filter && self.is_clean(&path, &status) {
            return Ok(None);
        }
        let is_wanted = status.size <= LARGEST_COPY.min(self.bytes_left)
            && !workspace.edits.contains_key(&path)
            && !self.rules.is_ignored(&mut self.bases, &path, false);
        let copy = if is_wanted {
            self.bases.copy_from_host(&path, listed, &self.originals.spool)?
        } else {
            None
        };
        Ok(Some(match copy {
            Some(node) => {
                self.bytes_left -= status.size;
                Note::Copied(StoredPath(path), node)
            }
            None => Note::Skipped(StoredPath(path)),
        }))
    }

    fn is_clean(&mut self, path: &Path, status: &Status) -> bool {
        let index_written = self.bases.repository_of(path).and_then(|found| found.index_written);
        let summary = self.bases.tracked_entry(path).map(|(summary, _)| summary);
        summary
            .zip(index_written)
            .is_some_and(|(summary, written)| summary.matches(status, written))
    }
}
