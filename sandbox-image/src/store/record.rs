//! What is stored under an image's name.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cofferdam_leftovers::{Readers, write_whole};
use cofferdam_runtime::{ByteSize, Error, Result};
use serde::{Deserialize, Serialize};

use super::{ImageStore, digits};
use crate::oci::archive::digest_of;

const VERSION: u64 = 1;

/// An image in a store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Image {
    pub(super) record: Record,
    last_used: SystemTime,
}

/// How an image got into the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// It came from a registry.
    Pulled,
    /// It was imported under a name.
    Imported,
    /// It was committed from a sandbox.
    Committed,
    /// A backend made it from a path or with a set-up script, and would make it again.
    Derived,
    /// It was built from a Dockerfile.
    Built,
}

cofferdam_runtime::display_as_stored!(Origin);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) version: u64,
    pub(super) name: String,
    pub(super) origin: Origin,
    /// The digest of the configuration.
    pub(super) config: String,
    /// The digests of the layers as they are stored, from the lowest.
    pub(super) layers: Vec<String>,
    /// The digests of the indexes and the manifest that led to it.
    pub(super) manifests: Vec<String>,
    /// The bytes of the layers as they are stored.
    pub(super) size: u64,
}

impl Record {
    pub(super) fn new(name: &str, origin: Origin, config: String, layers: Vec<String>) -> Self {
        Self {
            version: VERSION,
            name: name.into(),
            origin,
            config,
            layers,
            manifests: Vec::new(),
            size: 0,
        }
    }

    pub(super) fn blobs(&self) -> impl Iterator<Item = &String> {
        self.layers.iter().chain([&self.config])
    }

    /// The file gets its name only when it is whole and durable.
    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        let text = serde_json::to_vec_pretty(self)?;
        write_whole(path, Readers::Owner, |mut file| file.write_all(&text))
    }
}

impl Image {
    pub(super) fn new(record: Record) -> Self {
        Self { record, last_used: SystemTime::now() }
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        let read = || {
            let stored: serde_json::Value = serde_json::from_slice(&fs::read(path)?)?;
            if stored["version"].as_u64() != Some(VERSION) {
                let cause = format!("this release reads version {VERSION}; use a newer cofferdam");
                return Err(io::Error::other(cause));
            }
            Ok(Self {
                record: serde_json::from_value(stored)?,
                last_used: path.metadata()?.modified()?,
            })
        };
        read().map_err(|error| Error::io("read the record of an image in", path, error))
    }

    /// Its name, with the tag.
    pub fn name(&self) -> &str {
        &self.record.name
    }

    /// The digest of its configuration, which Docker calls the image's id.
    pub fn id(&self) -> &str {
        &self.record.config
    }

    /// The digest by which its registry knows it, for `NAME@DIGEST`.
    pub fn digest(&self) -> Option<&str> {
        self.record.manifests.first().map(String::as_str)
    }

    /// How it got here.
    pub fn origin(&self) -> Origin {
        self.record.origin
    }

    /// The size of its layers, before they are unpacked.
    pub fn size(&self) -> ByteSize {
        ByteSize::bytes(self.record.size)
    }

    /// When it was added, or a sandbox was last made from it.
    pub fn last_used(&self) -> SystemTime {
        self.last_used
    }
}

impl ImageStore {
    /// `key` is the usual spelling of a name, or whatever else tells a derived image from all others.
    pub(super) fn record_path(&self, key: &str) -> PathBuf {
        self.path.join("names").join(digits(&digest_of(key.as_bytes())) + ".json")
    }

    pub(super) fn read_record(&self, key: &str) -> Result<Option<Image>> {
        match Image::read(&self.record_path(key)) {
            Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => Ok(None),
            other => other.map(Some),
        }
    }

    pub(super) fn all_records(&self) -> Result<Vec<(PathBuf, Result<Image>)>> {
        records_in(&self.path.join("names"))
    }
}

pub(super) fn records_in(directory: &Path) -> Result<Vec<(PathBuf, Result<Image>)>> {
    let mut paths = entries(directory)?;
    paths.retain(|path| path.extension() == Some("json".as_ref()));
    Ok(paths.into_iter().map(|path| (path.clone(), Image::read(&path))).collect())
}

pub(super) fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let listed =
        directory.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    listed.map_err(|error| Error::io("list", directory, error))
}
