//! Reads images in the OCI layout or as `docker save` writes them, and writes the guest's own image.

mod guest_image;
mod layer;
mod manifest;
mod unpack;

pub use guest_image::{guest_image, guest_image_name};
pub use unpack::{Unpacked, unpack};
