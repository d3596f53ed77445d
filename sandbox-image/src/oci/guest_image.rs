//! The image that holds nothing but the guest.

use cofferdam_runtime::BoxError;
use oci_spec::image::{Config, ImageConfigurationBuilder, MediaType, Os, RootFsBuilder};

use super::archive::{self, add_file, describe};
use crate::{GUEST_PATH, Guest};

/// The name of the guest's image. Its tag changes with the guest.
pub fn guest_image_name(guest: &Guest) -> String {
    format!("localhost/cofferdam-guest:{:.16}", guest.digest())
}

/// The guest's image as an OCI archive, which Docker can load too.
pub fn guest_image(guest: &Guest) -> Result<Vec<u8>, BoxError> {
    let mut layer = tar::Builder::new(Vec::new());
    add_file(&mut layer, &GUEST_PATH[1..], guest.executable().len() as u64, guest.executable())?;
    let layer = layer.into_inner()?;
    let layer_entry = describe(MediaType::ImageLayer, &layer)?;

    let diff_ids = vec![layer_entry.digest().to_string()];
    let config = ImageConfigurationBuilder::default()
        .os(Os::Linux)
        .architecture(guest.architecture())
        .config(Config::default())
        .rootfs(RootFsBuilder::default().typ("layers").diff_ids(diff_ids).build()?)
        .build()?;
    let config = serde_json::to_vec(&config)?;
    let mut packed = Vec::new();
    archive::write(
        &mut packed,
        &guest_image_name(guest),
        &config,
        vec![(layer_entry, &layer[..])],
    )?;
    Ok(packed)
}
