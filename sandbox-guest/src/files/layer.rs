//! Reads and writes the system layer and the home directory as layers, with owners and hard links.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;

use cofferdam_wire::{Entry, EntryKind, Fault, Lane, OsBytes, decode};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

use super::changes::in_layer;
use super::directory::{names, open_child, open_path, split};
use super::remove::remove_tree;
use super::rights::as_root;
use super::walk::{Found, Walker};
use super::{kind, times};
use crate::error::{Context, Result, bad_frame, failure};
use crate::sys::exempt;

/// The root file system of a sandbox that has root inside.
pub(crate) struct System {
    /// The root directory, on a mount that can be written.
    pub(crate) root: OwnedFd,
    /// The overlay's upper layer, unless an engine keeps that.
    pub(crate) upper: Option<OwnedFd>,
    pub(crate) has_real_ids: bool,
}

pub(crate) struct LayerReader {
    pub(super) walker: Walker,
    /// The first name of each file that has several.
    first_names: BTreeMap<u64, OsBytes>,
    is_overlay: bool,
}

impl LayerReader {
    pub(crate) fn of_system(system: &System) -> Result<Self> {
        let walker = Walker::whole(system.upper.as_ref().ok_or(Errno::NOENT).bare()?)?;
        Ok(Self { walker, first_names: BTreeMap::new(), is_overlay: true })
    }

    pub(crate) fn of_directory(path: &Path) -> Result<Self> {
        let walker = Walker::whole(&open_path(path).bare()?)?.within_its_mount();
        Ok(Self { walker, first_names: BTreeMap::new(), is_overlay: false })
    }

    /// What an entry is in a layer, if that is something else than in a plain tree.
    pub(super) fn refine(&mut self, found: &Found) -> Option<EntryKind> {
        if !kind(&found.stat).is_file() {
            return in_layer(found).filter(|_| self.is_overlay);
        }
        if found.stat.st_nlink == 1 {
            return None;
        }
        let path = OsBytes(found.path.clone());
        let first = self.first_names.entry(found.stat.st_ino).or_insert_with(|| path.clone());
        (*first != path).then(|| EntryKind::HardLink(first.clone()))
    }
}

pub(super) struct LayerWriter {
    root: OwnedFd,
    is_system: bool,
    keeps_owners: bool,
    file: Option<(File, Entry)>,
    /// They get their modes and times at the end, when nothing more is written in them.
    directories: Vec<Entry>,
}

impl LayerWriter {
    pub(super) fn on_system(system: &System) -> Result<Self> {
        let root = system.root.try_clone().bare()?;
        Ok(Self { is_system: true, keeps_owners: system.has_real_ids, ..Self::new(root) })
    }

    pub(super) fn on_directory(path: &Path) -> Result<Self> {
        open_path(path).map(Self::new).bare()
    }

    fn new(root: OwnedFd) -> Self {
        Self { root, is_system: false, keeps_owners: false, file: None, directories: Vec::new() }
    }

    pub(super) fn accept(&mut self, lane: Lane, data: &[u8]) -> Result<()> {
        match (lane, &mut self.file) {
            (Lane::Content, Some((file, _))) => file.write_all(data).bare(),
            (Lane::Entry, _) => {
                let entry: Entry = decode(data).map_err(bad_frame)?;
                self.with_rights(|writer| {
                    writer.close_file().bare()?;
                    writer.create(&entry).cannot(format_args!("write {:?}", entry.path))
                })
            }
            _ => Err(failure(Fault::Other, "data arrived that belongs to no file")),
        }
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        self.with_rights(|writer| {
            writer.close_file().bare()?;
            for entry in writer.directories.iter().rev() {
                let directory = writer.open_directory(entry.path.as_path());
                directory
                    .and_then(|directory| writer.set_attributes(&directory, entry))
                    .cannot(format_args!("write {:?}", entry.path))?;
            }
            Ok(())
        })
    }

    fn with_rights(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.is_system { as_root(|| work(self)) } else { work(self) }
    }

    /// No link leads out of the root, or onto another mount such as the workspace.
    fn open_directory(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
        exempt::open(&self.root, Path::new(".").join(path), OFlags::DIRECTORY, resolve)
    }

    fn create(&mut self, entry: &Entry) -> rustix::io::Result<()> {
        let (parent, name) = split(entry.path.as_path());
        let parent = self.open_directory(parent)?;
        let is_directory = matches!(entry.kind, EntryKind::Directory | EntryKind::WholeDirectory);
        let existing = fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        // A home has an empty file wherever a file is mounted over it, and that cannot be replaced.
        let is_empty_file = |stat: fs::Stat| kind(&stat).is_file() && stat.st_size == 0;
        if !self.is_system
            && entry.kind == EntryKind::File
            && entry.size == 0
            && existing.is_some_and(is_empty_file)
        {
            return Ok(());
        }
        let stays = is_directory && existing.is_some_and(|stat| kind(&stat).is_dir());
        if existing.is_some() && !stays {
            remove_tree(&parent, name)?;
        }
        match &entry.kind {
            EntryKind::File => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = fs::openat(&parent, name, flags, Mode::RUSR | Mode::WUSR)?;
                self.file = Some((file.into(), entry.clone()));
            }
            EntryKind::Symlink(target) => {
                fs::symlinkat(target.as_path(), &parent, name)?;
                if let Some((uid, gid)) = self.owner(entry) {
                    fs::chownat(&parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
                }
            }
            EntryKind::HardLink(target) => {
                let (above, original) = split(target.as_path());
                fs::linkat(self.open_directory(above)?, original, &parent, name, AtFlags::empty())?;
            }
            EntryKind::WholeDirectory if stays => {
                let directory = open_child(&parent, name)?;
                for (child, _) in names(&directory)? {
                    remove_tree(&directory, &*child)?;
                }
            }
            _ if is_directory => {
                if !stays {
                    fs::mkdirat(&parent, name, Mode::RWXU)?;
                }
                self.directories.push(entry.clone());
            }
            _ => {}
        }
        Ok(())
    }

    fn close_file(&mut self) -> rustix::io::Result<()> {
        let Some((file, entry)) = self.file.take() else { return Ok(()) };
        self.set_attributes(&file.into(), &entry)
    }

    fn owner(&self, entry: &Entry) -> Option<(Uid, Gid)> {
        self.keeps_owners.then(|| (Uid::from_raw(entry.owner.0), Gid::from_raw(entry.owner.1)))
    }

    fn set_attributes(&self, opened: &OwnedFd, entry: &Entry) -> rustix::io::Result<()> {
        if let Some((uid, gid)) = self.owner(entry) {
            fs::fchown(opened, Some(uid), Some(gid))?;
        }
        let kept_bits = if self.is_system { 0o7777 } else { 0o777 };
        exempt::fchmod(opened, Mode::from_raw_mode(entry.mode & kept_bits))?;
        fs::futimens(opened, &times(entry.modified))
    }
}
