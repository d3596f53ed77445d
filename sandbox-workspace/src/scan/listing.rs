//! The names, types and inodes that a tree had at the start, in little more memory than the names.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_core::FileType;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::entry::parent_of;
use crate::format::StoredPath;

const TYPES: [FileType; 4] =
    [FileType::Special, FileType::File, FileType::Directory, FileType::Symlink];

/// One entry of a directory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Listed {
    pub(crate) file_type: FileType,
    pub(crate) inode: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Directory {
    mode: u32,
    inode: u64,
    /// For each child: its type in one byte, its inode in eight, the length of its name in two, and the name.
    packed: Vec<u8>,
}

impl Directory {
    pub(super) fn new(mode: u32, inode: u64) -> Self {
        Self { mode, inode, packed: Vec::new() }
    }

    pub(super) fn push(&mut self, name: &OsStr, listed: Listed) {
        let type_number = TYPES.iter().position(|known| *known == listed.file_type).unwrap_or(0);
        self.packed.push(type_number as u8);
        self.packed.extend_from_slice(&listed.inode.to_le_bytes());
        self.packed.extend_from_slice(&(name.len() as u16).to_le_bytes());
        self.packed.extend_from_slice(name.as_bytes());
    }
}

#[derive(Debug, Default)]
pub(crate) struct Listing(HashMap<PathBuf, Directory>);

impl Listing {
    pub(super) fn insert(&mut self, path: PathBuf, mut directory: Directory) {
        directory.packed.shrink_to_fit();
        self.0.insert(path, directory);
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Returns `None` if the path was no directory.
    pub(crate) fn directory_mode(&self, path: &Path) -> Option<u32> {
        self.0.get(path).map(|directory| directory.mode)
    }

    pub(crate) fn directory_inode(&self, path: &Path) -> Option<u64> {
        self.0.get(path).map(|directory| directory.inode)
    }

    pub(crate) fn directory_count(&self) -> usize {
        self.0.len()
    }

    /// Yields nothing if the path was no directory.
    pub(crate) fn children(&self, path: &Path) -> impl Iterator<Item = (&OsStr, Listed)> + use<'_> {
        let mut rest = self.0.get(path).map_or(&[][..], |directory| &directory.packed);
        std::iter::from_fn(move || {
            let (type_number, after_type) = rest.split_first()?;
            let (inode, after_inode) = after_type.split_first_chunk()?;
            let (length, after_length) = after_inode.split_first_chunk()?;
            let name;
            (name, rest) = after_length.split_at_checked(u16::from_le_bytes(*length).into())?;
            let file_type = *TYPES.get(usize::from(*type_number))?;
            Some((OsStr::from_bytes(name), Listed { file_type, inode: u64::from_le_bytes(*inode) }))
        })
    }

    /// This reads the whole parent, so it is for a few paths only.
    pub(crate) fn get(&self, path: &Path) -> Option<Listed> {
        let name = path.file_name()?;
        self.children(parent_of(path)).find(|(child, _)| *child == name).map(|(_, listed)| listed)
    }

    /// Every path beneath a directory, with parents first.
    pub(crate) fn descendants(&self, path: &Path) -> Vec<(PathBuf, Listed)> {
        let mut found = Vec::new();
        let mut pending = vec![path.to_owned()];
        while let Some(directory) = pending.pop() {
            for (name, listed) in self.children(&directory) {
                if listed.file_type == FileType::Directory {
                    pending.push(directory.join(name));
                }
                found.push((directory.join(name), listed));
            }
        }
        found
    }

    /// Whether every name is a plain one. A stored listing could say otherwise.
    pub(crate) fn has_plain_names(&self) -> bool {
        let is_plain = |name: &OsStr| Path::new(name).file_name() == Some(name);
        self.0.keys().all(|path| self.children(path).all(|(name, _)| is_plain(name)))
    }
}

impl Serialize for Listing {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(
            self.0.iter().map(|(path, directory)| (StoredPath(path.clone()), directory)),
        )
    }
}

impl<'de> Deserialize<'de> for Listing {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let stored = Vec::<(StoredPath, Directory)>::deserialize(input)?;
        Ok(Self(stored.into_iter().map(|(path, directory)| (path.0, directory)).collect()))
    }
}
