//! One layer, and the directory that holds it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use cofferdam_leftovers::remove_tree;
use parking_lot::Mutex;

use crate::delta::Delta;
use crate::format::damaged;
use crate::{HostDir, index};

/// The directory of a layer that holds its content.
pub(crate) const FILES: &str = "files";

/// The layers that this process has open. Sandboxes on one base so share one index and one descriptor.
static OPEN: LazyLock<Mutex<HashMap<PathBuf, Weak<Layer>>>> = LazyLock::new(Mutex::default);

/// A directory with the content of files.
#[derive(Debug)]
pub(crate) struct Place {
    pub(crate) files: HostDir,
    pub(crate) files_path: PathBuf,
    /// The layer's directory with a shared lock on it, which keeps a collection from removing it. Files
    /// that are read where somebody else has them have none.
    home: Option<(PathBuf, File)>,
    goes_when_unused: AtomicBool,
}

impl Place {
    /// Locks a layer's directory. Call `Self::within` next.
    pub(crate) fn lock(directory: &Path) -> io::Result<File> {
        let lock = File::open(directory)?;
        // Where a directory cannot be locked, a collection cannot lock it either, and leaves it.
        lock.lock_shared().ok();
        Ok(lock)
    }

    pub(crate) fn within(directory: PathBuf, lock: File) -> io::Result<Self> {
        let files = HostDir::open(&directory)?.subdirectory(FILES.as_ref())?;
        let files_path = directory.join(FILES);
        Ok(Self {
            files,
            files_path,
            home: Some((directory, lock)),
            goes_when_unused: false.into(),
        })
    }

    pub(crate) fn borrowed(files: HostDir, files_path: PathBuf) -> Self {
        Self { files, files_path, home: None, goes_when_unused: false.into() }
    }

    pub(crate) fn directory(&self) -> Option<&Path> {
        self.home.as_ref().map(|(directory, _)| &**directory)
    }

    pub(crate) fn name(&self) -> String {
        let directory = self.directory().unwrap_or(&self.files_path);
        directory.file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub(crate) fn remove_when_unused(&self, remove: bool) {
        self.goes_when_unused.store(remove, Relaxed);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let Some((directory, lock)) = &self.home else { return };
        if *self.goes_when_unused.get_mut() {
            // What cannot be removed now is found by a later sweep.
            remove_tree(directory).ok();
        }
        // Closing is not enough, because a child that another thread is starting shares the descriptor.
        lock.unlock().ok();
    }
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub(crate) place: Arc<Place>,
    pub(crate) delta: Delta,
    /// Whether its directory shows an overlay just what the index says.
    pub(crate) is_mountable: bool,
    /// Whether it has an index on a disk, so that another process can open it.
    pub(crate) is_stored: bool,
}

impl Layer {
    pub(crate) fn open(directory: &Path) -> io::Result<Arc<Self>> {
        let open = OPEN.lock();
        if let Some(layer) = open.get(directory).and_then(Weak::upgrade) {
            return Ok(layer);
        }
        drop(open);
        let read = || -> io::Result<Self> {
            let place = Arc::new(Place::within(directory.into(), Place::lock(directory)?)?);
            let (delta, is_mountable) = index::read(directory, &place)?;
            Ok(Self { place, delta, is_mountable, is_stored: true })
        };
        let layer = read().map_err(|error| {
            let error = if crate::is_missing(&error) { damaged("it is missing") } else { error };
            io::Error::new(error.kind(), format!("the layer {}: {error}", directory.display()))
        })?;
        Ok(layer.share())
    }

    /// Writes the index of a layer whose files are durable, and so publishes it.
    pub(crate) fn store(mut self) -> io::Result<Arc<Self>> {
        let directory = self.place.directory().ok_or(io::ErrorKind::InvalidInput)?;
        index::write(directory, &self.delta, self.is_mountable)?;
        crate::format::sync_directory(crate::paths::parent_of(directory))?;
        self.place.remove_when_unused(false);
        self.is_stored = true;
        Ok(self.share())
    }

    fn share(self) -> Arc<Self> {
        let layer = Arc::new(self);
        let mut open = OPEN.lock();
        open.retain(|_, layer| layer.strong_count() > 0);
        open.extend(layer.place.directory().map(|path| (path.into(), Arc::downgrade(&layer))));
        layer
    }

    /// Removes a layer. Its index goes first, so that no half of it is ever opened.
    pub(crate) fn remove(directory: &Path) -> io::Result<()> {
        match fs::remove_file(directory.join(index::INDEX.name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => remove_tree(directory),
        }
    }
}
