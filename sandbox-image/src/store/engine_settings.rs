//! What Docker and Podman have been told about registries: whom to trust, and which mirrors to ask.

use std::fs;
use std::path::PathBuf;

use oci_client::Reference;
use oci_client::client::{Certificate, CertificateEncoding};
use serde_json::Value;

/// The user's directories of settings and the machine's, for one engine.
fn directories(engine: &str) -> impl Iterator<Item = PathBuf> {
    let users = cofferdam_runtime::directories::all_configuration();
    users.into_iter().chain(["/etc".into()]).map(move |top| top.join(engine))
}

/// The further roots that are trusted for this host and port.
pub(super) fn roots_of(registry: &str) -> Vec<Certificate> {
    let places = directories("docker")
        .chain(directories("containers"))
        .chain([crate::login::config_directory()]);
    let entries = places
        .flat_map(|place| fs::read_dir(place.join("certs.d").join(registry)))
        .flatten()
        .flatten();
    let files = entries
        .map(|entry| entry.path())
        .filter(|file| file.extension().is_some_and(|it| it == "crt"));
    files
        .flat_map(fs::read)
        .map(|data| Certificate { encoding: CertificateEncoding::Pem, data })
        .collect()
}

/// The image as each of Docker's mirrors has it. Those serve only the default registry.
pub(super) fn mirrors_of(reference: &Reference) -> Vec<Reference> {
    if reference.resolve_registry() == reference.registry() {
        return Vec::new();
    }
    let read = |place: PathBuf| {
        serde_json::from_slice::<Value>(&fs::read(place.join("daemon.json")).ok()?).ok()
    };
    let settings = directories("docker").find_map(read).unwrap_or_default();
    let mirrored = |address: &Value| {
        let (_, host) = address.as_str()?.trim_end_matches('/').split_once("://")?;
        let mut mirrored = reference.clone();
        mirrored.set_mirror_registry(host.into());
        Some(mirrored)
    };
    settings["registry-mirrors"].as_array().into_iter().flatten().filter_map(mirrored).collect()
}
