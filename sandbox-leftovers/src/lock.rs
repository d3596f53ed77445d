//! Locks that other processes see.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A lock on a file or a directory, which ends with this value or with the process.
#[derive(Debug)]
pub struct Lock(pub File);

impl Lock {
    /// Waits for a lock that others can share.
    pub fn shared(path: &Path) -> io::Result<Self> {
        let opened = File::open(path)?;
        opened.lock_shared().map(|()| Self(opened))
    }

    /// Waits until nobody else holds one.
    pub fn exclusive(path: &Path) -> io::Result<Self> {
        let opened = File::open(path)?;
        opened.lock().map(|()| Self(opened))
    }

    /// Returns `None` if anybody holds a lock on it.
    pub fn if_unused(path: &Path) -> Option<Self> {
        let opened = File::open(path).ok()?;
        opened.try_lock().ok().map(|()| Self(opened))
    }

    /// Whether the directory is still at this path. Whoever held the lock before may have removed it.
    pub fn is_at(&self, path: &Path) -> bool {
        let inodes = self.0.metadata().ok().zip(path.metadata().ok());
        inodes.is_some_and(|(held, named)| held.ino() == named.ino() && held.nlink() > 0)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A child that another thread is starting shares the descriptor for a moment, so closing
        // ours would not be enough.
        self.0.unlock().ok();
    }
}
