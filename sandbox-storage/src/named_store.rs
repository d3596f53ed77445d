//! A private directory of named things, each a directory with a versioned JSON file.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cofferdam_leftovers::{Readers, make_private, write_whole};
use cofferdam_runtime::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

pub(crate) const VERSION: u64 = 1;
const LARGEST_FILE: u64 = 256 << 20;

#[derive(Debug, Clone)]
pub(crate) struct NamedStore {
    root: PathBuf,
    /// The JSON file of each thing.
    file: &'static str,
}

impl NamedStore {
    pub(crate) fn open(root: &Path, file: &'static str) -> Result<Self> {
        let made = make_private(root);
        let root = made
            .and_then(|()| root.canonicalize())
            .map_err(|error| Error::io("open the store", root, error))?;
        Ok(Self { root, file })
    }

    pub(crate) fn place(&self, name: &str) -> Result<PathBuf> {
        Ok(self.root.join(cofferdam_runtime::text::check_name(name, 128)?))
    }

    pub(crate) fn names(&self) -> Result<Vec<String>> {
        let entries = self.root.read_dir().map_err(|error| Error::io("list", &self.root, error))?;
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let mut names: Vec<_> = names
            .filter(|name| self.place(name).is_ok_and(|place| place.join(self.file).exists()))
            .collect();
        names.sort_unstable();
        Ok(names)
    }

    /// A directory with no name yet, that other users cannot enter.
    pub(crate) fn draft(&self) -> Result<TempDir> {
        let made = tempfile::Builder::new()
            .prefix(".draft-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(&self.root);
        made.map_err(|error| Error::io("write to", &self.root, error))
    }

    /// Gives a draft its name, all at once. Nothing is ever replaced.
    pub(crate) fn publish(
        &self,
        draft: TempDir,
        name: &str,
        description: &impl Serialize,
    ) -> Result<()> {
        self.write(draft.path(), description)?;
        let place = self.place(name)?;
        fs::rename(draft.path(), &place).map(|()| drop(draft.keep())).map_err(|error| {
            match error.kind() {
                ErrorKind::DirectoryNotEmpty => {
                    Error::io("create", place, ErrorKind::AlreadyExists)
                }
                _ => Error::io("create", place, error),
            }
        })
    }

    pub(crate) fn write(&self, place: &Path, description: &impl Serialize) -> Result<()> {
        let path = place.join(self.file);
        let fill = |mut file: &File| {
            file.write_all(&serde_json::to_vec_pretty(description)?)?;
            writeln!(file)
        };
        write_whole(&path, Readers::Owner, fill).map_err(|error| Error::io("write", path, error))
    }

    /// This also returns the file's bytes.
    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<(T, Vec<u8>)> {
        let path = self.place(name)?.join(self.file);
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes))
            .map_err(|error| Error::io("read", &path, error))?;
        let bad = |cause: &dyn std::fmt::Display| {
            Error::invalid("file", format!("{}: {cause}", path.display()))
        };
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        match serde_json::from_slice::<serde_json::Value>(text).map_err(|error| bad(&error))?["version"].as_u64() {
            Some(VERSION) => Ok((serde_json::from_slice(text).map_err(|error| bad(&error))?, bytes)),
            Some(other) => Err(bad(&format_args!("it has version {other}, and this release reads {VERSION}; upgrade cofferdam"))),
            None => Err(bad(&"its version is missing, or is no whole number")),
        }
    }

    /// The entry loses its name first, so that nobody finds half of it.
    pub(crate) fn remove(&self, name: &str) -> Result<()> {
        let place = self.place(name)?;
        let bin = self.draft()?;
        let remove = || {
            place.join(self.file).metadata()?;
            fs::rename(&place, bin.path())?;
            cofferdam_leftovers::remove_tree(&bin.keep())
        };
        remove().map_err(|error| Error::io("remove", place, error))
    }
}
