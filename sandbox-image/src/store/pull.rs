//! Pulls an image into the store.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cofferdam_runtime::{Error, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use oci_client::Reference;

use super::record::Record;
use super::registry::{Failure, Registry, find_login};
use super::{Image, ImageStore, Lock, Origin, digits, engine_settings};
use crate::oci::archive::digest_of;
use crate::oci::layer::LARGEST_UNPACKED;
use crate::oci::manifest::{
    self, Descriptor, Document, LARGEST_DOCUMENT, MOST_NESTED_INDEXES, TOO_DEEP, check_digest,
    check_layer_count, choose,
};
use crate::oci::stream::copy_hashed;
use crate::{login, name};

const PARALLEL_DOWNLOADS: usize = 3;

/// The size of each of an image's blobs, by digest.
type Blobs = BTreeMap<String, u64>;

impl ImageStore {
    /// Pulls an image such as `debian:12`, with the login that Docker's configuration has for its
    /// registry. Only what the store lacks is fetched, and a pull that was cut off goes on where it ended.
    pub async fn pull(&self, name: &str) -> Result<Image> {
        let reference = name::parse(name)?;
        let name = name::usual_spelling(&reference);
        self.observer.pulling(0, 0);
        let (registry, record, blobs) = self.find_anywhere(reference, &name).await?;

        let partial = self.path.join("partial").join(digits(&record.config));
        let for_turn = partial.clone();
        let locks = self.blocking(move |store| Ok((store.hold()?, take_turn(&for_turn)?))).await?;
        let downloaded = self.download_all(&registry, blobs, &partial).await;
        self.blocking(move |store| {
            let _locks = locks;
            let added = match downloaded {
                Ok(()) => store.add(&name, record, &partial, None),
                Err(refused @ Failure::Refused(_)) => Err(refused.into_error(&name)),
                Err(failure) => return Err(failure.into_error(&name)),
            };
            let cleared =
                fs::remove_dir_all(&partial).map_err(|error| Error::io("remove", partial, error));
            added.and_then(|image| cleared.map(|()| image))
        })
        .await
    }

    /// As with Docker, a mirror that fails is passed over.
    async fn find_anywhere(
        &self,
        reference: Reference,
        name: &str,
    ) -> Result<(Registry, Record, Blobs)> {
        for mirrored in engine_settings::mirrors_of(&reference) {
            if let Ok(found) = self.find_at(mirrored, name).await {
                return Ok(found);
            }
        }
        self.find_at(reference, name).await
    }

    async fn find_at(&self, reference: Reference, name: &str) -> Result<(Registry, Record, Blobs)> {
        let for_login = reference.clone();
        let (login, trouble) = self.blocking(move |_| find_login(&for_login)).await?;
        let failed =
            |failure: Failure| login::explain(failure.into_error(name), trouble.as_deref());
        let registry = Registry::connect(reference, login).await.map_err(failed)?;
        let (record, blobs) = find_manifest(&registry, name).await.map_err(failed)?;
        Ok((registry, record, blobs))
    }

    async fn download_all(
        &self,
        registry: &Registry,
        mut blobs: Blobs,
        partial: &Path,
    ) -> Result<(), Failure> {
        blobs.retain(|digest, _| !self.blob_path(digest).exists());
        let total: u64 = blobs.values().sum();
        let lengths: Vec<AtomicU64> = blobs.iter().map(|_| AtomicU64::new(0)).collect();
        let lengths = &lengths;
        let download = |(position, (digest, size)): (usize, (String, u64))| async move {
            let on_length = |length| {
                lengths[position].store(length, Relaxed);
                self.observer
                    .pulling(lengths.iter().map(|length| length.load(Relaxed)).sum(), total);
            };
            download_verified(registry, (&digest, size), &partial.join(digits(&digest)), &on_length)
                .await
        };
        let downloads = stream::iter(blobs.into_iter().enumerate()).map(download);
        downloads.buffer_unordered(PARALLEL_DOWNLOADS).try_collect().await
    }
}

/// Waits until no other pull of the same image is running.
fn take_turn(partial: &PathBuf) -> Result<Lock> {
    loop {
        match fs::create_dir_all(partial).and_then(|()| Lock::exclusive(partial)) {
            Ok(lock) if lock.is_at(partial) => return Ok(lock),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(Error::io("lock", partial, error));
            }
            _ => {}
        }
    }
}

async fn find_manifest(registry: &Registry, name: &str) -> Result<(Record, Blobs), Failure> {
    let mut wanted = registry.reference.digest().map(String::from);
    let mut manifests = Vec::new();
    for _ in 0..=MOST_NESTED_INDEXES {
        let bytes = registry.manifest(wanted.as_deref()).await?;
        let digest = digest_of(&bytes);
        check_digest(wanted.as_ref().unwrap_or(&digest), &digest).map_err(Failure::Refused)?;
        manifests.push(digest);
        match manifest::parse(&bytes, "its manifest").map_err(Failure::Refused)? {
            Document::Index { manifests } => {
                wanted = Some(choose(&manifests).map_err(Failure::Refused)?.digest.to_string());
            }
            Document::Manifest { config, layers } => {
                let blobs = sizes(&config, &layers).map_err(Failure::Refused)?;
                let layers = layers.iter().map(|layer| layer.digest.to_string()).collect();
                let record = Record::new(name, Origin::Pulled, config.digest.to_string(), layers);
                return Ok((Record { manifests, ..record }, blobs));
            }
        }
    }
    Err(Failure::Refused(io::Error::other(TOO_DEEP)))
}

fn sizes(config: &Descriptor, layers: &[Descriptor]) -> io::Result<Blobs> {
    check_layer_count(layers.len())?;
    let size = |blob: &Descriptor| blob.size.unwrap_or(u64::MAX);
    let total = layers.iter().map(size).fold(0, u64::saturating_add);
    if size(config) > LARGEST_DOCUMENT || total > LARGEST_UNPACKED {
        return Err(io::Error::other("its manifest states no sizes, or more than 100 GiB"));
    }
    let blobs: Blobs =
        layers.iter().chain([config]).map(|blob| (blob.digest.to_string(), size(blob))).collect();
    // A digest of another kind could not be verified, and its digits must not be taken for those of ours.
    for digest in blobs.keys() {
        check_digest(digest, &format!("sha256:{}", digits(digest)))?;
    }
    Ok(blobs)
}

async fn download_verified(
    registry: &Registry,
    blob @ (digest, _): (&str, u64),
    path: &Path,
    on_length: &(dyn Fn(u64) + Sync),
) -> Result<(), Failure> {
    // What a crash has left of an earlier try may be damaged, through no fault of the registry's.
    let mut may_begin_again = path.exists();
    loop {
        registry.download(blob, path, on_length).await?;
        let file = File::open(path).map_err(Failure::Disk)?;
        let found = tokio::task::spawn_blocking(|| copy_hashed(file, io::sink())).await;
        let found =
            found.map_err(io::Error::other).and_then(|found| found).map_err(Failure::Disk)?;
        if found == digest || !std::mem::take(&mut may_begin_again) {
            return check_digest(digest, &found).map_err(Failure::Refused);
        }
        fs::remove_file(path).map_err(Failure::Disk)?;
    }
}
