//! Finds the configuration and the layers of the image in a directory.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use oci_spec::image::{Descriptor, Digest, ImageIndex, ImageManifest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::layer::resolve;
use crate::ARCHITECTURE;

const LARGEST_JSON: u64 = 16 << 20;
const MOST_NESTED_INDEXES: usize = 4;

/// The paths of an image's parts, in the form of an entry in Docker's `manifest.json`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ImageFiles {
    pub(super) config: String,
    #[serde(default)]
    pub(super) repo_tags: Option<Vec<String>>,
    pub(super) layers: Vec<String>,
}

/// A descriptor in an index may lead to either of these.
#[derive(Deserialize)]
#[serde(untagged, expecting = "its manifest is damaged")]
enum Document {
    Index(Box<ImageIndex>),
    Manifest(Box<ImageManifest>),
}

pub(super) fn blob_path(digest: &Digest) -> String {
    format!("blobs/{}/{}", digest.algorithm(), digest.digest())
}

pub(super) fn read_json<T: DeserializeOwned>(layout: &Path, name: &str) -> io::Result<T> {
    let read = || -> io::Result<T> {
        let file = File::open(resolve(layout, name.as_ref())?)?;
        Ok(serde_json::from_reader(BufReader::new(file.take(LARGEST_JSON)))?)
    };
    read().map_err(|error| io::Error::other(format!("{name}: {error}")))
}

pub(super) fn find_image(layout: &Path) -> io::Result<ImageFiles> {
    if layout.join("manifest.json").exists() {
        let images: Vec<ImageFiles> = read_json(layout, "manifest.json")?;
        let Ok([image]) = <[ImageFiles; 1]>::try_from(images) else {
            return Err(io::Error::other("it must hold exactly one image"));
        };
        return Ok(image);
    }
    if !layout.join("index.json").exists() {
        return Err(io::Error::other(
            "it has neither index.json nor manifest.json; if it is a plain root, unpack it and name the directory",
        ));
    }
    let manifest = follow_indexes(layout)?;
    Ok(ImageFiles {
        config: blob_path(manifest.config().digest()),
        repo_tags: None,
        layers: manifest.layers().iter().map(|layer| blob_path(layer.digest())).collect(),
    })
}

/// An index may lead to another index, which has one image for each platform.
fn follow_indexes(layout: &Path) -> io::Result<ImageManifest> {
    let mut name = "index.json".to_owned();
    for _ in 0..=MOST_NESTED_INDEXES {
        let index = match read_json(layout, &name)? {
            Document::Manifest(manifest) => return Ok(*manifest),
            Document::Index(index) => index,
        };
        let Some(chosen) = index.manifests().iter().find(|entry| fits_this_host(entry)) else {
            return Err(io::Error::other(format!("it has no image for linux/{ARCHITECTURE}")));
        };
        name = blob_path(chosen.digest());
    }
    Err(io::Error::other("its indexes are nested more than four deep"))
}

fn fits_this_host(entry: &Descriptor) -> bool {
    let platform = entry.platform().as_ref();
    platform.is_none_or(|platform| platform.architecture().to_string() == ARCHITECTURE)
}
