//! Reads the small text files that describe a build.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use cofferdam_runtime::{Error, Result};

const LARGEST_FILE: u64 = 1 << 20;

/// The text of a file, with Unix line ends and no byte-order mark.
pub(crate) fn read(path: &Path) -> Result<String> {
    let read = || {
        // Opening a pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
        }
        let text = io::read_to_string(File::open(path)?.take(LARGEST_FILE + 1))?;
        if text.len() as u64 > LARGEST_FILE {
            return Err(io::Error::new(ErrorKind::FileTooLarge, "it exceeds 1 MiB"));
        }
        if text.contains('\0') {
            return Err(io::Error::new(ErrorKind::InvalidData, "it is not text in UTF-8"));
        }
        Ok(text)
    };
    let text = read().map_err(|error| Error::io("read", path, error))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
