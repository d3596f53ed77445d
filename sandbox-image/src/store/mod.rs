//! Keeps images on this machine, with no engine. Any number of processes can share a store.
//!
//! ```text
//! images/names/    one record for each name
//! images/blobs/    configurations and layers, named by their digests
//! images/roots/    each image unpacked, named by its layers, and locked while a sandbox uses it
//! images/partial/  what has arrived of images that are being pulled
//! ```
//!
//! An image's blobs move to `blobs` only after all of it has been verified and unpacked.

mod commit;
mod engine_settings;
mod import;
mod owned;
mod prune;
mod pull;
mod record;
mod registry;
mod root;
mod source;
mod steps;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cofferdam_leftovers::{Lock, make_private};
use cofferdam_runtime::{Error, Result};
pub use record::{Image, Origin};
pub use root::{UnpackedImage, resolve_in};
pub use source::ImageSource;
pub use steps::Steps;

use crate::cache::Cache;
pub use crate::oci::layer::most_unpacked;
pub use crate::oci::stream::decompress;
use crate::{Observer, Progress, name};

/// The images on this machine, for the process and VM backends.
///
/// ```no_run
/// # use cofferdam_image::store::ImageStore;
/// # async fn example() -> cofferdam_runtime::Result<()> {
/// let store = ImageStore::open_default()?;
/// let image = store.pull("debian:12").await?;
/// store.export(image.name(), "debian.tar").await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct ImageStore {
    cache: Cache,
    path: PathBuf,
    observer: Observer,
}

impl ImageStore {
    /// Opens the store in the user's cache directory, which is `~/.cache/cofferdam` by default.
    pub fn open_default() -> Result<Self> {
        Self::in_cache(None)
    }

    /// Opens the store in this cache directory, and creates both if need be.
    pub fn open(cache_dir: impl AsRef<Path>) -> Result<Self> {
        Self::in_cache(Some(cache_dir.as_ref()))
    }

    fn in_cache(chosen: Option<&Path>) -> Result<Self> {
        let cache = Cache::open(chosen)?;
        let path = cache.path().join("images");
        for part in ["names", "blobs", "roots", "partial"] {
            let made = make_private(path.join(part));
            made.map_err(|error| Error::io("keep images in", &path, error))?;
        }
        Ok(Self { cache, path, observer: Observer::default() })
    }

    /// Is told of pulls and unpacking as they go. It must not block.
    #[must_use]
    pub fn on_progress(self, observer: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        Self { observer: Observer::new(observer), ..self }
    }

    /// The image of this name, if the store has one.
    pub async fn find(&self, name: &str) -> Result<Option<Image>> {
        let key = name::usual_spelling(&name::parse(name)?);
        self.blocking(move |store| store.read_record(&key)).await
    }

    /// An image's configuration as the OCI specification has it, in JSON. That has its `User`, `WorkingDir` and
    /// `Entrypoint`, which a sandbox does not heed by itself.
    pub async fn configuration(&self, name: &str) -> Result<String> {
        let image = self.find(name).await?.ok_or_else(|| no_such_image(name))?;
        self.blocking(move |store| Ok(store.read_configuration(&image.record)?.to_string())).await
    }

    /// All the images, by name.
    pub async fn list(&self) -> Result<Vec<Image>> {
        let records = self.blocking(Self::all_records).await?;
        let mut images = records.into_iter().map(|(_, image)| image).collect::<Result<Vec<_>>>()?;
        self.join_steps(&mut images);
        images.sort_by(|first, second| first.name().cmp(second.name()));
        Ok(images)
    }

    /// Forgets a name as [`list`](Self::list) gives it, and frees what no other name and no running
    /// sandbox needs.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.blocking(move |store| {
            let by_name =
                name::parse(&name).ok().map(|it| store.record_path(&name::usual_spelling(&it)));
            let mut records = store.all_records()?;
            records.retain(|(path, image)| {
                Some(path) == by_name.as_ref()
                    || image.as_ref().is_ok_and(|image| image.name() == name)
            });
            if records.is_empty() {
                return Err(no_such_image(&name));
            }
            for (path, _) in records {
                fs::remove_file(&path).map_err(|error| Error::io("remove", path, error))?;
            }
            store.free_unnamed().map(drop)
        })
        .await
    }

    /// Runs `work` on a thread where it may block. It finishes even if the caller stops waiting.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&store)).await;
        done.map_err(Error::other)?
    }

    fn blob_path(&self, digest: &str) -> PathBuf {
        self.path.join("blobs").join(digits(digest))
    }

    /// While the result is held, nothing is pruned.
    fn hold(&self) -> Result<Lock> {
        Lock::shared(&self.path).map_err(|error| Error::io("lock", &self.path, error))
    }
}

/// A digest as the name of a file. Only digits are kept, whatever a registry or a record has said.
fn digits(digest: &str) -> String {
    digest.rsplit(':').next().unwrap_or_default().chars().filter(char::is_ascii_hexdigit).collect()
}

fn no_such_image(name: &str) -> Error {
    Error::Unavailable {
        reason: format!("there is no image named {name} on this machine"),
        fix: "pull or import it; \"cofferdam image ls\" lists those that are here".into(),
    }
}

/// Says whether the image or this machine is at fault.
fn refusal(name: &str) -> impl Fn(io::Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ReadOnlyFilesystem => {
            Error::io("unpack", name, error)
        }
        _ => Error::invalid("image", format!("{name}: {error}")),
    }
}
