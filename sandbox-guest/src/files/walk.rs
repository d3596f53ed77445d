//! Visits a tree one entry at a time, parents first, following no link.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use cofferdam_wire::{Entry, EntryKind, Fault, MAX_DEPTH, MAX_PATH, OsBytes};
use rustix::fs::{AtFlags, FileType, Stat, StatVfsMountFlags, fstatvfs, readlinkat, statat};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::directory::{names, open_child};
use super::unlock::Unlocked;
use crate::error::{Context, Result, failure};

/// One entry, with the means to open it.
pub(crate) struct Found {
    pub(crate) parent: Rc<OwnedFd>,
    pub(crate) name: CString,
    pub(crate) path: Vec<u8>,
    pub(crate) stat: Stat,
}

impl Found {
    pub(crate) fn new(
        parent: Rc<OwnedFd>,
        name: CString,
        path: Vec<u8>,
    ) -> rustix::io::Result<Self> {
        let stat = statat(&parent, &name, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(Self { parent, name, path, stat })
    }

    pub(crate) fn entry(&self) -> Result<Entry> {
        let kind = match super::kind(&self.stat) {
            FileType::RegularFile => EntryKind::File,
            FileType::Directory => EntryKind::Directory,
            FileType::Symlink => {
                let target = readlinkat(&self.parent, &self.name, Vec::new()).bare()?;
                EntryKind::Symlink(OsBytes(target.into_bytes()))
            }
            _ => EntryKind::Special,
        };
        Ok(Entry {
            path: OsBytes(self.path.clone()),
            kind,
            mode: self.stat.st_mode & 0o7777,
            size: self.stat.st_size as u64,
            modified: (self.stat.st_mtime, self.stat.st_mtime_nsec as u32),
            owner: (self.stat.st_uid, self.stat.st_gid),
        })
    }
}

struct Level {
    directory: Rc<OwnedFd>,
    path: Vec<u8>,
    /// The names that are still to visit, in reverse order.
    names: Vec<CString>,
    _unlocked: Option<Unlocked>,
}

pub(crate) struct Walker {
    root: Option<Found>,
    levels: Vec<Level>,
    depth: usize,
    /// This is set if only what commands can write on this device is of interest.
    device: Option<u64>,
    /// Whether to open up a directory that a command has closed.
    unlocks: bool,
    /// The directories that are found, but not entered.
    skipped: BTreeSet<Vec<u8>>,
}

impl Walker {
    pub(crate) fn new(root: Found, depth: Option<u16>) -> Self {
        Self {
            device: None,
            unlocks: true,
            skipped: BTreeSet::new(),
            root: Some(root),
            levels: Vec::new(),
            depth: depth.map_or(usize::MAX, usize::from),
        }
    }

    /// Walks all of an open directory.
    pub(crate) fn whole(directory: &OwnedFd) -> Result<Self> {
        let root = Found::new(Rc::new(directory.try_clone().bare()?), c".".into(), Vec::new());
        Ok(Self::new(root.bare()?, None))
    }

    /// Stays out of other devices, read-only mounts and other users' closed directories.
    pub(crate) fn within_its_mount(mut self) -> Self {
        self.device = self.root.as_ref().map(|root| root.stat.st_dev);
        self
    }

    pub(crate) fn skipping(mut self, directories: Vec<OsBytes>) -> Self {
        self.skipped.extend(directories.into_iter().map(|path| path.0));
        self
    }

    /// Fails at a directory that a command could not list.
    pub(crate) fn obeying_modes(mut self) -> Self {
        self.unlocks = false;
        self
    }

    /// If the directory that was found last has children past the limits on paths, leaves all of its
    /// children out, and says so.
    pub(crate) fn skip_if_too_deep(&mut self, directory: &Found) -> bool {
        let depth = self.levels.len();
        let is_too_deep = |level: &mut Level| {
            let longest = level.names.iter().map(|name| name.as_bytes().len()).max();
            let is_past = |longest| depth > MAX_DEPTH || level.path.len() + 1 + longest > MAX_PATH;
            level.path == directory.path && longest.is_some_and(is_past)
        };
        self.levels.pop_if(is_too_deep).is_some()
    }

    /// What commands remove meanwhile is passed over.
    pub(crate) fn next(&mut self) -> Result<Option<Found>> {
        let Some(found) = self.root.take().map_or_else(|| self.advance(), |root| Ok(Some(root)))?
        else {
            return Ok(None);
        };
        if super::kind(&found.stat).is_dir()
            && self.levels.len() < self.depth
            && !self.skipped.contains(&found.path)
        {
            match self.descend(&found) {
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(Errno::ACCESS)
                    if self.device.is_some() && found.stat.st_uid != geteuid().as_raw() => {}
                Err(error) => {
                    return Err(error).cannot(format_args!("list {:?}", OsBytes(found.path)));
                }
            }
        }
        Ok(Some(found))
    }

    fn descend(&mut self, found: &Found) -> rustix::io::Result<()> {
        let is_locked = self.unlocks && found.stat.st_mode & 0o500 != 0o500;
        let _unlocked =
            is_locked.then(|| Unlocked::new(&found.parent, found.name.as_c_str())).flatten();
        let directory = Rc::new(open_child(&found.parent, &found.name)?);
        let is_read_only = || {
            fstatvfs(&directory).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
        };
        if self.device.is_some_and(|device| device != found.stat.st_dev || is_read_only()) {
            return Ok(());
        }
        let mut names: Vec<_> = names(&directory)?.into_iter().map(|(name, _)| name).collect();
        names.sort_unstable_by(|first, second| second.cmp(first));
        self.levels.push(Level { directory, path: found.path.clone(), names, _unlocked });
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<Found>> {
        loop {
            let depth = self.levels.len();
            let Some(level) = self.levels.last_mut() else { return Ok(None) };
            let Some(name) = level.names.pop() else {
                self.levels.pop();
                continue;
            };
            let separator: &[u8] = if level.path.is_empty() { b"" } else { b"/" };
            let path = [&level.path, separator, name.as_bytes()].concat();
            if depth > MAX_DEPTH || path.len() > MAX_PATH {
                let start = OsBytes(path[..80].into());
                let limits = format!("{MAX_DEPTH} levels or {MAX_PATH} bytes");
                let message = format!("the path that starts {start:?} is longer than {limits}");
                return Err(failure(Fault::Errno(libc::ENAMETOOLONG), message));
            }
            match Found::new(level.directory.clone(), name, path) {
                Err(Errno::NOENT) => {}
                other => return other.map(Some).bare(),
            }
        }
    }
}
