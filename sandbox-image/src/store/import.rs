//! Takes images from the host's files: archives, layouts and plain roots.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use cofferdam_leftovers::OwnedDirectory;
use cofferdam_runtime::{Error, Result};
use rustix::process::{getegid, geteuid};
use tar::{EntryType, Header};

use super::record::Record;
use super::{Image, ImageStore, Origin, digits, refusal};
use crate::oci::layer::{Unpacker, most_unpacked};
use crate::oci::manifest::{self, check_digest, check_layer_count, find_image, stated_digest};
use crate::oci::stream::{Hashing, copy_hashed, decompress};
use crate::{ARCHITECTURE, Progress, name};

/// An archive is told from a plain root by the first of these names that it has at its top.
const OF_AN_IMAGE: [&str; 4] = ["blobs", "index.json", "manifest.json", "oci-layout"];
const OF_A_ROOT: [&str; 5] = ["bin", "etc", "lib", "sbin", "usr"];
const MOST_NAMES_LOOKED_AT: usize = 100_000;

impl ImageStore {
    /// Copies an image in, under a name: an OCI archive or layout, what `docker save` writes, or a
    /// root file system as a directory or a tar archive. It stays until it is removed.
    pub async fn import(&self, path: impl AsRef<Path>, name: &str) -> Result<Image> {
        let name = own_name(name)?;
        let source = self.check_source(path.as_ref())?;
        self.blocking(move |store| store.import_as(&source, (&name, &name), Origin::Imported)).await
    }

    /// Returns the real path.
    pub(super) fn check_source(&self, named: &Path) -> Result<PathBuf> {
        let source = named.canonicalize().map_err(|error| Error::Unavailable {
            reason: format!("cannot read the image {} ({error})", named.display()),
            fix: "name a directory, or an image as \"docker save\" writes it".into(),
        })?;
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        if home.iter().chain([&self.path]).any(|private| private.starts_with(&source)) {
            let reason =
                format!("{} is or holds your home directory or the cache", named.display());
            return Err(Error::invalid("image", reason));
        }
        Ok(source)
    }

    pub(super) fn import_as(
        &self,
        source: &Path,
        (key, name): (&str, &str),
        origin: Origin,
    ) -> Result<Image> {
        let _held = self.hold()?;
        self.observer.report(Progress::Preparing);
        let draft = OwnedDirectory::new(&self.path, "import")?;
        let shown = source.display().to_string();
        let record = gather(source, draft.path()).map_err(refusal(&shown))?;
        self.add(key, Record { name: name.into(), origin, ..record }, draft.path(), None)
    }
}

/// The usual spelling of a name that the user gives an image.
pub(super) fn own_name(name: &str) -> Result<String> {
    let reference = name::parse(name)?;
    if reference.digest().is_some() {
        return Err(Error::invalid(
            "image",
            "only a registry can give a name with a digest; use a tag",
        ));
    }
    Ok(name::usual_spelling(&reference))
}

/// Puts the image's blobs into `draft`, under their digests.
fn gather(source: &Path, draft: &Path) -> io::Result<Record> {
    if source.is_dir() {
        let is_layout = ["oci-layout", "index.json", "manifest.json"]
            .iter()
            .any(|it| source.join(it).is_file());
        if is_layout && !OF_A_ROOT.iter().any(|name| source.join(name).is_dir()) {
            return gather_layout(source, draft);
        }
        return with_configuration(add_blob(draft, |out| pack_directory(source, out))?, draft);
    }
    if !source.is_file() {
        return Err(io::Error::other("it is no file or directory"));
    }
    if is_plain_root(source)? {
        return with_configuration(add_file(draft, File::open(source)?)?, draft);
    }
    let layout = draft.join("layout");
    Unpacker::new(&layout, Vec::new())?.apply(File::open(source)?)?;
    let record = gather_layout(&layout, draft)?;
    fs::remove_dir_all(layout).map(|()| record)
}

fn is_plain_root(file: &Path) -> io::Result<bool> {
    // What tells the two apart comes early, and an absurd expansion must not keep us here.
    let start =
        io::Read::take(decompress(File::open(file)?)?, file.metadata()?.len() * 20 + (1 << 20));
    let mut archive = tar::Archive::new(start);
    for member in archive.entries()?.take(MOST_NAMES_LOOKED_AT) {
        let member = member.map_err(|_| io::Error::other("it is no tar archive, or is cut off"))?;
        let path = member.path()?;
        let top = path.components().find(|part| matches!(part, Component::Normal(_)));
        let is_among = |names: &[&str]| {
            names.iter().any(|name| top.is_some_and(|top| top.as_os_str() == *name))
        };
        if is_among(&OF_AN_IMAGE) || is_among(&OF_A_ROOT) {
            return Ok(is_among(&OF_A_ROOT));
        }
    }
    Err(io::Error::other(
        "it is no image as \"docker save\" writes it, and no root with /bin, /etc or /usr",
    ))
}

fn gather_layout(layout: &Path, draft: &Path) -> io::Result<Record> {
    let (files, manifests) = find_image(layout)?;
    check_layer_count(files.layers.len())?;
    let add = |name: &String| {
        let digest = add_file(draft, manifest::open(layout, name)?)?;
        check_digest(stated_digest(name).as_ref().unwrap_or(&digest), &digest).map(|()| digest)
    };
    let layers = files.layers.iter().map(add).collect::<io::Result<_>>()?;
    Ok(Record { manifests, ..Record::new("", Origin::Imported, add(&files.config)?, layers) })
}

/// Makes an image of one layer.
pub(super) fn with_configuration(layer: String, draft: &Path) -> io::Result<Record> {
    let file = File::open(draft.join(digits(&layer)))?;
    let most = most_unpacked(&file)?;
    let diff_id = copy_hashed(io::Read::take(decompress(file)?, most), io::sink())?;
    // The image's id is the digest of this text, so the order of its keys must not vary between builds.
    let configuration = format!(
        r#"{{"architecture":"{ARCHITECTURE}","config":{{}},"os":"linux","rootfs":{{"diff_ids":["{diff_id}"],"type":"layers"}}}}"#
    );
    let config = add_file(draft, configuration.as_bytes())?;
    Ok(Record::new("", Origin::Imported, config, vec![layer]))
}

pub(super) fn add_file(draft: &Path, mut content: impl io::Read) -> io::Result<String> {
    add_blob(draft, |out| io::copy(&mut content, out).map(drop))
}

/// Stores what `fill` writes under its digest, and returns that.
pub(super) fn add_blob(
    draft: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<String> {
    let unnamed = draft.join("unnamed");
    let mut out = BufWriter::with_capacity(256 << 10, Hashing::new(File::create(&unnamed)?));
    fill(&mut out)?;
    out.flush()?;
    let digest = out.get_ref().digest();
    fs::rename(unnamed, draft.join(digits(&digest))).map(|()| digest)
}

/// What belongs to the caller is root's in the image, since an ordinary user can make a root in no other way.
fn pack_directory(root: &Path, out: &mut dyn Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    let mut first_names: BTreeMap<(u64, u64), PathBuf> = BTreeMap::new();
    for entry in walkdir::WalkDir::new(root).sort_by_file_name() {
        let path = entry?.into_path();
        let name = Path::new(".").join(path.strip_prefix(root).map_err(io::Error::other)?);
        let within =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", name.display()));
        let metadata = path.symlink_metadata().map_err(within)?;
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        header.set_uid(if metadata.uid() == geteuid().as_raw() {
            0
        } else {
            metadata.uid().into()
        });
        header.set_gid(if metadata.gid() == getegid().as_raw() {
            0
        } else {
            metadata.gid().into()
        });
        let inode = (metadata.dev(), metadata.ino());
        if metadata.is_dir() {
            archive.append_data(&mut header, &name, io::empty())?;
        } else if metadata.is_symlink() {
            archive.append_link(&mut header, &name, path.read_link()?)?;
        } else if let Some(first) = first_names.get(&inode) {
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            archive.append_link(&mut header, &name, first)?;
        } else if metadata.is_file() {
            let content = io::Read::take(File::open(&path).map_err(within)?, metadata.len());
            archive.append_data(&mut header, &name, content)?;
            first_names.extend((metadata.nlink() > 1).then_some((inode, name)));
        }
    }
    archive.finish()
}
