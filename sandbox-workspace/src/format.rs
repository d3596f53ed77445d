//! The files that describe saved work and journals: a line with a name and a version, the value in
//! postcard's encoding, and the SHA-256 of both.
//!
//! Postcard goes by position. So a stored type never changes its fields, and an enum gains variants
//! only at its end, unless [`VERSION`] is raised and the old version is still read.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

const VERSION: u32 = 1;
const CHECKSUM_LENGTH: usize = 32;
/// This is enough for some ten million changed files.
const LARGEST: u64 = 2 << 30;

/// Whether a file must survive a power cut once it has been written.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Durability {
    Synced,
    Unsynced,
}

pub(crate) fn damaged(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it is damaged: {cause}"))
}

/// The file gets its name only when it is whole.
pub(crate) fn write(
    directory: &Path,
    name: &str,
    value: &impl Serialize,
    durability: Durability,
) -> io::Result<()> {
    let heading = format!("cofferdam {name} {VERSION}\n").into_bytes();
    let mut bytes = postcard::to_extend(value, heading).map_err(io::Error::other)?;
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

pub(crate) fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Returns `None` if the file does not exist.
pub(crate) fn read<T: DeserializeOwned>(directory: &Path, name: &str) -> io::Result<Option<T>> {
    let path = directory.join(name);
    let metadata = match fs::symlink_metadata(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    if !metadata.is_file() || metadata.len() > LARGEST {
        return Err(damaged(format_args!("\"{name}\" is no regular file of at most 2 GiB")));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST).read_to_end(&mut bytes)?;
    decode(&bytes, name).map(Some)
}

fn decode<T: DeserializeOwned>(bytes: &[u8], name: &str) -> io::Result<T> {
    let heading = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let version = heading.strip_prefix(format!("cofferdam {name} ").as_bytes());
    let version: Option<u32> = version.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
    match version {
        Some(VERSION) => {}
        Some(other) => {
            return Err(io::Error::other(format!(
                "it has version {other}, and this release reads {VERSION}; upgrade cofferdam"
            )));
        }
        None => return Err(damaged(format_args!("\"{name}\" does not start with its version"))),
    }
    let (covered, checksum) = bytes.split_at(bytes.len().saturating_sub(CHECKSUM_LENGTH));
    if *Sha256::digest(covered) != *checksum {
        return Err(damaged(format_args!("the checksum of \"{name}\" does not match")));
    }
    let body = covered.get(heading.len() + 1..).unwrap_or_default();
    postcard::from_bytes(body).map_err(|error| damaged(format_args!("\"{name}\": {error}")))
}

/// Stores a path as its bytes, since serde refuses one that is not UTF-8.
pub(crate) mod path {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
        <&[u8]>::deserialize(input).map(|bytes| OsStr::from_bytes(bytes).into())
    }
}

/// A path in a stored list or map.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
pub(crate) struct StoredPath(#[serde(with = "path")] pub(crate) std::path::PathBuf);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_value_comes_back_and_any_damage_is_noticed(
            value in any::<Vec<u8>>(),
            at in any::<prop::sample::Index>(),
            flip in 1u8..,
        ) {
            let directory = tempfile::tempdir().unwrap();
            write(directory.path(), "test", &value, Durability::Unsynced).unwrap();
            prop_assert_eq!(read(directory.path(), "test").unwrap(), Some(value));

            let mut bytes = fs::read(directory.path().join("test")).unwrap();
            let at = at.index(bytes.len());
            prop_assert!(decode::<Vec<u8>>(&bytes[..at], "test").is_err());
            bytes[at] ^= flip;
            prop_assert!(decode::<Vec<u8>>(&bytes, "test").is_err());
        }
    }
}
