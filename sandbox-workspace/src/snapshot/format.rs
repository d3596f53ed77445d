//! What the reader and the writer of a saved snapshot agree on.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};

use sha2::{Digest, Sha256};

/// A snapshot with no environment keeps the first version, so that older releases can still open it.
pub(super) const PLAIN_VERSION: u64 = 1;
pub(super) const VERSION: u64 = 2;
pub(super) const MANIFEST: &str = "cofferdam-snapshot.json";
pub(super) const CHECKSUM: &str = "SHA256";

// The top directories, in the order in which they come.
pub(super) const BASE: &str = "base";
pub(super) const HIDDEN: &str = "hidden";
pub(super) const LAYER: &str = "layer";
pub(super) const REMOVED: &str = "removed";
pub(super) const CONTESTED: &str = "contested";
pub(super) const ENVIRONMENT: &str = "environment";

/// Hashes the bytes that pass, and stops a reader after an allowance.
#[derive(Default)]
pub(super) struct Meter {
    hasher: RefCell<Sha256>,
    pub(super) allowance: Cell<u64>,
}

impl Meter {
    pub(super) fn digest(&self) -> String {
        hex::encode(self.hasher.borrow().clone().finalize())
    }
}

pub(super) struct Metered<'a, T>(pub(super) &'a Meter, pub(super) T);

impl<T: Read> Read for Metered<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.1.read(buffer)?;
        let left = self.0.allowance.get().checked_sub(count as u64);
        self.0.allowance.set(left.ok_or_else(|| io::Error::other("a header exceeds 64 KiB"))?);
        self.0.hasher.borrow_mut().update(&buffer[..count]);
        Ok(count)
    }
}

impl<T: Write> Write for Metered<'_, T> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.1.write(data).inspect(|count| self.0.hasher.borrow_mut().update(&data[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}
