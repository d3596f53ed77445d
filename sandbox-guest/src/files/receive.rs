//! Writes the file or the tree that the host sends.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use cofferdam_wire::{Entry, EntryKind, Fault, Lane, Window, decode};
use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;

use super::directory::{make_path, names, open_child, open_parent, open_path, resolve, split};
use super::kind;
use super::layer::{LayerWriter, System};
use super::remove::remove_tree;
use super::replacement::{Replacement, Temporary};
use crate::error::{Context, Result, bad_frame, failure};
use crate::sys::exempt;

#[derive(Default)]
pub(crate) struct Receiver {
    root: PathBuf,
    is_uncounted: bool,
    /// The file being written, and the entry whose mode and time it gets at the end.
    file: Option<(Replacement, Option<Entry>)>,
    /// What the next entry, or the file being written, may replace.
    expected: Option<Entry>,
    /// The directory of the last entry, which most often is that of the next.
    parent: Option<(PathBuf, OwnedFd)>,
    /// New directories. They stay writable until the end.
    directories: Vec<(PathBuf, Entry)>,
    /// This takes all that arrives, if it is a layer.
    layer: Option<LayerWriter>,
    pub(crate) window: Window,
}

impl Receiver {
    pub(crate) fn file(path: &Path) -> Result<Self> {
        // A link stays a link, and the file that it leads to is replaced.
        let parent = make_path(split(path).0).bare()?;
        let file = if fs::readlinkat(&parent, split(path).1, Vec::new()).is_ok() {
            let target = resolve(path).bare()?;
            let (parent, name) = split(&target);
            Replacement::begin(open_parent(parent).bare()?, name)?
        } else {
            Replacement::begin(parent, split(path).1)?
        };
        Ok(Self { file: Some((file, None)), ..Self::tree(path) })
    }

    pub(crate) fn end_of_file(path: &Path) -> Result<Self> {
        let (parent, name) = split(path);
        let file = Replacement::append(make_path(parent).bare()?, name)?;
        Ok(Self { file: Some((file, None)), ..Self::tree(path) })
    }

    pub(crate) fn tree(root: &Path) -> Self {
        Self { root: root.into(), ..Self::default() }
    }

    pub(crate) fn system_layer(system: &System) -> Result<Self> {
        Ok(Self { layer: Some(LayerWriter::on_system(system)?), ..Self::tree("/".as_ref()) })
    }

    pub(crate) fn layer_on_directory(path: &Path) -> Result<Self> {
        Ok(Self { layer: Some(LayerWriter::on_directory(path)?), ..Self::tree(path) })
    }

    pub(crate) fn uncounted(self) -> Self {
        Self { is_uncounted: true, ..self }
    }

    /// The path whose disk limit applies, if one does.
    pub(crate) fn counts_towards(&self) -> Option<&Path> {
        (!self.is_uncounted).then_some(&self.root)
    }

    /// The bytes that wait in memory, and will need room on the disk.
    pub(crate) fn buffered(&self) -> usize {
        self.file.as_ref().map_or(0, |(file, _)| file.buffered())
    }

    pub(crate) fn accept(&mut self, lane: Lane, data: &[u8]) -> Result<()> {
        if let Some(layer) = &mut self.layer {
            return layer.accept(lane, data);
        }
        match (lane, &mut self.file) {
            (Lane::Content, Some((file, _))) => file.write(data),
            (Lane::Entry, _) => {
                self.close_file()?;
                let entry: Entry = decode(data).map_err(bad_frame)?;
                let path = PathBuf::from_iter(self.root.join(entry.path.as_path()).components());
                self.create(&path, entry).map_err(|error| {
                    failure(error.fault, format!("{}: {}", path.display(), error.message))
                })
            }
            _ => Err(failure(Fault::Other, "data arrived that belongs to no file")),
        }
    }

    fn create(&mut self, path: &Path, entry: Entry) -> Result<()> {
        if matches!(entry.kind, EntryKind::ExpectFile | EntryKind::ExpectNoFile) {
            self.expected = Some(entry);
            return Ok(());
        }
        let (parent_path, name) = split(path);
        self.parent.take_if(|(cached, _)| cached != parent_path);
        let (_, parent) = match &mut self.parent {
            Some(cached) => cached,
            empty => empty.insert((parent_path.into(), make_path(parent_path).bare()?)),
        };
        // A file is checked when it is whole, just before it takes the old one's place.
        if let Some(expected) = self.expected.take_if(|_| entry.kind != EntryKind::File) {
            check_unwritten(parent, name, &expected)?;
        }
        let replacing = |create: &dyn Fn() -> rustix::io::Result<()>| match create() {
            Err(Errno::EXIST) => {
                fs::unlinkat(&*parent, name, AtFlags::empty()).and_then(|()| create()).bare()
            }
            other => other.bare(),
        };
        match &entry.kind {
            EntryKind::File => {
                let temporary = Temporary::create(parent.try_clone().bare()?, name)?;
                self.file = Some((Replacement::Renamed(temporary), Some(entry)));
            }
            EntryKind::Symlink(target) => {
                replacing(&|| fs::symlinkat(target.as_path(), &*parent, name))?;
            }
            EntryKind::Directory => match fs::mkdirat(&*parent, name, Mode::RWXU) {
                Err(Errno::EXIST) => drop(open_path(path).bare()?),
                created => self.directories.push(created.map(|()| (path.into(), entry)).bare()?),
            },
            EntryKind::WholeDirectory => {
                match fs::statat(&*parent, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(stat) if kind(&stat).is_dir() => {
                        exempt::chmod(&*parent, name, Mode::RWXU).bare()?
                    }
                    _ => replacing(&|| fs::mkdirat(&*parent, name, Mode::RWXU))?,
                }
                self.directories.push((path.into(), entry));
            }
            EntryKind::Removed => match remove_tree(&*parent, name) {
                Err(Errno::NOENT) => {}
                other => other.bare()?,
            },
            _ => {
                return Err(failure(Fault::Other, "only files, directories and links can be sent"));
            }
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        let Some((file, entry)) = self.file.take() else { return Ok(()) };
        if let Replacement::Renamed(temporary) = &file
            && let Some(entry) = &entry
        {
            set_attributes(&temporary.file, entry)?;
            if let Some((expected, (_, parent))) = self.expected.take().zip(self.parent.as_ref()) {
                check_unwritten(parent, split(entry.path.as_path()).1, &expected)?;
            }
        }
        file.finish()
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        if let Some(layer) = &mut self.layer {
            return layer.finish();
        }
        self.close_file()?;
        let mut deepest_first = self.directories.iter().rev();
        deepest_first.try_for_each(|(path, entry)| set_attributes(open_path(path).bare()?, entry))
    }
}

/// Fails if a command has written at this name since the host last looked.
fn check_unwritten(parent: &OwnedFd, name: &OsStr, expected: &Entry) -> Result<()> {
    let found = match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => None,
        other => Some(other.bare()?),
    };
    let is_unwritten = match (&expected.kind, found) {
        (EntryKind::ExpectFile, Some(stat)) => {
            let modified = (stat.st_mtime, stat.st_mtime_nsec as u32);
            kind(&stat).is_file()
                && (stat.st_size as u64, modified) == (expected.size, expected.modified)
        }
        (EntryKind::ExpectFile, None) => false,
        (_, Some(stat)) if kind(&stat).is_dir() => {
            names(&open_child(parent, name).bare()?).bare()?.is_empty()
        }
        (_, found) => found.is_none_or(|stat| !kind(&stat).is_file()),
    };
    if is_unwritten { Ok(()) } else { Err(Errno::STALE).bare() }
}

fn set_attributes(opened: impl AsFd, entry: &Entry) -> Result<()> {
    exempt::set_times(
        &opened,
        None,
        Some([0, fs::UTIME_OMIT, entry.modified.0, entry.modified.1.into()]),
    )
    .bare()?;
    exempt::fchmod(opened, Mode::from_raw_mode(entry.mode & 0o777)).bare()
}
