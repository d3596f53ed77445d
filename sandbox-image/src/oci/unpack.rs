//! Unpacks a whole image into a directory. It blocks.

use std::io;
use std::path::{Path, PathBuf};

use oci_spec::image::{Arch, Config, Os};
use serde::Deserialize;

use super::layer::{self, LARGEST_UNPACKED};
use super::manifest::{find_image, read_json};
use crate::ARCHITECTURE;

const MOST_LAYERS: usize = 256;

/// An image that has been unpacked.
#[derive(Debug)]
pub struct Unpacked {
    /// The directory that holds its files.
    pub root: PathBuf,
    /// The image's variables, each as `NAME=value`.
    pub env: Vec<String>,
}

/// The parts of an image's configuration that a sandbox needs. The others may be missing.
#[derive(Deserialize)]
struct Configuration {
    os: Os,
    architecture: Arch,
    config: Option<Config>,
}

/// Unpacks an archive or an OCI layout beneath the empty directory `work`.
pub fn unpack(source: &Path, work: &Path) -> io::Result<Unpacked> {
    let mut room = LARGEST_UNPACKED;
    let mut layout = source.to_owned();
    if source.is_file() {
        layout = work.join("layout");
        layer::apply(source, &layout, &mut room)?;
    }
    let image = find_image(&layout)?;
    let Configuration { os, architecture, config } = read_json(&layout, &image.config)?;
    if os != Os::Linux || architecture.to_string() != ARCHITECTURE {
        return Err(io::Error::other(format!(
            "it is for {os}/{architecture}, and this host runs linux/{ARCHITECTURE}"
        )));
    }
    if !(1..=MOST_LAYERS).contains(&image.layers.len()) {
        return Err(io::Error::other("it must have from 1 to 256 layers"));
    }
    let root = work.join("root");
    for name in image.layers {
        layer::apply(&layer::resolve(&layout, name.as_ref())?, &root, &mut room)
            .map_err(|error| io::Error::other(format!("the layer {name}: {error}")))?;
    }
    let env = config.and_then(|config| config.env().clone()).unwrap_or_default();
    Ok(Unpacked { root, env })
}
