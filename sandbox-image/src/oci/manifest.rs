//! Finds the configuration and the layers of the image in a directory.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use oci_spec::image::{Digest, Platform};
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

/// An index or a manifest, since a descriptor in an index may lead to either. Images that were made by
/// hand often lack the media types and sizes that oci-spec's own types insist on, and nothing here needs them.
#[derive(Deserialize)]
#[serde(untagged, expecting = "its manifest is damaged")]
enum Document {
    Index { manifests: Vec<Descriptor> },
    Manifest { config: Box<Descriptor>, layers: Vec<Descriptor> },
}

#[derive(Deserialize)]
struct Descriptor {
    digest: Digest,
    platform: Option<Platform>,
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
    follow_indexes(layout)
}

/// An index may lead to another index, which has one image for each platform.
fn follow_indexes(layout: &Path) -> io::Result<ImageFiles> {
    let mut name = "index.json".to_owned();
    for _ in 0..=MOST_NESTED_INDEXES {
        let manifests = match read_json(layout, &name)? {
            Document::Index { manifests } => manifests,
            Document::Manifest { config, layers } => {
                let layers = layers.iter().map(|layer| blob_path(&layer.digest)).collect();
                return Ok(ImageFiles {
                    config: blob_path(&config.digest),
                    repo_tags: None,
                    layers,
                });
            }
        };
        let Some(chosen) = manifests.iter().find(|entry| fits_this_host(entry)) else {
            return Err(io::Error::other(format!("it has no image for linux/{ARCHITECTURE}")));
        };
        name = blob_path(&chosen.digest);
    }
    Err(io::Error::other("its indexes are nested more than four deep"))
}

fn fits_this_host(entry: &Descriptor) -> bool {
    let platform = entry.platform.as_ref();
    platform.is_none_or(|platform| platform.architecture().to_string() == ARCHITECTURE)
}
