//! Names and arguments as Linux has them: bytes, not text.

use std::ffi::OsStr;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A path, an argument or a variable.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OsBytes(pub Vec<u8>);

impl OsBytes {
    /// Copies an OS string or a path.
    pub fn new(text: impl AsRef<OsStr>) -> Self {
        Self(text.as_ref().as_encoded_bytes().to_vec())
    }

    /// The bytes as a path.
    #[cfg(unix)]
    pub fn as_path(&self) -> &std::path::Path {
        <OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&self.0).as_ref()
    }
}

impl fmt::Debug for OsBytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", String::from_utf8_lossy(&self.0))
    }
}
