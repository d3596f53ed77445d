//! A host directory in which no link is ever followed, not even one that stays inside.
//!
//! A link that stays inside could still turn a write to `x/config` into one to `.git/config`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cap_std::fs::{
    Dir, DirBuilder, DirBuilderExt, Metadata, MetadataExt, Permissions, PermissionsExt,
};
use cofferdam_core::FileType;
use rustix::fs::{AtFlags, Gid, Uid};
use rustix::io::Errno;

use crate::entry::{is_safe_path, parent_of};
use crate::sys::{self, Open, SafeRename};
use crate::{Entry, EntryKind, Timestamp};

/// An open directory. Paths are relative to it, and the empty path is the directory itself.
#[derive(Debug)]
pub struct HostDir(Dir);

/// What `stat` says of a path.
#[derive(Debug, Clone, Copy)]
pub struct Status {
    /// What it is.
    pub file_type: FileType,
    /// The file's permission bits, with the set-id and sticky bits.
    pub(crate) mode: u32,
    pub(crate) size: u64,
    pub(crate) allocated: u64,
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) owner: (u32, u32),
    pub(crate) modified: Timestamp,
    /// When its content, name or attributes last changed. No program can set this.
    pub(crate) changed: Timestamp,
    pub(crate) is_character_device: bool,
}

impl Status {
    fn new(metadata: &Metadata) -> Self {
        let raw_type = rustix::fs::FileType::from_raw_mode(metadata.mode() as _);
        Self {
            file_type: file_type(raw_type),
            mode: metadata.mode() & 0o7777,
            size: metadata.size(),
            allocated: metadata.blocks() * 512,
            device: metadata.dev(),
            inode: metadata.ino(),
            owner: (metadata.uid(), metadata.gid()),
            modified: Timestamp { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() as u32 },
            changed: Timestamp { seconds: metadata.ctime(), nanos: metadata.ctime_nsec() as u32 },
            is_character_device: raw_type == rustix::fs::FileType::CharacterDevice,
        }
    }

    pub(crate) fn of_file(file: &File) -> io::Result<Self> {
        Ok(Self::new(&Metadata::from_file(file)?))
    }

    /// Whether it is a directory.
    pub fn is_directory(&self) -> bool {
        self.file_type == FileType::Directory
    }
}

pub(crate) fn file_type(raw: rustix::fs::FileType) -> FileType {
    match raw {
        rustix::fs::FileType::RegularFile => FileType::File,
        rustix::fs::FileType::Directory => FileType::Directory,
        rustix::fs::FileType::Symlink => FileType::Symlink,
        _ => FileType::Special,
    }
}

/// Whether an error means that the path does not exist, or leads through a link or a file.
pub(crate) fn is_missing(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}

impl HostDir {
    /// The caller named this path, so links in it are followed.
    pub fn open(path: &Path) -> io::Result<Self> {
        Dir::open_ambient_dir(path, cap_std::ambient_authority()).map(Self)
    }

    fn open_beneath(&self, path: &Path, open: Open) -> io::Result<OwnedFd> {
        sys::open_without_links(&self.0, path, open)
    }

    pub(crate) fn subdirectory(&self, path: &Path) -> io::Result<Self> {
        Ok(Self(self.open_beneath(path, Open::Parent)?.into()))
    }

    /// A directory as a file, to list, lock or sync it.
    pub(crate) fn open_directory(&self, path: &Path) -> io::Result<File> {
        self.open_beneath(path, Open::Directory).map(File::from)
    }

    /// Calls `work` with the parent of a path, and its last name.
    fn in_parent<T>(
        &self,
        path: &Path,
        work: impl FnOnce(&Dir, &OsStr) -> io::Result<T>,
    ) -> io::Result<T> {
        let name = path.file_name().unwrap_or(".".as_ref());
        let parent = parent_of(path);
        if parent.as_os_str().is_empty() {
            return work(&self.0, name);
        }
        work(&self.subdirectory(parent)?.0, name)
    }

    /// Returns `None` if the path does not exist, or leads through a link or a file.
    pub fn status(&self, path: &Path) -> io::Result<Option<Status>> {
        let metadata = if path.as_os_str().is_empty() {
            self.0.dir_metadata()
        } else {
            self.in_parent(path, |parent, name| parent.symlink_metadata(name))
        };
        match metadata {
            Ok(metadata) => Ok(Some(Status::new(&metadata))),
            Err(error) if is_missing(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn has(&self, path: &Path) -> io::Result<bool> {
        Ok(self.status(path)?.is_some())
    }

    pub(crate) fn has_directory(&self, path: &Path) -> io::Result<bool> {
        Ok(self.status(path)?.is_some_and(|status| status.is_directory()))
    }

    /// Describes what is at `source`, for a sandbox that will have it at `path`.
    pub fn describe(&self, source: &Path, path: &Path) -> io::Result<Option<Entry>> {
        let Some(status) = self.status(source)? else { return Ok(None) };
        if !is_safe_path(path) {
            return Err(io::Error::other("it is nested more than 256 levels deep"));
        }
        let kind = match status.file_type {
            FileType::File => EntryKind::File,
            FileType::Directory => EntryKind::Directory,
            FileType::Symlink => EntryKind::Symlink(self.read_link(source)?),
            _ => EntryKind::Special,
        };
        let mode = status.mode & 0o777;
        Ok(Some(Entry { path: path.into(), kind, mode, size: status.size, time: status.modified }))
    }

    /// Opens a regular file for reading.
    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let file = File::from(self.open_beneath(path, Open::Read)?);
        if !file.metadata()?.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
        }
        Ok(file)
    }

    /// Reads at most `limit` bytes of a file.
    pub(crate) fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        self.open_file(path)?.take(limit).read_to_end(&mut content)?;
        Ok(content)
    }

    /// Creates a file that only its owner can read.
    pub fn create_new(&self, path: &Path) -> io::Result<File> {
        self.open_beneath(path, Open::CreateNew).map(File::from)
    }

    pub(crate) fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        self.in_parent(path, |parent, name| parent.read_link_contents(name))
    }

    /// The names in a directory, in no order.
    pub fn names(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        sys::read_directory(self.open_directory(path)?, |name, _, _| names.push(name.into()))?;
        Ok(names)
    }

    /// Creates a directory. The umask applies.
    pub fn make_directory(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.in_parent(path, |parent, name| {
            parent.create_dir_with(name, DirBuilder::new().mode(mode))
        })
    }

    /// Creates a directory and those above it, unless they exist.
    pub fn make_directories(&self, path: &Path, mode: u32) -> io::Result<()> {
        match self.status(path)? {
            Some(status) if status.is_directory() => Ok(()),
            Some(_) => {
                Err(io::Error::new(ErrorKind::NotADirectory, "a file or a link is in the way"))
            }
            None => {
                self.make_directories(path.parent().ok_or(ErrorKind::NotFound)?, 0o777)?;
                self.make_directory(path, mode)
            }
        }
    }

    /// Creates a symbolic link.
    pub fn make_link(&self, path: &Path, target: &Path) -> io::Result<()> {
        self.in_parent(path, |parent, name| parent.symlink_contents(target, name))
    }

    /// Renames, and replaces whatever has the new name.
    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.in_parent(from, |from_parent, from| {
            self.in_parent(to, |to_parent, to| from_parent.rename(from, to_parent, to))
        })
    }

    /// Returns false if the file system cannot rename in this way.
    pub(crate) fn rename_safely(
        &self,
        from: &Path,
        to: &Path,
        how: SafeRename,
    ) -> io::Result<bool> {
        self.in_parent(from, |from_parent, from| {
            self.in_parent(to, |to_parent, to| {
                sys::rename_safely((from_parent, from), (to_parent, to), how)
            })
        })
    }

    pub(crate) fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.in_parent(from, |from_parent, from| {
            self.in_parent(to, |to_parent, to| from_parent.hard_link(from, to_parent, to))
        })
    }

    /// Removes a file or a link.
    pub fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.in_parent(path, |parent, name| parent.remove_file(name))
    }

    /// Removes a directory only if it is empty.
    pub(crate) fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.in_parent(path, |parent, name| parent.remove_dir(name))
    }

    /// Sets the mode of a file or a directory, even of one that cannot be read.
    pub(crate) fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.in_parent(path, |parent, name| {
            if parent.symlink_metadata(name)?.is_symlink() {
                return Err(Errno::LOOP.into());
            }
            parent.set_permissions(name, Permissions::from_mode(mode))
        })
    }

    /// Gives a path to the owner of another, so that root does not take over a user's files. Other
    /// users can set only the group.
    pub(crate) fn set_owner(&self, path: &Path, (user, group): (u32, u32)) -> io::Result<()> {
        let user = rustix::process::geteuid().is_root().then(|| Uid::from_raw(user));
        let group = Some(Gid::from_raw(group));
        self.in_parent(path, |parent, name| {
            Ok(rustix::fs::chownat(parent, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
        })
    }
}
