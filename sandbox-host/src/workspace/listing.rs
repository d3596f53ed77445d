//! The names that a tree had at the start, in about as many bytes as they are long.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_core::FileType;

const TYPES: [FileType; 4] =
    [FileType::Special, FileType::File, FileType::Directory, FileType::Symlink];

/// The children of one directory: a type letter, the name and a NUL for each.
#[derive(Debug, Default)]
pub(super) struct Names(Vec<u8>);

impl Names {
    pub(super) fn push(&mut self, name: &[u8], file_type: FileType) {
        self.0.push(b'a' + TYPES.iter().position(|known| *known == file_type).unwrap_or(0) as u8);
        self.0.extend_from_slice(name);
        self.0.push(0);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Listing(HashMap<PathBuf, Names>);

impl Listing {
    pub(super) fn insert(&mut self, directory: PathBuf, mut names: Names) {
        names.0.shrink_to_fit();
        self.0.insert(directory, names);
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Those of these paths that it has. Each directory is read once, however wide it is.
    pub(crate) fn among<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> HashSet<&'a Path> {
        let mut names = HashMap::<_, HashSet<_>>::new();
        let is_listed = |path: &&'a Path| {
            path.parent().zip(path.file_name()).is_some_and(|(parent, name)| {
                let listed = || self.children(parent).map(|(child, _)| child).collect();
                names.entry(parent).or_insert_with(listed).contains(name)
            })
        };
        paths.filter(is_listed).collect()
    }

    /// Empty if the path was no directory.
    pub(crate) fn children(&self, directory: &Path) -> impl Iterator<Item = (&OsStr, FileType)> {
        let packed = self.0.get(directory).map_or(&[][..], |names| &names.0);
        let entries = packed.split(|&byte| byte == 0).filter_map(<[u8]>::split_first);
        entries.map(|(letter, name)| (OsStr::from_bytes(name), TYPES[usize::from(letter - b'a')]))
    }
}
