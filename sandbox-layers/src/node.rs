//! What a tree has at one path.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::FileType;
use serde::{Deserialize, Serialize};

use crate::format::damaged;
use crate::layer::Place;
use crate::{Directory, Status, Timestamp};

/// A file, a directory or a link. Modes hold permission bits only, so no set-id bit is ever copied.
#[derive(Debug, Clone)]
pub enum Node {
    /// A regular file.
    File(RegularFile),
    /// A directory, with all that is beneath it.
    Directory(Directory),
    /// A symbolic link and its target.
    Symlink(PathBuf),
    /// A socket, pipe or device.
    Special,
}

/// A regular file in a tree.
#[derive(Debug, Clone)]
pub struct RegularFile {
    /// Its permission bits.
    pub mode: u32,
    /// When its content was modified.
    pub modified: Timestamp,
    /// Its length in bytes.
    pub size: u64,
    /// The version of the original that it was read from, if a later write is sure to change that.
    pub stamp: Option<Stamp>,
    /// Where its bytes are.
    pub content: Content,
}

/// Tells one version of a file from any other, without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    /// The file's inode.
    pub inode: u64,
    /// When anything about it last changed.
    pub changed: Timestamp,
}

/// Where the bytes of a [`RegularFile`] are.
#[derive(Debug, Clone)]
pub enum Content {
    /// They are in a layer or a draft.
    Kept(Kept),
    /// They have not been read.
    Unread,
    /// There was no room for them.
    TooLarge,
}

/// A file's place in a layer, which lives for as long as this value does.
#[derive(Debug, Clone)]
pub struct Kept {
    pub(crate) place: Arc<Place>,
    /// Its name there, unless that is its path in the tree.
    pub(crate) number: Option<u64>,
}

impl Kept {
    pub(crate) fn name(&self, path: &Path) -> PathBuf {
        self.number.map_or_else(|| path.into(), |number| number.to_string().into())
    }
}

impl Node {
    /// What it is.
    pub fn file_type(&self) -> FileType {
        match self {
            Self::File(_) => FileType::File,
            Self::Directory(_) => FileType::Directory,
            Self::Symlink(_) => FileType::Symlink,
            Self::Special => FileType::Special,
        }
    }

    /// The file, if it is one.
    pub fn as_file(&self) -> Option<&RegularFile> {
        match self {
            Self::File(file) => Some(file),
            _ => None,
        }
    }

    /// The directory, if it is one.
    pub fn as_directory(&self) -> Option<&Directory> {
        match self {
            Self::Directory(directory) => Some(directory),
            _ => None,
        }
    }

    /// Whether the two are known to be the same without reading them. Children do not count.
    pub fn is_same_version(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(own), Self::File(other)) => own.is_same_version(other),
            (Self::Directory(own), Self::Directory(other)) => own.has_same_attributes(other),
            (Self::Symlink(own), Self::Symlink(other)) => own == other,
            (Self::Special, Self::Special) => true,
            _ => false,
        }
    }
}

impl RegularFile {
    /// Describes a file of the host's, without its content.
    pub fn unread(status: &Status) -> Self {
        Self {
            mode: status.mode & 0o777,
            modified: status.modified,
            size: status.size,
            stamp: Some(status.stamp()),
            content: Content::Unread,
        }
    }

    /// A file of which nothing is known but that it exists.
    pub fn unknown() -> Self {
        let modified = Timestamp::default();
        Self { mode: 0o644, modified, size: 0, stamp: None, content: Content::Unread }
    }

    /// Whether it can be opened.
    pub fn is_kept(&self) -> bool {
        matches!(self.content, Content::Kept(_))
    }

    /// Whether the two are known to be the same without reading them.
    pub fn is_same_version(&self, other: &Self) -> bool {
        if self.size != other.size || self.mode != other.mode || self.stamp != other.stamp {
            return false;
        }
        match (&self.content, &other.content) {
            _ if self.stamp.is_some() => true,
            (Content::Kept(own), Content::Kept(other)) => {
                Arc::ptr_eq(&own.place, &other.place) && own.number == other.number
            }
            (Content::Unread, Content::Unread) => true,
            _ => false,
        }
    }

    /// Whether two files at one path hold the same bytes. False if that cannot be known.
    pub fn has_same_bytes(&self, other: &Self, path: &Path) -> io::Result<bool> {
        if self.is_same_version(other) {
            return Ok(true);
        }
        if self.size != other.size || !self.is_kept() || !other.is_kept() {
            return Ok(false);
        }
        let mut own = BufReader::new(self.open(path)?);
        let mut other = BufReader::new(other.open(path)?);
        loop {
            let left = own.fill_buf()?;
            let right = other.fill_buf()?;
            let length = left.len().min(right.len());
            if length == 0 || left[..length] != right[..length] {
                return Ok(left.is_empty() && right.is_empty());
            }
            own.consume(length);
            other.consume(length);
        }
    }

    /// Opens the content. `path` is where the tree has the file.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let Content::Kept(kept) = &self.content else {
            return Err(io::Error::other("its content is not known"));
        };
        let file = match kept.place.files.open_file(&kept.name(path)) {
            Err(error) if crate::is_missing(&error) || error.kind() == ErrorKind::InvalidInput => {
                return Err(damaged(format_args!("its layer {} has lost it", kept.place.name())));
            }
            opened => opened?,
        };
        self.check(&Status::of_file(&file)?, kept)?;
        Ok(file)
    }

    /// Describes the content as its layer has it.
    pub fn status(&self, path: &Path) -> io::Result<Status> {
        let Content::Kept(kept) = &self.content else { return Err(ErrorKind::NotFound.into()) };
        kept.place.files.status(&kept.name(path))?.ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn check(&self, found: &Status, kept: &Kept) -> io::Result<()> {
        // A read-only file may be shared with its original, whose time others may renew.
        let has_own_time = self.mode & 0o222 != 0;
        if found.size != self.size || (has_own_time && found.modified != self.modified) {
            let layer = kept.place.name();
            return Err(damaged(format_args!("it has been changed in its layer {layer}")));
        }
        Ok(())
    }

    /// Reads all of the content.
    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        self.open(path)?.read_to_end(&mut content)?;
        Ok(content)
    }

    /// Where another program can read the content.
    pub fn location(&self, path: &Path) -> Option<PathBuf> {
        let Content::Kept(kept) = &self.content else { return None };
        Some(kept.place.files_path.join(kept.name(path)))
    }

    /// The directory that has the content under the file's own path, if one has.
    pub fn plain_root(&self) -> Option<&Path> {
        match &self.content {
            Content::Kept(Kept { place, number: None }) => Some(&place.files_path),
            _ => None,
        }
    }
}
