//! Copies of the files that git could not give back, and notes on which files it could.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::HostDir;
use crate::blocking::Job;
use crate::changes::node::Node;
use crate::changes::spool::Spool;
use crate::entry::parent_of;
use crate::format::StoredPath;

const CONTENT_FILE: &str = "originals";
/// Notes in postcard's encoding, one after another. The version is that of the base beside it.
const NOTES_FILE: &str = "originals-notes";

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    /// The file's content is in the spool.
    Copied(StoredPath, Node),
    /// The file is neither copied nor clean.
    Skipped(StoredPath),
    /// Every file of this directory that has no note of its own is clean.
    Checked(StoredPath),
    /// The sandbox started from a snapshot of a path that the user had changed too.
    Contested(StoredPath),
    /// The sandbox resumed work that had started from this, and the user has changed it since.
    Inherited(StoredPath, Option<Node>),
}

#[derive(Debug)]
pub(crate) struct Originals {
    pub(super) spool: Spool,
    notes: Mutex<Notes>,
}

#[derive(Debug, Default)]
struct Notes {
    copied: HashMap<PathBuf, Node>,
    skipped: HashSet<PathBuf>,
    checked: HashSet<PathBuf>,
    contested: HashSet<PathBuf>,
    inherited: HashMap<PathBuf, Option<Node>>,
    file: Option<File>,
}

impl Notes {
    fn insert(&mut self, note: Note) {
        match note {
            Note::Copied(path, node) => drop(self.copied.insert(path.0, node)),
            Note::Skipped(path) => drop(self.skipped.insert(path.0)),
            Note::Checked(path) => drop(self.checked.insert(path.0)),
            Note::Contested(path) => drop(self.contested.insert(path.0)),
            Note::Inherited(path, node) => drop(self.inherited.insert(path.0, node)),
        }
    }
}

impl Originals {
    pub(crate) const FILES: [&str; 2] = [CONTENT_FILE, NOTES_FILE];

    /// Originals that go with this process.
    pub(crate) fn temporary(directory: &Path) -> Self {
        Self { spool: Spool::nameless(directory), notes: Mutex::default() }
    }

    /// Originals that outlive this process, in the directory of a piece of saved work.
    pub(crate) fn create_in(directory: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file =
            options.append(true).create_new(true).mode(0o600).open(directory.join(NOTES_FILE))?;
        let notes = Notes { file: Some(file), ..Notes::default() };
        Ok(Self { spool: Spool::create(&directory.join(CONTENT_FILE))?, notes: Mutex::new(notes) })
    }

    pub(crate) fn open_in(directory: &HostDir) -> io::Result<Self> {
        let mut bytes = Vec::new();
        directory.open_file(NOTES_FILE.as_ref())?.read_to_end(&mut bytes)?;
        let mut notes = Notes::default();
        let mut rest = &bytes[..];
        // A crash may have cut the last note short.
        while let Ok((note, after)) = postcard::take_from_bytes(rest) {
            notes.insert(note);
            rest = after;
        }
        let spool = Spool::of_file(directory.open_file(CONTENT_FILE.as_ref())?)?;
        Ok(Self { spool, notes: Mutex::new(notes) })
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, added: Vec<Note>) -> io::Result<()> {
        let mut notes = self.notes();
        if let Some(file) = &mut notes.file {
            let mut bytes = Vec::new();
            for note in &added {
                bytes = postcard::to_extend(note, bytes).map_err(io::Error::other)?;
            }
            file.write_all(&bytes)?;
        }
        for note in added {
            notes.insert(note);
        }
        Ok(())
    }

    pub(super) fn is_stored(&self) -> bool {
        self.notes().file.is_some()
    }

    pub(crate) fn contest<'a>(&self, paths: impl Iterator<Item = &'a PathBuf>) -> io::Result<()> {
        self.add(paths.map(|path| Note::Contested(StoredPath(path.clone()))).collect())
    }

    pub(crate) fn contested(&self) -> HashSet<PathBuf> {
        self.notes().contested.clone()
    }

    /// Makes this the base of a path, whatever the host has there. `content` is that of a file.
    pub(crate) fn inherit(
        &self,
        path: &Path,
        mut base: Option<Node>,
        content: Option<impl Read>,
        job: &Job,
    ) -> io::Result<()> {
        if let Some((blob, content)) = base.as_mut().and_then(Node::content_mut).zip(content) {
            *blob = self.spool.store(content, job)?;
        }
        self.add(vec![Note::Inherited(StoredPath(path.into()), base)])
    }

    pub(crate) fn inherited_paths(&self) -> Vec<PathBuf> {
        self.notes().inherited.keys().cloned().collect()
    }

    /// The inherited base of a path, if it has one, with a file's content copied into the spool.
    pub(crate) fn inherited(
        &self,
        path: &Path,
        spool: &Spool,
        job: &Job,
    ) -> io::Result<Option<Option<Node>>> {
        let Some(base) = self.notes().inherited.get(path).cloned() else { return Ok(None) };
        let Some(node) = base else { return Ok(Some(None)) };
        let copied = self.copy_node(node, spool, job)?;
        Ok(Some(Some(copied.unwrap_or(Node::Unknown { is_link: false }))))
    }

    pub(super) fn was_clean(&self, path: &Path) -> bool {
        let notes = self.notes();
        notes.checked.contains(parent_of(path))
            && !notes.skipped.contains(path)
            && !notes.copied.contains_key(path)
    }

    /// Returns `None` if there is no copy, or a power cut has damaged it.
    pub(super) fn copy_into(
        &self,
        path: &Path,
        spool: &Spool,
        job: &Job,
    ) -> io::Result<Option<Node>> {
        let Some(node) = self.notes().copied.get(path).cloned() else { return Ok(None) };
        self.copy_node(node, spool, job)
    }

    fn copy_node(&self, mut node: Node, spool: &Spool, job: &Job) -> io::Result<Option<Node>> {
        if let Some(content) = node.content_mut() {
            *content = match spool.store(self.spool.reader(*content), job) {
                Err(error) if error.kind() == ErrorKind::InvalidData => return Ok(None),
                other => other?,
            };
        }
        Ok(Some(node))
    }

    pub(super) fn read(&self, path: &Path) -> Option<Vec<u8>> {
        let blob = self.notes().copied.get(path)?.content()?;
        let mut content = Vec::new();
        self.spool.reader(blob).read_to_end(&mut content).ok()?;
        Some(content)
    }
}
