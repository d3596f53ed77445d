//! Things that are made once, and named by a hash of what went into them.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use cofferdam_core::text::hex;
use cofferdam_core::{Error, Result};
use cofferdam_leftovers::OwnedDirectory;
use sha2::{Digest, Sha256};

/// Raise it when the way that something is made changes.
const CACHE_VERSION: &str = "1";

/// The cache's directory: the chosen one, or else `cofferdam` in the user's cache directory.
pub fn location(chosen: Option<&Path>) -> Option<PathBuf> {
    if let Some(chosen) = chosen {
        return Some(chosen.into());
    }
    let base = match std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(base) if base.is_absolute() => base,
        _ => std::env::home_dir()?.join(".cache"),
    };
    Some(base.join("cofferdam"))
}

/// A directory of things that were made from images.
#[derive(Debug)]
pub struct Cache(PathBuf);

impl Cache {
    /// Opens the cache at its [`location`], and creates it if need be.
    pub fn open(chosen: Option<&Path>) -> Result<Self> {
        let path = location(chosen).ok_or_else(|| Error::Unavailable {
            reason: "there is no home directory for the cache".into(),
            fix: "set XDG_CACHE_HOME".into(),
        })?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        made.and_then(|()| path.canonicalize())
            .map(Self)
            .map_err(|error| Error::io("keep disks in", path, error))
    }

    /// The directory for this state of these files and trees. If there is none, `fill` makes it.
    pub fn entry(
        &self,
        label: &str,
        sources: &[&Path],
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.0.join(format!("vm-{}", key(label, sources)));
        let failed = |error| Error::io("write", &entry, error);
        if !entry.exists() {
            // Sandboxes that start together must not each make the same disk.
            let lock = File::create(entry.with_extension("lock")).map_err(failed)?;
            lock.lock().map_err(failed)?;
            let made = if entry.exists() { Ok(()) } else { self.make(&entry, fill) };
            lock.unlock().map_err(failed).and(made)?;
        }
        Ok(entry)
    }

    fn make(&self, entry: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let draft = OwnedDirectory::new(&self.0, "draft")?;
        fill(draft.path())?;
        // A crash must not leave a damaged disk under a good name.
        let publish = || {
            for file in draft.path().read_dir()? {
                File::open(file?.path())?.sync_all()?;
            }
            fs::rename(draft.path(), entry)
        };
        publish().map_err(|error| Error::io("write", entry, error))
    }
}

/// The key uses each file's change time, because no program can set that back.
fn key(label: &str, sources: &[&Path]) -> String {
    let mut hasher = Sha256::new();
    let mut pending: Vec<_> = sources.iter().map(|path| path.to_path_buf()).collect();
    hasher.update([CACHE_VERSION, label].join("\0"));
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        hasher.update(path.as_os_str().as_encoded_bytes());
        hasher.update(format!(
            "\0{} {} {}\0",
            metadata.len(),
            metadata.ctime(),
            metadata.ctime_nsec()
        ));
        if metadata.is_dir() {
            pending
                .extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
    hex(&hasher.finalize()[..16])
}
