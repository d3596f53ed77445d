//! The entries that turn one tree into another, when a guest unpacks them.

use cofferdam_wire::OsBytes;
use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cofferdam_layers::{Directory, Node, RegularFile, Timestamp, Unequal};
use cofferdam_runtime::{Error, Result};

use crate::git::control::within_git;
use crate::{Entry, EntryKind, Outgoing};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Manner {
    /// The tree becomes just the wanted one, with its times.
    Exact,
    /// Commands may be at work. Nothing is replaced that they have written since the capture, and each
    /// file gets the present time, so that their builds notice it.
    Careful,
    /// Each file gets the present time too, but whatever is in its place is replaced.
    Forced,
}

pub(crate) fn entries<'a>(
    from: &Directory,
    to: &Directory,
    manner: Manner,
) -> impl Iterator<Item = Result<Outgoing<'a>>> + use<'a> {
    let mut plan = Plan { to, manner, steps: Vec::new(), opened: HashSet::new() };
    let mut removed: Option<PathBuf> = None;
    for found in from.compare(to) {
        if !removed.as_ref().is_some_and(|directory| found.path.starts_with(directory)) {
            removed = plan.add(&found).then_some(found.path);
        }
    }
    plan.steps.into_iter().map(|(entry, file)| {
        let content: Box<dyn Read> = match file.map(|file| file.open(&entry.path)) {
            Some(Err(error)) => return Err(Error::io("send", &entry.path, error)),
            Some(Ok(content)) => Box::new(content),
            None => Box::new(io::empty()),
        };
        Ok((entry, content))
    })
}

struct Plan<'a> {
    to: &'a Directory,
    manner: Manner,
    steps: Vec<(Entry, Option<RegularFile>)>,
    /// The guest keeps each directory that it is sent writable until the end.
    opened: HashSet<PathBuf>,
}

impl Plan<'_> {
    /// Returns whether all that was beneath the path is gone with it.
    fn add(&mut self, Unequal { path, old, new }: &Unequal<'_>) -> bool {
        // Sockets and pipes went with their processes.
        let new = new.filter(|node| match node {
            Node::File(file) => file.is_kept(),
            other => !matches!(other, Node::Special),
        });
        if let Some(parent) = path.parent() {
            self.open(parent);
        }
        let is_directory = |node: Option<&Node>| matches!(node, Some(Node::Directory(_)));
        let is_replaced = new.is_some() && is_directory(*old) == is_directory(new);
        if let Some(old) = old.filter(|_| !is_replaced) {
            self.remove(path, old);
        }
        if !is_directory(*old) || !is_directory(new) {
            self.expect(path, old.filter(|_| is_replaced), new.is_some());
        }
        match new {
            Some(Node::Directory(directory)) => self.push_directory(path, directory),
            Some(Node::Symlink(target)) => {
                self.push(path, EntryKind::Symlink(OsBytes::new(target)))
            }
            Some(Node::File(file)) => {
                let is_renewed = self.manner != Manner::Exact && within_git(path).is_none();
                let time = if is_renewed { Timestamp::now() } else { file.modified };
                self.steps.push((describe(path, EntryKind::File, file, time), Some(file.clone())));
            }
            _ => {}
        }
        is_directory(*old) && !is_directory(new)
    }

    fn open(&mut self, path: &Path) {
        let Some(parent) = path.parent().filter(|_| !self.opened.contains(path)) else { return };
        self.open(parent);
        match self.to.directory(path) {
            Some(directory) if self.manner == Manner::Exact || directory.mode & 0o700 != 0o700 => {
                self.push_directory(path, directory);
            }
            _ => drop(self.opened.insert(path.into())),
        }
    }

    fn remove(&mut self, path: &Path, old: &Node) {
        if let Some(directory) = old.as_directory().filter(|_| self.manner == Manner::Careful) {
            for (name, child) in directory.children() {
                self.remove(&path.join(name), child);
            }
        }
        self.expect(path, Some(old), true);
        self.push(path, EntryKind::Removed);
    }

    /// Guards the next entry, if there is one.
    fn expect(&mut self, path: &Path, old: Option<&Node>, has_next: bool) {
        match old {
            _ if self.manner != Manner::Careful || !has_next => {}
            Some(Node::File(file)) => {
                self.steps.push((describe(path, EntryKind::ExpectFile, file, file.modified), None));
            }
            _ => self.push(path, EntryKind::ExpectNoFile),
        }
    }

    fn push(&mut self, path: &Path, kind: EntryKind) {
        let entry = Entry { path: path.into(), kind, mode: 0, size: 0, time: Timestamp::default() };
        self.steps.push((entry, None));
    }

    fn push_directory(&mut self, path: &Path, directory: &Directory) {
        let time = if self.manner == Manner::Exact { directory.modified } else { Timestamp::now() };
        let kind = EntryKind::WholeDirectory;
        self.steps
            .push((Entry { path: path.into(), kind, mode: directory.mode, size: 0, time }, None));
        self.opened.insert(path.into());
    }
}

fn describe(path: &Path, kind: EntryKind, file: &RegularFile, time: Timestamp) -> Entry {
    Entry { path: path.into(), kind, mode: file.mode, size: file.size, time }
}
