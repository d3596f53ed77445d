//! The image that brings the guest into a pod.

use std::path::Path;

use cofferdam_image::{Guest, oci};
use cofferdam_runtime::{Error, Result};

/// The name of the guest's image, for nodes of this host's architecture. Its tag changes with the guest.
pub fn guest_image_name() -> String {
    oci::guest_image_name(Guest::native())
}

/// Writes the guest's image for nodes of this architecture, `amd64` or `arm64`, and returns its name. It is
/// an OCI archive, which Docker can load too. This call blocks.
pub fn write_guest_image(architecture: &str, file: impl AsRef<Path>) -> Result<String> {
    let guest = Guest::for_architecture(architecture)?;
    let archive = oci::guest_image(guest).map_err(Error::Other)?;
    std::fs::write(&file, archive).map_err(|error| Error::io("write", file, error))?;
    Ok(oci::guest_image_name(guest))
}
