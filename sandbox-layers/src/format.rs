//! The files that describe layers, saved work and journals: a line with a name and a version, the value in
//! postcard's encoding, and the SHA-256 of both.
//!
//! Postcard goes by position. So a stored type never changes its fields, and an enum gains variants
//! only at its end, unless its version is raised and the old one is still read.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

const CHECKSUM_LENGTH: usize = 32;
/// This is enough for some ten million changed files.
const LARGEST: u64 = 2 << 30;

/// Whether a file must survive a power cut once it has been written.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Durability {
    /// It is on the disk when the call returns.
    Synced,
    /// It survives only the end of this process.
    Unsynced,
}

/// The error for something stored that is not as it was written.
pub fn damaged(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it is damaged: {cause}"))
}

/// One version of one kind of file. Its name is also the name of the file.
#[derive(Debug, Clone, Copy)]
pub struct Format {
    /// What the file is called.
    pub name: &'static str,
    /// The version that this release reads and writes.
    pub version: u32,
}

impl Format {
    /// The file gets its name only when it is whole.
    pub fn write(
        self,
        directory: &Path,
        value: &impl Serialize,
        durability: Durability,
    ) -> io::Result<()> {
        self.write_as(directory, self.name, value, durability)
    }

    /// Works like [`write`](Self::write), for one of many such files in a directory.
    pub(crate) fn write_as(
        self,
        directory: &Path,
        name: &str,
        value: &impl Serialize,
        durability: Durability,
    ) -> io::Result<()> {
        let mut bytes = postcard::to_extend(value, self.heading()).map_err(io::Error::other)?;
        let checksum = Sha256::digest(&bytes);
        bytes.extend_from_slice(&checksum);

        let mut file = tempfile::NamedTempFile::with_prefix_in(".partial-", directory)?;
        file.as_file_mut().write_all(&bytes)?;
        if durability == Durability::Synced {
            file.as_file().sync_data()?;
        }
        file.persist(directory.join(name))?;
        if durability == Durability::Synced {
            sync_directory(directory)?;
        }
        Ok(())
    }

    /// Returns `None` if the file does not exist.
    pub fn read<T: DeserializeOwned>(self, directory: &Path) -> io::Result<Option<T>> {
        self.read_as(directory, self.name)
    }

    pub(crate) fn read_as<T: DeserializeOwned>(
        self,
        directory: &Path,
        name: &str,
    ) -> io::Result<Option<T>> {
        let path = directory.join(name);
        let metadata = match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        if !metadata.is_file() || metadata.len() > LARGEST {
            return Err(damaged(format_args!("\"{name}\" is no regular file of at most 2 GiB")));
        }
        self.decode(&fs::read(path)?).map(Some)
    }

    /// Whether the directory has the file in just this version.
    pub fn is_in(self, directory: &Path) -> bool {
        let heading = self.heading();
        let mut start = vec![0; heading.len()];
        let file = File::open(directory.join(self.name));
        file.and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == heading
    }

    fn heading(self) -> Vec<u8> {
        format!("cofferdam {} {}\n", self.name, self.version).into_bytes()
    }

    fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> io::Result<T> {
        let Self { name, version } = self;
        let heading = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let digits = heading.strip_prefix(format!("cofferdam {name} ").as_bytes());
        match digits.and_then(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok()) {
            Some(found) if found == version => {}
            Some(other) => {
                return Err(io::Error::other(format!(
                    "it has version {other}, and this release reads {version}; upgrade cofferdam"
                )));
            }
            None => {
                return Err(damaged(format_args!("\"{name}\" does not start with its version")));
            }
        }
        let (covered, checksum) = bytes.split_at(bytes.len().saturating_sub(CHECKSUM_LENGTH));
        if *Sha256::digest(covered) != *checksum {
            return Err(damaged(format_args!("the checksum of \"{name}\" does not match")));
        }
        let body = covered.get(heading.len() + 1..).unwrap_or_default();
        postcard::from_bytes(body).map_err(|error| damaged(format_args!("\"{name}\": {error}")))
    }
}

/// Makes the names in a directory durable.
pub fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Stores a path as its bytes, since serde refuses one that is not UTF-8.
pub mod path {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    /// Writes the path.
    pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(path.as_os_str().as_bytes())
    }

    /// Reads the path.
    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
        <&[u8]>::deserialize(input).map(|bytes| OsStr::from_bytes(bytes).into())
    }
}

/// A path in a stored list or map.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
pub struct StoredPath(#[serde(with = "path")] pub std::path::PathBuf);

impl std::borrow::Borrow<Path> for StoredPath {
    fn borrow(&self) -> &Path {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TEST: Format = Format { name: "test", version: 1 };

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_value_comes_back_and_any_damage_is_noticed(
            value in any::<Vec<u8>>(),
            at in any::<prop::sample::Index>(),
            flip in 1u8..,
        ) {
            let directory = tempfile::tempdir().unwrap();
            TEST.write(directory.path(), &value, Durability::Unsynced).unwrap();
            prop_assert_eq!(TEST.read(directory.path()).unwrap(), Some(value));

            let mut bytes = fs::read(directory.path().join("test")).unwrap();
            let at = at.index(bytes.len());
            prop_assert!(TEST.decode::<Vec<u8>>(&bytes[..at]).is_err());
            bytes[at] ^= flip;
            prop_assert!(TEST.decode::<Vec<u8>>(&bytes).is_err());
        }
    }
}
