//! The image that holds nothing but the guest.

use std::collections::HashMap;
use std::io;

use cofferdam_core::BoxError;
use cofferdam_core::text::hex;
use oci_spec::image::{
    ANNOTATION_REF_NAME, Config, Descriptor, ImageConfigurationBuilder, ImageIndexBuilder,
    ImageManifestBuilder, MediaType, Os, RootFsBuilder, SCHEMA_VERSION, Sha256Digest,
};
use sha2::{Digest, Sha256};

use super::manifest::{ImageFiles, blob_path};
use crate::{ARCHITECTURE, GUEST, GUEST_DIGEST, GUEST_PATH};

/// The name of the guest's image. Its tag changes with the guest.
pub fn guest_image_name() -> String {
    format!("localhost/cofferdam-guest:{:.16}", *GUEST_DIGEST)
}

/// The guest's image as an OCI archive, which Docker can load too.
pub fn guest_image() -> Result<Vec<u8>, BoxError> {
    let name = guest_image_name();
    let layer = pack(&[(&GUEST_PATH[1..], GUEST)])?;
    let layer_entry = describe(MediaType::ImageLayer, &layer)?;

    let diff_ids = vec![layer_entry.digest().to_string()];
    let config = ImageConfigurationBuilder::default()
        .os(Os::Linux)
        .architecture(ARCHITECTURE)
        .config(Config::default())
        .rootfs(RootFsBuilder::default().typ("layers").diff_ids(diff_ids).build()?)
        .build()?;
    let config = serde_json::to_vec(&config)?;
    let config_entry = describe(MediaType::ImageConfig, &config)?;
    let for_docker = ImageFiles {
        config: blob_path(config_entry.digest()),
        repo_tags: Some(vec![name.clone()]),
        layers: vec![blob_path(layer_entry.digest())],
    };

    let manifest = ImageManifestBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .media_type(MediaType::ImageManifest)
        .config(config_entry)
        .layers([layer_entry])
        .build()?;
    let manifest = serde_json::to_vec(&manifest)?;
    let mut manifest_entry = describe(MediaType::ImageManifest, &manifest)?;
    let manifest_path = blob_path(manifest_entry.digest());
    manifest_entry.set_annotations(Some(HashMap::from([
        ("io.containerd.image.name".into(), name.clone()),
        (ANNOTATION_REF_NAME.into(), name),
    ])));
    let index = ImageIndexBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .manifests([manifest_entry])
        .build()?;

    Ok(pack(&[
        ("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#),
        ("index.json", &serde_json::to_vec(&index)?),
        ("manifest.json", &serde_json::to_vec(&[&for_docker])?),
        (&manifest_path, &manifest),
        (&for_docker.config, &config),
        (&for_docker.layers[0], &layer),
    ])?)
}

fn describe(kind: MediaType, blob: &[u8]) -> Result<Descriptor, BoxError> {
    let digest: Sha256Digest = hex(&Sha256::digest(blob)).parse()?;
    Ok(Descriptor::new(kind, blob.len() as u64, digest))
}

fn pack(files: &[(&str, &[u8])]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        archive.append_data(&mut header, path, *content)?;
    }
    archive.into_inner()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::{layer, unpack};

    #[test]
    fn the_guests_image_unpacks_by_either_manifest() {
        let work = tempfile::tempdir().unwrap();
        let archive = work.path().join("guest.tar");
        std::fs::write(&archive, guest_image().unwrap()).unwrap();
        let layout = work.path().join("only-oci");
        layer::apply(&archive, &layout, &mut { u64::MAX }).unwrap();
        std::fs::remove_file(layout.join("manifest.json")).unwrap();

        for source in [archive, layout] {
            let unpacked = unpack(&source, &source.with_extension("work")).unwrap();
            assert!(std::fs::read(unpacked.root.join(&GUEST_PATH[1..])).unwrap() == GUEST);
        }
    }
}
