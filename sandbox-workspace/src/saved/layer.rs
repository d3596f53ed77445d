//! Reads the directories that a sandbox wrote, once the sandbox is gone. Nothing in them is trusted:
//! they hold whiteouts, opaque marks, closed directories and other owners.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use cofferdam_core::{Error, FileType, Result};

use super::record::FreshCopy;
use crate::blocking::Job;
use crate::entry::is_safe_path;
use crate::{
    Entry, EntryKind, EntrySink, HostDir, LINKED_GIT, Outgoing, SandboxFiles, Status, sys,
};

/// How the guest names a file that it has not finished writing.
const PARTIAL_PREFIX: &str = ".cofferdam-partial-";
const READ_BUFFER: usize = 128 << 10;

pub(crate) struct Layer {
    pub(crate) directory: Arc<HostDir>,
    /// This is set if the layer is a whole copy, and not an overlay's upper layer.
    copy: Option<FreshCopy>,
    /// The modes that files had before we opened them up.
    closed_modes: Mutex<HashMap<PathBuf, u32>>,
}

/// The workspace's layer and that of the linked git directory. One that is absent has no changes.
#[derive(Default)]
pub(crate) struct LayerFiles {
    pub(crate) workspace: Option<Layer>,
    pub(crate) linked_git: Option<Layer>,
}

impl Layer {
    pub(crate) fn open(path: &Path, copy: Option<FreshCopy>) -> io::Result<Self> {
        // A sandbox with no mount namespace could have put a link in the layer's place.
        let parent = HostDir::open(crate::entry::parent_of(path))?;
        let name = Path::new(path.file_name().unwrap_or_default());
        parent.set_mode(name, 0o700)?;
        Ok(Self {
            directory: Arc::new(parent.subdirectory(name)?),
            copy,
            closed_modes: Mutex::default(),
        })
    }

    /// Whether it has at most this many entries.
    pub(super) fn is_smaller_than(path: &Path, most: usize) -> bool {
        let mut pending = vec![path.to_owned()];
        let mut count = 0;
        while let Some(directory) = pending.pop() {
            for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
                count += 1;
                if count > most {
                    return false;
                }
                if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                    pending.push(entry.path());
                }
            }
        }
        true
    }

    fn list(&self, job: &Job) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let root = self.directory.status("".as_ref())?.ok_or(io::ErrorKind::NotFound)?;
        let mut pending = vec![(PathBuf::new(), root)];
        while let Some((path, status)) = pending.pop() {
            let opened = self.directory.open_directory(&path)?;
            let is_whole = self.copy.is_some() || sys::is_opaque(&opened);
            let mut children = Vec::new();
            sys::read_directory(&opened, |name, _, inode| children.push((path.join(name), inode)))?;
            let kind = match () {
                () if !children.iter().all(|(child, _)| is_safe_path(child)) => EntryKind::TooDeep,
                () if is_whole => EntryKind::WholeDirectory,
                () => EntryKind::Directory,
            };
            if kind == EntryKind::TooDeep {
                children.clear();
            }
            let fresh = self.copy.iter().flat_map(|copy| copy.listing.children(&path));
            let fresh: HashMap<_, _> = fresh.map(|(name, listed)| (name, listed.inode)).collect();
            let parent = self.directory.subdirectory(&path)?;
            for (child, inode) in children {
                job.count_file()?;
                let name = child.file_name().unwrap_or_default();
                let is_partial = name.as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes());
                let Some(status) = parent.status(name.as_ref())?.filter(|_| !is_partial) else {
                    continue;
                };
                let is_untouched = fresh.get(name) == Some(&inode)
                    && self.copy.as_ref().is_some_and(|copy| status.changed <= copy.finished);
                if status.is_directory() || !is_untouched {
                    self.make_readable(&child, &status)?;
                }
                let kind = match status.file_type {
                    FileType::Directory => {
                        pending.push((child, status));
                        continue;
                    }
                    _ if is_untouched => EntryKind::Untouched,
                    FileType::File => {
                        EntryKind::WrittenFile { inode: status.inode, allocated: status.allocated }
                    }
                    FileType::Symlink => EntryKind::Symlink(parent.read_link(name.as_ref())?),
                    // A character device is the overlay's mark for a removed path.
                    _ if status.is_character_device => EntryKind::Removed,
                    _ => EntryKind::Special,
                };
                entries.push(self.changed(child, kind, &status));
            }
            entries.push(self.changed(path, kind, &status));
        }
        Ok(entries)
    }

    fn changed(&self, path: PathBuf, kind: EntryKind, status: &Status) -> Entry {
        Entry {
            mode: self.mode_of(&path, status.mode),
            path,
            kind,
            size: status.size,
            time: status.changed,
        }
    }

    /// Makes readable what a command has closed. Root needs none of that.
    fn make_readable(&self, path: &Path, status: &Status) -> io::Result<()> {
        let needed = match status.file_type {
            FileType::Directory => 0o700,
            FileType::File => 0o400,
            _ => 0,
        };
        if status.mode & needed == needed || rustix::process::geteuid().is_root() {
            return Ok(());
        }
        self.closed_modes
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(path.into(), status.mode);
        self.directory.set_mode(path, status.mode & 0o777 | needed)
    }

    fn mode_of(&self, path: &Path, mode_now: u32) -> u32 {
        *self
            .closed_modes
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(path)
            .unwrap_or(&mode_now)
    }

    fn send(&self, path: &Path, sink: &mut dyn EntrySink, buffer: &mut [u8]) -> Result<()> {
        let failed = |error| Error::io("read the saved", path, error);
        let Some(mut entry) = self.directory.describe(path, path).map_err(failed)? else {
            return Ok(());
        };
        entry.mode = self.mode_of(path, entry.mode);
        let is_file = entry.kind == EntryKind::File;
        sink.entry(entry)?;
        if is_file {
            let mut file = self.directory.open_file(path).map_err(failed)?;
            while let count @ 1.. = file.read(buffer).map_err(failed)? {
                sink.content(&buffer[..count])?;
            }
        }
        Ok(())
    }
}

impl LayerFiles {
    fn at(&self, root: &Path) -> Option<&Layer> {
        if root == Path::new(LINKED_GIT) {
            self.linked_git.as_ref()
        } else {
            self.workspace.as_ref()
        }
    }
}

impl SandboxFiles for LayerFiles {
    fn list(&self, root: &Path, job: &Job) -> Result<Vec<Entry>> {
        let listed = self.at(root).map_or(Ok(Vec::new()), |layer| layer.list(job));
        listed.map_err(|error| Error::io("list", "the saved layer", error))
    }

    fn fetch(
        &self,
        root: &Path,
        paths: &[PathBuf],
        sink: &mut dyn EntrySink,
        _: &Job,
    ) -> Result<()> {
        let Some(layer) = self.at(root) else { return Ok(()) };
        let mut buffer = vec![0; READ_BUFFER];
        paths.iter().try_for_each(|path| layer.send(path, sink, &mut buffer))
    }

    fn unpack<'a>(
        &self,
        _: &Path,
        _: &mut dyn Iterator<Item = Result<Outgoing<'a>>>,
        _: &Job,
    ) -> Result<()> {
        Err(Error::invalid("request", "saved work cannot be written"))
    }
}
