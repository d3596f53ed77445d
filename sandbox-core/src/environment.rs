//! What a sandbox has beside its workspace: the image beneath it, its system layer and its home.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The image that a sandbox was made from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageId {
    name: String,
    digest: String,
}

impl ImageId {
    /// An image with this name, whose configuration has this digest. This is for backends.
    pub fn new(name: impl Into<String>, digest: impl Into<String>) -> Self {
        Self { name: name.into(), digest: digest.into() }
    }

    /// The name or the path that it was asked for by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What tells it from every other image, as `sha256:` and 64 digits.
    pub fn digest(&self) -> &str {
        &self.digest
    }
}

/// What has become of a sandbox's files when they were saved as a layer.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SavedLayer {
    /// How many files, links, directories and removals it has.
    pub entries: u64,
    /// The files that were left out, because they hold a secret, a placeholder or the gateway's
    /// certificate.
    #[serde(with = "crate::encoding")]
    pub left_out: Vec<PathBuf>,
}
