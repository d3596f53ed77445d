//! One pass over a tree, which finds its files and its secrets. A large tree gets more threads.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::paths::is_safe_path;
use cofferdam_layers::{
    Directory, HostDir, Node, RegularFile, Status, TEMPORARY_LABEL, Timestamp, file_type,
    is_missing, sys,
};
use cofferdam_leftovers::has_label;
use cofferdam_runtime::FileType;
use parking_lot::{Condvar, Mutex};

use super::secrets::{self, Guess};
use super::suspects::{Suspect, Suspicion};
use super::{Depth, Edits, Patterns, Survey, target_within};
use crate::blocking::in_threads;
use crate::git::control;

/// Entries that one thread reads before others are worth starting.
const ENTRIES_BEFORE_THREADS: usize = 1000;

/// The coarsest clock of any file system, in seconds.
const LONGEST_TICK: i64 = 2;

#[derive(Default)]
pub(super) struct Options<'a> {
    /// With none, nothing is hidden, and git's files are like any others.
    pub(super) patterns: Option<&'a Patterns>,
    pub(super) shown_live: &'a [StoredPath],
    /// Whether the root itself is a git directory.
    pub(super) is_git: bool,
    pub(super) depth: Depth,
    /// The last base of this directory. A file that has not changed since was found harmless then.
    pub(super) judged: Option<&'a Directory>,
}

pub(super) struct Tree<'a> {
    pub(super) root: &'a Path,
    pub(super) directory: &'a HostDir,
    pub(super) status: Status,
    pub(super) started: Timestamp,
    pub(super) options: &'a Options<'a>,
}

#[derive(Default)]
pub(super) struct Found {
    pub(super) edits: Edits,
    pub(super) suspects: Vec<Suspect>,
    pub(super) is_git_busy: bool,
    pub(super) survey: Survey,
    pub(super) git_files: Vec<PathBuf>,
    /// Each directory without its subdirectories, and the names of those.
    directories: HashMap<PathBuf, (Directory, Vec<OsString>)>,
    entries: usize,
}

pub(super) fn walk(tree: &Tree<'_>) -> io::Result<(Directory, Found)> {
    let mut found = Found::default();
    let mut pending = vec![PathBuf::new()];
    while found.entries < ENTRIES_BEFORE_THREADS
        && let Some(directory) = pending.pop()
    {
        found.visit(tree, directory, &mut pending)?;
    }
    if !pending.is_empty() {
        let state = Mutex::new(QueueState { pending, being_read: 0 });
        let queue = Queue { state, changed: Condvar::new() };
        for part in in_threads(usize::MAX, || queue.work(tree))? {
            found.merge(part);
        }
    }
    let mut root = found.assemble(Path::new("")).ok_or(ErrorKind::NotFound)?;
    // A link's target can be hidden after it was entered.
    let hidden = found.edits.iter().filter(|(_, content)| content.is_none());
    let hidden: BTreeSet<PathBuf> = hidden.map(|(path, _)| path.clone()).collect();
    found.edits.retain(|path, _| !path.ancestors().skip(1).any(|above| hidden.contains(above)));
    for path in &hidden {
        root.graft(path, None);
    }
    Ok((root, found))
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
    fn work(&self, tree: &Tree<'_>) -> io::Result<Found> {
        let mut found = Found { entries: ENTRIES_BEFORE_THREADS, ..Found::default() };
        let mut children = Vec::new();
        loop {
            let must_wait =
                |state: &mut QueueState| state.pending.is_empty() && state.being_read > 0;
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, must_wait);
            let Some(directory) = state.pending.pop() else { return Ok(found) };
            state.being_read += 1;
            drop(state);

            let result = found.visit(tree, directory, &mut children);

            let mut state = self.state.lock();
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

impl Tree<'_> {
    /// Whether a later write could leave the file's stamp as it is. git calls that racily clean.
    fn is_within_a_tick(&self, status: &Status) -> bool {
        let has_whole_seconds = status.changed.nanos == 0;
        status.changed >= self.started
            || (has_whole_seconds && status.changed.seconds + LONGEST_TICK >= self.started.seconds)
    }

    fn has_judged(&self, path: &Path, status: Option<Status>) -> bool {
        let earlier = self.options.judged.and_then(|base| base.file(path)?.stamp);
        earlier.is_some() && earlier == status.map(|status| status.stamp())
    }
}

/// The directory that an entry is in.
#[derive(Clone, Copy)]
struct Place<'a> {
    directory: &'a Path,
    is_in_git: bool,
}

impl Place<'_> {
    /// Why an entry here needs a closer look, if it does.
    fn suspicion(self, name: &[u8], file_type: FileType) -> Option<Suspicion> {
        if self.is_in_git {
            return self.suspicion_in_git(name, file_type);
        }
        let guess = match file_type {
            FileType::Directory => secrets::guess_directory(name)?,
            FileType::File | FileType::Symlink => secrets::guess_file(name)?,
            _ => return None,
        };
        (!secrets::is_shipped(self.directory)).then_some(Suspicion::Secret(guess))
    }

    fn suspicion_in_git(self, name: &[u8], file_type: FileType) -> Option<Suspicion> {
        let is_beneath = |wanted: &str| {
            let mut nearest_first = self.directory.iter().rev().take_while(|name| *name != ".git");
            nearest_first.any(|name| name == wanted)
        };
        match (file_type, name) {
            (FileType::Directory, b"keys") if self.directory.ends_with("git-crypt") => {
                Some(Suspicion::Secret(Guess::Store))
            }
            (FileType::Directory | FileType::Symlink, _) => None,
            _ if is_beneath("logs") => Some(Suspicion::GitLog),
            (_, b"FETCH_HEAD") => Some(Suspicion::GitLog),
            (_, b"config" | b"config.worktree") => Some(Suspicion::GitSettings),
            (_, b"credentials" | b".git-credentials") if !is_beneath("refs") => {
                Some(Suspicion::Secret(Guess::Store))
            }
            _ if is_beneath("refs") || name.ends_with(b".sample") => None,
            _ if is_beneath("hooks") => Some(Suspicion::Secret(Guess::Settings)),
            _ if is_beneath("objects") => None,
            _ => secrets::guess_file(name).map(Suspicion::Secret),
        }
    }
}

impl Found {
    fn merge(&mut self, other: Self) {
        self.directories.extend(other.directories);
        self.edits.extend(other.edits);
        self.suspects.extend(other.suspects);
        self.is_git_busy |= other.is_git_busy;
        self.git_files.extend(other.git_files);
        self.survey.mount_point = self.survey.mount_point.take().or(other.survey.mount_point);
        self.survey.endpoints.extend(other.survey.endpoints);
        self.survey.git_directories.extend(other.survey.git_directories);
    }

    /// Returns `None` if the directory had gone, or is hidden.
    fn assemble(&mut self, path: &Path) -> Option<Directory> {
        let (mut directory, subdirectories) = self.directories.remove(path)?;
        for name in subdirectories {
            let child = self.assemble(&path.join(&name)).map(Node::Directory);
            directory.children_mut().extend(child.map(|child| (name, child)));
        }
        Some(directory)
    }

    /// Returns `None` if the directory is to be left out.
    fn open(&mut self, tree: &Tree<'_>, path: &Path) -> io::Result<Option<File>> {
        let is_root = path.as_os_str().is_empty();
        match tree.directory.open_directory(path) {
            Ok(opened) => Ok(Some(opened)),
            Err(error) if !is_root && is_missing(&error) => Ok(None),
            // We cannot know what is in it, and the sandbox might make it readable.
            Err(error) if !is_root && error.kind() == ErrorKind::PermissionDenied => {
                self.edits.insert(path.into(), None);
                Ok(None)
            }
            Err(error) => {
                Err(io::Error::other(format!("cannot list ./{}: {error}", path.display())))
            }
        }
    }

    fn visit(
        &mut self,
        tree: &Tree<'_>,
        path: PathBuf,
        pending: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let Some(opened) = self.open(tree, &path)? else { return Ok(()) };
        let status = Status::of_file(&opened)?;
        if status.device != tree.status.device {
            self.survey.mount_point.get_or_insert_with(|| path.clone());
        }
        let mut names = Vec::new();
        if !tree.options.shown_live.iter().any(|live| live.0 == path) {
            match sys::read_directory(&opened, |name, kind, _| names.push((name.to_owned(), kind)))
            {
                // It was removed after it was opened, as `git gc` does with directories of objects.
                Err(error) if is_missing(&error) => return Ok(()),
                listed => listed?,
            }
        }
        self.entries += names.len();
        let longest = names.iter().map(|(name, _)| name).max_by_key(|name| name.len());
        if longest.is_some_and(|name| !is_safe_path(&path.join(name))) {
            self.edits.insert(path, None);
            return Ok(());
        }

        let is_in_git = tree.options.patterns.is_some()
            && (tree.options.is_git || path.iter().any(|name| name == ".git"));
        let place = Place { directory: &path, is_in_git };
        let mut children = Vec::with_capacity(names.len());
        let mut subdirectories = Vec::new();
        for (name, kind) in names {
            match self.read_entry(tree, &opened, place, &name, kind) {
                Ok(Some(Node::Directory(_))) => subdirectories.push(name),
                Ok(node) => children.extend(node.map(|node| (name, node))),
                Err(error) if is_missing(&error) => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    self.edits.insert(path.join(name), None);
                }
                Err(error) => return Err(error),
            }
        }
        // The time is read again, so that it covers all of the listing.
        self.is_git_busy |= is_in_git && Status::of_file(&opened)?.changed > tree.started;
        pending.extend(subdirectories.iter().map(|name| path.join(name)));
        let directory = Directory::new(status.mode, status.modified).with_children(children);
        self.directories.insert(path, (directory, subdirectories));
        Ok(())
    }

    /// Returns `None` if the entry is to be left out. A directory comes without its children.
    fn read_entry(
        &mut self,
        tree: &Tree<'_>,
        parent: &File,
        place: Place<'_>,
        name: &OsStr,
        kind: rustix::fs::FileType,
    ) -> io::Result<Option<Node>> {
        let path = || place.directory.join(name);
        let needs_status = kind == rustix::fs::FileType::Unknown
            || (kind.is_file() && tree.options.depth == Depth::Versions);
        let status = needs_status.then(|| Status::of_name(parent, name)).transpose()?;
        let file_type = status.map_or_else(|| file_type(kind), |status| status.file_type);
        if self.conceal(tree, name, (file_type, status), place) {
            return Ok(None);
        }
        Ok(match (file_type, status) {
            // The temporary directory may be in the workspace, and our own copies must not be copied.
            (FileType::Directory, _) if has_label(name.as_ref(), TEMPORARY_LABEL) => None,
            (FileType::Directory, _) => {
                self.survey.git_directories.extend((name == ".git").then(path));
                Some(Node::Directory(Directory::default()))
            }
            (FileType::File, Some(_)) if place.is_in_git && control::is_unfinished(name) => None,
            (FileType::File, status) => {
                self.git_files.extend((name == ".git").then(path));
                let mut file =
                    status.as_ref().map_or_else(RegularFile::unknown, RegularFile::unread);
                file.stamp.take_if(|_| status.is_some_and(|status| tree.is_within_a_tick(&status)));
                Some(Node::File(file))
            }
            (FileType::Symlink, _) => Some(Node::Symlink(tree.directory.read_link(&path())?)),
            _ => {
                self.survey.endpoints.push(path());
                Some(Node::Special)
            }
        })
    }

    /// Returns whether the caller hides this entry. If not, it may become a suspect.
    fn conceal(
        &mut self,
        tree: &Tree<'_>,
        name: &OsStr,
        (file_type, status): (FileType, Option<Status>),
        place: Place<'_>,
    ) -> bool {
        let Some(patterns) = tree.options.patterns else { return false };
        let path = || place.directory.join(name);
        let ruling = patterns.hides(path, file_type == FileType::Directory);
        if ruling == Some(true) {
            if file_type == FileType::Symlink {
                self.edits.extend(target_within(tree.root, &path()).map(|target| (target, None)));
            }
            self.edits.insert(path(), None);
            return true;
        }
        let Some(suspicion) = place.suspicion(name.as_bytes(), file_type) else { return false };
        let path = path();
        if !tree.has_judged(&path, status) {
            self.suspects.push(Suspect { path, suspicion, is_revealed: ruling.is_some() });
        }
        false
    }
}
