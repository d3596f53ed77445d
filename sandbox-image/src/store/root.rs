//! Unpacks images into the store, and holds them there while they are in use. It blocks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_leftovers::OwnedDirectory;
use cofferdam_runtime::{Error, ImageId, Result};
use cofferdam_wire::root::Ownership;
use serde::{Deserialize, Serialize};

use super::record::Record;
use super::{Image, ImageStore, Lock, digits, refusal};
use crate::Progress;
use crate::oci::archive::digest_of;
use crate::oci::layer::{Unpacker, make_directory, resolve};
use crate::oci::manifest::{Configuration, LARGEST_DOCUMENT, check_layer_count};

/// Raise it when the way of unpacking, or [`Findings`], changes.
const UNPACKING_VERSION: u32 = 1;
pub(super) const ROOT: &str = "root";
const FINDINGS: &str = "findings";
const LARGEST_SMALL_FILE: u64 = 4 << 20;

/// What was learnt in unpacking.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Findings {
    /// The digest of each layer's plain bytes.
    pub(super) diff_ids: Vec<String>,
    owners: Vec<Ownership>,
}

impl Findings {
    pub(super) fn read(entry: &Path) -> io::Result<Self> {
        postcard::from_bytes(&fs::read(entry.join(FINDINGS))?).map_err(io::Error::other)
    }
}

/// An image that sandboxes can be made from. It is not pruned while any clone of this value lives.
#[derive(Debug, Clone)]
pub struct UnpackedImage {
    pub(super) record: Record,
    pub(super) entry: PathBuf,
    /// The name or the path that it was asked for by.
    pub(super) asked_as: String,
    env: BTreeMap<OsString, OsString>,
    pub(super) store: ImageStore,
    _in_use: Arc<Lock>,
}

impl UnpackedImage {
    /// The directory with its files, which all belong to the caller. Nothing may write to it.
    pub fn root(&self) -> PathBuf {
        self.entry.join(ROOT)
    }

    /// What tells it from other images.
    pub fn id(&self) -> ImageId {
        ImageId::new(&self.asked_as, &self.record.config)
    }

    /// What tells its files from those of other images.
    pub fn files_key(&self) -> String {
        root_key(&self.record)
    }

    /// Its variables.
    pub fn env(&self) -> &BTreeMap<OsString, OsString> {
        &self.env
    }

    /// The text of one of its small files, which is empty if there is no such file.
    pub fn read_text(&self, path: &str) -> String {
        let mut bytes = Vec::new();
        if let Ok(file) = resolve(&self.root(), path.as_ref()).and_then(File::open) {
            // A directory reads as nothing, too.
            file.take(LARGEST_SMALL_FILE).read_to_end(&mut bytes).ok();
        }
        String::from_utf8_lossy(&bytes).into()
    }

    /// The owner and the mode of each path that is not simply root's, with the mode that it has here.
    pub fn owners(&self) -> Result<Vec<Ownership>> {
        let findings = Findings::read(&self.entry);
        findings
            .map(|findings| findings.owners)
            .map_err(|error| Error::io("read", &self.entry, error))
    }
}

pub(super) fn root_key(record: &Record) -> String {
    digits(&digest_of(format!("{UNPACKING_VERSION} {}", record.layers.join(" ")).as_bytes()))
}

impl ImageStore {
    pub(super) fn root_entry(&self, record: &Record) -> PathBuf {
        self.path.join("roots").join(root_key(record))
    }

    /// Verifies and unpacks an image, and only then keeps it under this key. Its blobs are in the
    /// store already or in `arrived`, and have been checked against their digests. `base` is an image
    /// that has its first layers. The caller [holds](Self::hold) the store.
    pub(super) fn add(
        &self,
        key: &str,
        mut record: Record,
        arrived: &Path,
        base: Option<&UnpackedImage>,
    ) -> Result<Image> {
        let name = record.name.clone();
        self.unpack_once(&record, arrived, base)?;
        let mut keep = || {
            for digest in record.blobs().filter(|digest| !self.blob_path(digest).exists()) {
                let blob = arrived.join(digits(digest));
                File::open(&blob)?.sync_all()?;
                fs::rename(blob, self.blob_path(digest))?;
            }
            File::open(self.path.join("blobs"))?.sync_all()?;
            let sizes =
                record.layers.iter().map(|digest| Ok(self.blob_path(digest).metadata()?.len()));
            record.size = sizes.sum::<io::Result<u64>>()?;
            record.write(&self.copy_of_record(&record))?;
            record.write(&self.record_path(key))
        };
        keep().map_err(|error| Error::io("keep the image", name, error))?;
        Ok(Image::new(record))
    }

    /// The root has a record too, so that a running sandbox can be committed when its image has lost its name.
    fn copy_of_record(&self, record: &Record) -> PathBuf {
        self.root_entry(record).join(digits(&record.config) + ".json")
    }

    fn unpack_once(
        &self,
        record: &Record,
        arrived: &Path,
        base: Option<&UnpackedImage>,
    ) -> Result<()> {
        let refused = refusal(&record.name);
        let find = |digest: &String| {
            Some(self.blob_path(digest))
                .filter(|kept| kept.exists())
                .unwrap_or_else(|| arrived.join(digits(digest)))
        };
        check_layer_count(record.layers.len()).map_err(&refused)?;
        let configuration = read_configuration(&find(&record.config)).map_err(&refused)?;
        let entry = self.root_entry(record);
        if let Ok(findings) = Findings::read(&entry) {
            return configuration.check_layers(&findings.diff_ids).map_err(&refused);
        }
        self.observer.report(Progress::Preparing);
        let draft = OwnedDirectory::new(&self.path, "root")?;
        let make = || {
            let root = draft.path().join(ROOT);
            let mut findings = Findings::default();
            if let Some(base) = base {
                link_tree(&base.root(), &root)?;
                findings = Findings::read(&base.entry)?;
            }
            let layers = record.layers.iter().skip(findings.diff_ids.len()).map(find);
            let findings = unpack(&root, findings, layers)?;
            configuration.check_layers(&findings.diff_ids)?;
            fs::write(
                draft.path().join(FINDINGS),
                postcard::to_allocvec(&findings).map_err(io::Error::other)?,
            )?;
            publish(draft.path(), &entry)
        };
        make().map_err(&refused)
    }

    /// Opens an image of the store for use. A root that has been cleared away is unpacked again.
    pub(super) fn unpacked(&self, image: Image) -> Result<UnpackedImage> {
        let record = image.record;
        let entry = self.root_entry(&record);
        let in_use = match Lock::shared(&entry).ok().filter(|lock| lock.is_at(&entry)) {
            Some(lock) => lock,
            None => {
                let _held = self.hold()?;
                self.unpack_once(&record, &self.path.join("blobs"), None)?;
                let lock =
                    record.write(&self.copy_of_record(&record)).and_then(|()| Lock::shared(&entry));
                lock.map_err(|error| Error::io("lock", &entry, error))?
            }
        };
        let configuration =
            read_configuration(&self.blob_path(&record.config)).map_err(refusal(&record.name))?;
        let variables = configuration.env().iter().filter(|pair| !pair.contains('\0'));
        let env = variables.filter_map(|pair| pair.split_once('='));
        Ok(UnpackedImage {
            env: env.map(|(name, value)| (name.into(), value.into())).collect(),
            asked_as: record.name.clone(),
            record,
            entry,
            store: self.clone(),
            _in_use: Arc::new(in_use),
        })
    }
}

fn read_configuration(path: &Path) -> io::Result<Configuration> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_DOCUMENT).read_to_end(&mut bytes)?;
    Configuration::parse(&bytes)
}

/// `findings` are those of what is in the root already.
fn unpack(
    root: &Path,
    findings: Findings,
    layers: impl Iterator<Item = PathBuf>,
) -> io::Result<Findings> {
    let Findings { mut diff_ids, owners } = findings;
    let mut unpacker = Unpacker::new(root, owners)?;
    for layer in layers {
        let number = diff_ids.len() + 1;
        let applied = File::open(layer).and_then(|file| unpacker.apply(file));
        diff_ids.push(
            applied.map_err(|error| {
                io::Error::new(error.kind(), format!("layer {number}: {error}"))
            })?,
        );
    }
    Ok(Findings { diff_ids, owners: unpacker.into_owners() })
}

/// A crash must not leave damaged files under a good name. If another process has been quicker, its
/// copy stands.
pub(super) fn publish(draft: &Path, entry: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(File::open(draft)?)?;
    #[cfg(not(target_os = "linux"))]
    rustix::fs::sync();
    match fs::rename(draft, entry) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        other => other,
    }
}

/// Makes a tree that shares its files with another.
fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(from) {
        let entry = entry?;
        let copy = to.join(entry.path().strip_prefix(from).map_err(io::Error::other)?);
        if entry.file_type().is_dir() {
            make_directory(&copy, entry.metadata()?.permissions().mode())?;
        } else {
            fs::hard_link(entry.path(), copy)?;
        }
    }
    Ok(())
}

/// The absolute path, with no link in it, that this one leads to in an unpacked image.
pub fn resolve_in(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let on_host = resolve(root, path)?;
    Ok(Path::new("/").join(on_host.strip_prefix(root).unwrap_or(&on_host)))
}
