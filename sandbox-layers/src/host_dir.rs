//! A host directory in which no link is ever followed, not even one that stays inside.
//!
//! A link that stays inside could still turn a write to `x/config` into one to `.git/config`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, DirBuilder, DirBuilderExt, Permissions, PermissionsExt};
use cofferdam_core::FileType;
use rustix::fs::{AtFlags, Gid, Stat, Uid};
use rustix::io::Errno;

use crate::paths::parent_of;
use crate::sys::{self, Open, SafeRename};
use crate::{Stamp, Timestamp};

/// An open directory. Paths are relative to it, and the empty path is the directory itself.
#[derive(Debug)]
pub struct HostDir(Dir);

/// What `stat` says of a path.
#[derive(Debug, Clone, Copy)]
pub struct Status {
    /// What it is.
    pub file_type: FileType,
    /// The file's permission bits, with the set-id and sticky bits.
    pub mode: u32,
    /// Its length in bytes.
    pub size: u64,
    /// The bytes that it takes on disk.
    pub allocated: u64,
    /// The file system that it is on.
    pub device: u64,
    /// Its number on that file system.
    pub inode: u64,
    /// Its user and its group.
    pub owner: (u32, u32),
    /// When its content was modified.
    pub modified: Timestamp,
    /// When its content, name or attributes last changed. No program can set this.
    pub changed: Timestamp,
    pub(crate) is_character_device: bool,
}

impl Status {
    #[allow(clippy::unnecessary_cast, reason = "these types differ between systems")]
    fn new(stat: &Stat) -> Self {
        let raw_type = rustix::fs::FileType::from_raw_mode(stat.st_mode);
        let time = |seconds, nanos| Timestamp { seconds, nanos };
        Self {
            file_type: file_type(raw_type),
            mode: stat.st_mode as u32 & 0o7777,
            size: stat.st_size as u64,
            allocated: stat.st_blocks as u64 * 512,
            device: stat.st_dev as u64,
            inode: stat.st_ino as u64,
            owner: (stat.st_uid, stat.st_gid),
            modified: time(stat.st_mtime as i64, stat.st_mtime_nsec as u32),
            changed: time(stat.st_ctime as i64, stat.st_ctime_nsec as u32),
            is_character_device: raw_type == rustix::fs::FileType::CharacterDevice,
        }
    }

    /// Describes an open file or directory.
    pub fn of_file(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::new(&rustix::fs::fstat(file)?))
    }

    /// Describes one name in an open directory, and follows no link.
    pub fn of_name(directory: impl AsFd, name: &OsStr) -> io::Result<Self> {
        Ok(Self::new(&rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?))
    }

    /// What tells this version of the file from any other.
    pub fn stamp(&self) -> Stamp {
        Stamp { inode: self.inode, changed: self.changed }
    }

    /// Whether it belongs to this process's user and group.
    pub fn is_ours(&self) -> bool {
        self.owner == sys::own_ids()
    }

    /// Whether it is a directory.
    pub fn is_directory(&self) -> bool {
        self.file_type == FileType::Directory
    }
}

/// Turns the type that a listing gives into ours.
pub fn file_type(raw: rustix::fs::FileType) -> FileType {
    match raw {
        rustix::fs::FileType::RegularFile => FileType::File,
        rustix::fs::FileType::Directory => FileType::Directory,
        rustix::fs::FileType::Symlink => FileType::Symlink,
        _ => FileType::Special,
    }
}

/// Whether an error means that the path does not exist, or leads through a link or a file.
pub fn is_missing(error: &io::Error) -> bool {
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

    /// Opens a directory in it.
    pub fn subdirectory(&self, path: &Path) -> io::Result<Self> {
        Ok(Self(self.open_beneath(path, Open::Parent)?.into()))
    }

    /// A directory as a file, to list, lock or sync it.
    pub fn open_directory(&self, path: &Path) -> io::Result<File> {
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
        let status = if path.as_os_str().is_empty() {
            Status::of_file(&self.0)
        } else {
            self.in_parent(path, |parent, name| Status::of_name(parent, name))
        };
        match status {
            Ok(status) => Ok(Some(status)),
            Err(error) if is_missing(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether anything is at this path.
    pub fn has(&self, path: &Path) -> io::Result<bool> {
        Ok(self.status(path)?.is_some())
    }

    /// Whether a directory is at this path.
    pub fn has_directory(&self, path: &Path) -> io::Result<bool> {
        Ok(self.status(path)?.is_some_and(|status| status.is_directory()))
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
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        self.open_file(path)?.take(limit).read_to_end(&mut content)?;
        Ok(content)
    }

    /// Creates a file that only its owner can read.
    pub fn create_new(&self, path: &Path) -> io::Result<File> {
        self.open_beneath(path, Open::CreateNew).map(File::from)
    }

    /// The target of a symbolic link.
    pub fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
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
                match self.make_directory(path, mode) {
                    // Another thread has been quicker.
                    Err(_) if self.has_directory(path)? => Ok(()),
                    made => made,
                }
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
    pub fn rename_safely(&self, from: &Path, to: &Path, how: SafeRename) -> io::Result<bool> {
        self.in_parent(from, |from_parent, from| {
            self.in_parent(to, |to_parent, to| {
                sys::rename_safely((from_parent, from), (to_parent, to), how)
            })
        })
    }

    /// Gives a file a second name, in this directory or in another.
    pub fn hard_link(&self, from: &Path, other: &Self, to: &Path) -> io::Result<()> {
        self.in_parent(from, |from_parent, from| {
            other.in_parent(to, |to_parent, to| from_parent.hard_link(from, to_parent, to))
        })
    }

    /// Makes the mark by which an overlay hides this path in the layers beneath.
    pub(crate) fn make_whiteout(&self, path: &Path) -> io::Result<()> {
        self.in_parent(path, |parent, name| sys::make_whiteout(parent, name))
    }

    /// Removes a file or a link.
    pub fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.in_parent(path, |parent, name| parent.remove_file(name))
    }

    /// Removes a directory only if it is empty.
    pub fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.in_parent(path, |parent, name| parent.remove_dir(name))
    }

    /// Sets the mode of a file or a directory, even of one that cannot be read.
    pub fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.in_parent(path, |parent, name| {
            if parent.symlink_metadata(name)?.is_symlink() {
                return Err(Errno::LOOP.into());
            }
            parent.set_permissions(name, Permissions::from_mode(mode))
        })
    }

    /// Gives a path to the owner of another, so that root does not take over a user's files. Other
    /// users can set only the group.
    pub fn set_owner(&self, path: &Path, (user, group): (u32, u32)) -> io::Result<()> {
        let user = rustix::process::geteuid().is_root().then(|| Uid::from_raw(user));
        let group = Some(Gid::from_raw(group));
        self.in_parent(path, |parent, name| {
            Ok(rustix::fs::chownat(parent, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
        })
    }
}
