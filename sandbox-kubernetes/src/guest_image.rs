//! The image that brings the guest into a pod.

use std::path::Path;

use cofferdam_core::{Error, Result};
use cofferdam_image::oci;

/// The name of the guest's image. Its tag changes with the guest.
pub fn guest_image_name() -> String {
    oci::guest_image_name()
}

/// Writes the guest's image as an OCI archive, which Docker can load too. This call blocks.
pub fn write_guest_image(file: impl AsRef<Path>) -> Result<()> {
    let archive = oci::guest_image().map_err(Error::Other)?;
    std::fs::write(&file, archive).map_err(|error| Error::io("write", file, error))
}
