//! A tree of files in memory. Copies share all that neither has changed, so a copy costs nothing, and a
//! comparison costs only as much as the two differ.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Node, RegularFile, Timestamp};

/// A directory, with all that is beneath it. Paths are relative to it.
#[derive(Debug, Clone)]
pub struct Directory {
    /// Its permission bits.
    pub mode: u32,
    /// When a name in it last changed.
    pub modified: Timestamp,
    /// Whether it has children that are not listed, because they would pass the limits on paths.
    pub is_cut_off: bool,
    children: Arc<BTreeMap<OsString, Node>>,
}

/// A path at which two trees may differ.
#[derive(Debug)]
pub struct Unequal<'a> {
    /// The path.
    pub path: PathBuf,
    /// What the first tree has there.
    pub old: Option<&'a Node>,
    /// What the second tree has there.
    pub new: Option<&'a Node>,
}

impl Default for Directory {
    fn default() -> Self {
        Self::new(0o755, Timestamp::default())
    }
}

impl Directory {
    /// An empty directory.
    pub fn new(mode: u32, modified: Timestamp) -> Self {
        Self { mode: mode & 0o777, modified, is_cut_off: false, children: Arc::default() }
    }

    /// This directory, with these children in place of its own.
    #[must_use]
    pub fn with_children(&self, children: impl IntoIterator<Item = (OsString, Node)>) -> Self {
        Self { children: Arc::new(children.into_iter().collect()), ..*self }
    }

    /// This directory, with the attributes of another.
    #[must_use]
    pub fn with_attributes_of(&self, other: &Self) -> Self {
        Self { children: self.children.clone(), ..*other }
    }

    pub(crate) fn has_same_attributes(&self, other: &Self) -> bool {
        self.mode == other.mode
            && self.modified == other.modified
            && self.is_cut_off == other.is_cut_off
    }

    pub(crate) fn shares_children_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.children, &other.children)
    }

    /// Whether it has no children.
    pub fn is_empty(&self) -> bool {
        self.children.is_empty()
    }

    /// Its children, sorted by name.
    pub fn children(&self) -> impl Iterator<Item = (&OsStr, &Node)> {
        self.children.iter().map(|(name, node)| (&**name, node))
    }

    /// The child with this name.
    pub fn child(&self, name: &OsStr) -> Option<&Node> {
        self.children.get(name)
    }

    /// Its children, to change them.
    pub fn children_mut(&mut self) -> &mut BTreeMap<OsString, Node> {
        Arc::make_mut(&mut self.children)
    }

    /// What is at a path beneath it.
    pub fn get(&self, path: &Path) -> Option<&Node> {
        self.directory(path.parent()?)?.child(path.file_name()?)
    }

    /// The directory at this path. The empty path is this directory itself.
    pub fn directory(&self, path: &Path) -> Option<&Self> {
        path.iter().try_fold(self, |directory, name| directory.child(name)?.as_directory())
    }

    /// The regular file at this path.
    pub fn file(&self, path: &Path) -> Option<&RegularFile> {
        self.get(path)?.as_file()
    }

    /// The content of the file at this path, if there is one and it is kept.
    pub fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        self.file(path).filter(|file| file.is_kept()).map(|file| file.read(path)).transpose()
    }

    /// Replaces all that is at a path. Directories that are missing above it are made.
    pub fn graft(&mut self, path: &Path, node: Option<Node>) {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return };
        match node {
            Some(node) => drop(self.make_path(parent).children_mut().insert(name.into(), node)),
            None if self.get(path).is_some() => {
                self.make_path(parent).children_mut().remove(name);
            }
            None => {}
        }
    }

    /// Works like [`graft`](Self::graft), but a directory brings none of its children, and keeps those
    /// that it has here.
    pub fn put(&mut self, path: &Path, node: Option<Node>) {
        let Some(Node::Directory(new)) = &node else { return self.graft(path, node) };
        let directory = self.make_path(path);
        *directory = directory.with_attributes_of(new);
    }

    fn make_path(&mut self, path: &Path) -> &mut Self {
        let mut directory = self;
        for name in path {
            let modified = directory.modified;
            let child = directory.children_mut().entry(name.into()).or_insert(Node::Special);
            if child.as_directory().is_none() {
                *child = Node::Directory(Self::new(0o755, modified));
            }
            directory = match child {
                Node::Directory(child) => child,
                _ => unreachable!("it was just made a directory"),
            };
        }
        directory
    }

    /// Calls `visit` with all that is beneath it, parents first. `path` is its own path.
    pub fn walk<'a>(&'a self, path: &Path, visit: &mut impl FnMut(&Path, &'a Node)) {
        let mut path = path.to_owned();
        for (name, node) in self.children() {
            path.push(name);
            visit(&path, node);
            if let Node::Directory(directory) = node {
                directory.walk(&path, visit);
            }
            path.pop();
        }
    }

    /// Every regular file beneath a path.
    pub fn files_beneath(&self, path: &Path) -> Vec<(PathBuf, &RegularFile)> {
        let mut files = Vec::new();
        if let Some(directory) = self.directory(path) {
            directory.walk(path, &mut |path, node| {
                files.extend(node.as_file().map(|file| (path.to_owned(), file)));
            });
        }
        files
    }

    /// About how many bytes a copy of it takes on a disk.
    pub fn weight(&self) -> u64 {
        const BLOCK: u64 = 4096;
        let weight_of = |node: &Node| match node {
            Node::File(file) if file.is_kept() => file.size.max(BLOCK),
            Node::Directory(directory) => directory.weight().saturating_add(BLOCK),
            _ => 0,
        };
        self.children.values().map(weight_of).fold(0, u64::saturating_add)
    }

    /// Every path at which the two are not known to be the same, sorted. No content is read.
    pub fn compare<'a>(&'a self, new: &'a Self) -> Vec<Unequal<'a>> {
        let mut found = Vec::new();
        compare(Path::new(""), Some(self), Some(new), &mut found);
        found
    }
}

/// The children of two directories, paired by name.
pub(crate) fn pairs<'a>(
    old: Option<&'a Directory>,
    new: Option<&'a Directory>,
) -> impl Iterator<Item = (&'a OsStr, Option<&'a Node>, Option<&'a Node>)> {
    let mut old = old.into_iter().flat_map(Directory::children).peekable();
    let mut new = new.into_iter().flat_map(Directory::children).peekable();
    std::iter::from_fn(move || {
        let name = old.peek().into_iter().chain(new.peek()).map(|(name, _)| *name).min()?;
        let in_old = old.next_if(|(next, _)| *next == name).map(|(_, node)| node);
        let in_new = new.next_if(|(next, _)| *next == name).map(|(_, node)| node);
        Some((name, in_old, in_new))
    })
}

fn compare<'a>(
    path: &Path,
    old: Option<&'a Directory>,
    new: Option<&'a Directory>,
    found: &mut Vec<Unequal<'a>>,
) {
    if old.zip(new).is_some_and(|(old, new)| old.shares_children_with(new)) {
        return;
    }
    for (name, old, new) in pairs(old, new) {
        if !old.zip(new).is_some_and(|(old, new)| old.is_same_version(new)) {
            found.push(Unequal { path: path.join(name), old, new });
        }
        let old = old.and_then(Node::as_directory);
        let new = new.and_then(Node::as_directory);
        if old.is_some() || new.is_some() {
            compare(&path.join(name), old, new, found);
        }
    }
}
