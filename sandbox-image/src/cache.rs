//! Things that are made once, and named by a hash of what went into them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cofferdam_leftovers::{OwnedDirectory, make_private};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Error, Result};
use sha2::{Digest, Sha256};

use crate::{GUEST, Guest};

/// Raise it when the way that something is made changes.
const CACHE_VERSION: &str = "1";

/// What can be had again is pruned when it has been unused for this long.
pub const KEPT_UNUSED: Duration = Duration::from_secs(14 * 24 * 3600);

/// Whether this was last used too long ago. Each use sets its time of modification.
pub(crate) fn is_stale(path: &Path) -> bool {
    let age = path
        .metadata()
        .and_then(|metadata| metadata.modified())
        .ok()
        .and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > KEPT_UNUSED)
}

/// Keeps an entry from being pruned for another while.
pub fn note_use(entry: &Path) {
    // At worst, it is made again.
    File::open(entry).and_then(|opened| opened.set_modified(SystemTime::now())).ok();
}

/// The cache's directory: the chosen one, or else `cofferdam` in the user's cache directory.
pub fn location(chosen: Option<&Path>) -> Option<PathBuf> {
    chosen.map(Into::into).or_else(cofferdam_runtime::directories::cache)
}

/// A directory of things that were made from images.
#[derive(Debug, Clone)]
pub struct Cache(PathBuf);

impl Cache {
    /// Opens the cache at its [`location`], and creates it if need be.
    pub fn open(chosen: Option<&Path>) -> Result<Self> {
        let path = location(chosen).ok_or_else(|| Error::Unavailable {
            reason: "there is no home directory for the cache".into(),
            fix: "set XDG_CACHE_HOME".into(),
        })?;
        let made = make_private(&path);
        made.and_then(|()| path.canonicalize())
            .map(Self)
            .map_err(|error| Error::io("keep a cache in", path, error))
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Removes the entries that have long been unused, and describes each. A machine that still runs
    /// has its disk open, and does not miss it.
    pub fn prune(&self) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        for entry in self.0.read_dir().map_err(|error| Error::io("list", &self.0, error))?.flatten()
        {
            let path = entry.path();
            let is_ours = [&b"vm-"[..], b"guest-"]
                .iter()
                .any(|kind| entry.file_name().as_encoded_bytes().starts_with(kind));
            if is_ours && path.is_dir() && is_stale(&path) {
                // Half of an entry must never stand under its name.
                let trash = OwnedDirectory::new(&self.0, "trash")?;
                fs::rename(&path, trash.path().join("entry"))
                    .map_err(|error| Error::io("remove", &path, error))?;
                // There is a lock only beside an entry that was made here.
                fs::remove_file(path.with_extension("lock")).ok();
                removed.push(format!("cached {}", printable(&path)));
            }
        }
        Ok(removed)
    }

    /// The guest as a file, for a sandbox to run as its `sudo`.
    pub fn guest(&self) -> Result<PathBuf> {
        let fill = |entry: &Path| {
            let file = entry.join("guest");
            let written = fs::write(&file, GUEST)
                .and_then(|()| fs::set_permissions(&file, Permissions::from_mode(0o755)));
            written.map_err(|error| Error::io("write", file, error))
        };
        Ok(self
            .named_entry(&format!("guest-{:.32}", Guest::native().digest()), fill)?
            .join("guest"))
    }

    /// The directory for this state of these files and trees. If there is none, `fill` makes it.
    pub fn entry(
        &self,
        label: &str,
        sources: &[&Path],
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        self.named_entry(&format!("vm-{}", key(label, sources)), fill)
    }

    fn named_entry(&self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.0.join(name);
        let failed = |error| Error::io("write", &entry, error);
        if !entry.exists() {
            // Sandboxes that start together must not each make the same disk.
            let lock = File::create(entry.with_extension("lock")).map_err(failed)?;
            lock.lock().map_err(failed)?;
            let _turn = cofferdam_leftovers::Lock(lock);
            if !entry.exists() {
                self.make(&entry, fill)?;
            }
        }
        note_use(&entry);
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
pub(crate) fn key(label: &str, sources: &[&Path]) -> String {
    let mut hasher = Sha256::new_with_prefix([CACHE_VERSION, label].join("\0"));
    for entry in sources.iter().flat_map(walkdir::WalkDir::new).flatten() {
        let Ok(found) = entry.metadata() else { continue };
        hasher.update(entry.path().as_os_str().as_encoded_bytes());
        hasher.update(format!("\0{} {} {}\0", found.len(), found.ctime(), found.ctime_nsec()));
    }
    hex::encode(&hasher.finalize()[..16])
}
