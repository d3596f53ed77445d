//! Reads the small text files that people write for cofferdam: policies, profiles, configuration and keys.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use encoding_rs::UTF_8;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use crate::{Error, Result};

const LARGEST_FILE: u64 = 1 << 20;

/// Takes UTF-8, or the UTF-16 that Windows tools write, with any line ending. `what` names the kind of
/// file in an error.
pub fn read(what: &'static str, path: &Path) -> Result<String> {
    let refuse = |cause: &str| Error::invalid(what, format!("{} {cause}", path.display()));
    let bytes = read_start(path).map_err(|error| Error::io("read", path, error))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(refuse("exceeds 1 MiB"));
    }
    let (text, _, is_malformed) = UTF_8.decode(&bytes);
    if is_malformed {
        return Err(refuse("is not text in UTF-8; save it as that"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn read_start(path: &Path) -> io::Result<Vec<u8>> {
    /// A pipe can be read only once, and what it had must not turn into nothing at the next reading.
    static OF_PIPES: Mutex<BTreeMap<(u64, u64), Vec<u8>>> = Mutex::new(BTreeMap::new());

    // An ordinary open of a named pipe would wait for ever if nothing writes to it.
    let file = File::from(rustix::fs::open(
        path,
        OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?);
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    let metadata = file.metadata()?;
    let mut bytes = Vec::new();
    file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    if !metadata.file_type().is_fifo() {
        return Ok(bytes);
    }
    let mut of_pipes = OF_PIPES.lock();
    let last = of_pipes.entry((metadata.dev(), metadata.ino())).or_default();
    if !bytes.is_empty() {
        *last = bytes;
    }
    Ok(last.clone())
}
