//! Paths within a tree.

use std::path::{Path, PathBuf};

/// How many directories deep a tree may be.
pub const MAX_DEPTH: usize = 256;
/// The longest relative path, in bytes.
pub const MAX_PATH: usize = 4095;

/// Whether a path is relative, has only plain names and is within the limits. It may be empty.
pub fn is_safe_path(path: &Path) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    let names = || bytes.split(|&byte| byte == b'/');
    bytes.is_empty()
        || (bytes.len() <= MAX_PATH
            && !bytes.contains(&0)
            && names().count() <= MAX_DEPTH
            && names().all(|name| !matches!(name, b"" | b"." | b"..")))
}

/// Works like `Path::join`, but an empty path adds no slash.
pub fn join(directory: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { directory.into() } else { directory.join(path) }
}

/// The directory above a relative path. That of the root is the root.
pub fn parent_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
