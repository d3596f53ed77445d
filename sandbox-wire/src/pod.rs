//! For a guest in a Kubernetes pod, whose output the node copies to its logs.
//!
//! The arguments are [`ARGUMENT`], then any number of steps: [`DIRECTORY`] and a path, [`FILE`] with a
//! path and its content, [`LINK`] with a target and a path, [`COPY`] and the path for a copy of the guest,
//! and last, perhaps, [`SERVE`].

use chacha20::ChaCha20Legacy;
use chacha20::cipher::{KeyIvInit, StreamCipher};

/// The guest's first argument.
pub const ARGUMENT: &str = "pod";
/// Makes a directory.
pub const DIRECTORY: &str = "directory";
/// Writes a file.
pub const FILE: &str = "file";
/// Makes a link.
pub const LINK: &str = "link";
/// Copies the guest.
pub const COPY: &str = "copy";
/// Goes on as a [contained](crate::contained) guest, after reading a [`OutputCipher`]'s key.
pub const SERVE: &str = "serve";

/// The variable that has the node's address.
pub const NODE_ADDRESS: &str = "COFFERDAM_NODE";

/// Encrypts all that the guest writes, so that the node's logs hold no file or output. Input is not
/// logged, so the key travels there. Each key is for one guest.
pub struct OutputCipher(ChaCha20Legacy);

impl OutputCipher {
    /// A cipher at the start of the stream.
    pub fn new(key: [u8; 32]) -> Self {
        Self(ChaCha20Legacy::new(&key.into(), &Default::default()))
    }

    /// Encrypts or decrypts the next bytes.
    pub fn apply(&mut self, bytes: &mut [u8]) {
        self.0.apply_keystream(bytes);
    }
}

impl std::fmt::Debug for OutputCipher {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("OutputCipher").finish_non_exhaustive()
    }
}
