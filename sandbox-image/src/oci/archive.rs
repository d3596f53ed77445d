//! Writes an image as an OCI archive, which Docker can load too.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read, Write};

use cofferdam_runtime::BoxError;
use oci_spec::image::{
    ANNOTATION_REF_NAME, Descriptor, Digest, ImageIndexBuilder, ImageManifestBuilder, MediaType,
    SCHEMA_VERSION,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// The paths of an image's parts, in the form of an entry in Docker's `manifest.json`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ImageFiles {
    pub(crate) config: String,
    #[serde(default)]
    pub(crate) repo_tags: Option<Vec<String>>,
    pub(crate) layers: Vec<String>,
}

pub(crate) fn blob_path(digest: &Digest) -> String {
    format!("blobs/{}/{}", digest.algorithm(), digest.digest())
}

pub(crate) fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub(crate) fn describe(kind: MediaType, blob: &[u8]) -> Result<Descriptor, BoxError> {
    Ok(Descriptor::new(kind, blob.len() as u64, digest_of(blob).parse::<Digest>()?))
}

pub(crate) fn write(
    out: impl Write,
    name: &str,
    config: &[u8],
    layers: Vec<(Descriptor, impl Read)>,
) -> Result<(), BoxError> {
    let config_entry = describe(MediaType::ImageConfig, config)?;
    let layer_entries: Vec<Descriptor> = layers.iter().map(|(entry, _)| entry.clone()).collect();
    let for_docker = ImageFiles {
        config: blob_path(config_entry.digest()),
        // Docker refuses a tag that has a digest in it.
        repo_tags: (!name.contains('@')).then(|| vec![name.into()]),
        layers: layer_entries.iter().map(|entry| blob_path(entry.digest())).collect(),
    };
    let manifest = ImageManifestBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .media_type(MediaType::ImageManifest)
        .config(config_entry)
        .layers(layer_entries)
        .build()?;
    let manifest = serde_json::to_vec(&manifest)?;
    let mut manifest_entry = describe(MediaType::ImageManifest, &manifest)?;
    let manifest_path = blob_path(manifest_entry.digest());
    manifest_entry.set_annotations(Some(HashMap::from([
        ("io.containerd.image.name".into(), name.into()),
        (ANNOTATION_REF_NAME.into(), name.into()),
    ])));
    let index = ImageIndexBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .manifests([manifest_entry])
        .build()?;

    let mut archive = tar::Builder::new(out);
    for (path, content) in [
        ("oci-layout", &br#"{"imageLayoutVersion":"1.0.0"}"#[..]),
        ("index.json", &serde_json::to_vec(&index)?),
        ("manifest.json", &serde_json::to_vec(&[&for_docker])?),
        (&manifest_path, &manifest),
        (&for_docker.config, config),
    ] {
        add_file(&mut archive, path, content.len() as u64, content)?;
    }
    let mut added = BTreeSet::new();
    for ((entry, content), path) in layers.into_iter().zip(&for_docker.layers) {
        if added.insert(path) {
            add_file(&mut archive, path, entry.size(), content)?;
        }
    }
    Ok(archive.into_inner()?.flush()?)
}

pub(super) fn add_file(
    archive: &mut tar::Builder<impl Write>,
    path: &str,
    size: u64,
    content: impl Read,
) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    archive.append_data(&mut header, path, content)
}
