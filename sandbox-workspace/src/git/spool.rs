//! Files for git's input and output.

use std::fs::File;
use std::io::{self, Read};

use cofferdam_leftovers::{OwnedDirectory, temporary_directory};

/// A temporary file that keeps its name while it is in use. On fuse-overlayfs, which containers often
/// have, a write to a file with no name can fail.
pub(super) struct Spool {
    pub(super) file: File,
    _directory: OwnedDirectory,
}

impl Spool {
    pub(super) fn new() -> io::Result<Self> {
        let directory =
            OwnedDirectory::new(&temporary_directory(), "git").map_err(io::Error::other)?;
        let file = File::create_new(directory.path().join("spool"))?;
        Ok(Self { file, _directory: directory })
    }
}

impl Read for Spool {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer)
    }
}
