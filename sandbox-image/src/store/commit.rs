//! Makes an image of a sandbox's system layer, and writes images out for other tools.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter};
use std::path::Path;

use cofferdam_leftovers::{OwnedDirectory, Readers, write_whole};
use cofferdam_runtime::{BoxError, Error, Result, Sandbox, SavedLayer};
use flate2::Compression;
use flate2::write::GzEncoder;
use oci_spec::image::{Descriptor, Digest};
use serde_json::{Value, json};

use super::import::{add_blob, add_file, own_name};
use super::record::{Record, entries};
use super::root::Findings;
use super::{Image, ImageStore, Origin, UnpackedImage, digits, no_such_image};
use crate::GUEST_PATH;
use crate::oci::archive;
use crate::oci::stream::{copy_hashed, media_type};

pub(super) const LAYER: &str = "layer.tar";

impl ImageStore {
    /// Makes an image of the sandbox's own and all that root has changed in it. It stays until it is
    /// removed. The second result names the files that were left out because they hold a secret.
    ///
    /// The sandbox's image must be in this store. That of a Docker sandbox is not; see
    /// [`commit_onto`](Self::commit_onto).
    pub async fn commit(&self, sandbox: &dyn Sandbox, name: &str) -> Result<(Image, SavedLayer)> {
        let Some(image) = sandbox.image().cloned() else {
            return Err(Error::invalid("request", "the sandbox was not made from an image"));
        };
        let base = self.blocking(move |store| {
            let record = digits(image.digest()) + ".json";
            let roots = entries(&store.path.join("roots"))?;
            let found = roots.iter().map(|root| root.join(&record)).find(|path| path.exists());
            Image::read(&found.ok_or_else(|| no_such_image(image.name()))?)
        });
        self.commit_onto(&base.await?, sandbox, name).await
    }

    /// Works like [`commit`](Self::commit), with an image of this store in place of the sandbox's own.
    pub async fn commit_onto(
        &self,
        base: &Image,
        sandbox: &dyn Sandbox,
        name: &str,
    ) -> Result<(Image, SavedLayer)> {
        let name = own_name(name)?;
        let base = base.clone();
        let base = self.blocking(|store| store.unpacked(base)).await?;
        self.add_system_layer(base, sandbox, (name.clone(), name), Origin::Committed).await
    }

    pub(super) async fn add_system_layer(
        &self,
        base: UnpackedImage,
        sandbox: &dyn Sandbox,
        names: (String, String),
        origin: Origin,
    ) -> Result<(Image, SavedLayer)> {
        let draft = OwnedDirectory::new(&self.path, "commit")?;
        let saved = sandbox.save_system_layer(&draft.path().join(LAYER)).await?;
        let add = move |store: &Self| store.add_drafted_layer(&base, &draft, names, origin);
        Ok((self.blocking(add).await?, saved))
    }

    /// `draft` has the plain layer. `names` are the key and the name of the new image.
    pub(super) fn add_drafted_layer(
        &self,
        base: &UnpackedImage,
        draft: &OwnedDirectory,
        (key, name): (String, String),
        origin: Origin,
    ) -> Result<Image> {
        let _held = self.hold()?;
        let record = self.extend(base, draft.path());
        let record = record.map_err(|error| Error::io("commit", &name, error))?;
        self.add(&key, Record { name, origin, ..record }, draft.path(), Some(base))
    }

    /// Puts the blobs of the new image into `draft`, which has its plain layer.
    fn extend(&self, base: &UnpackedImage, draft: &Path) -> io::Result<Record> {
        let mut diff_ids = Findings::read(&base.entry)?.diff_ids;
        let mut layers = base.record.layers.clone();
        layers.push(add_blob(draft, |out| {
            let mut compressed = GzEncoder::new(out, Compression::fast());
            diff_ids.push(copy_hashed(File::open(draft.join(LAYER))?, &mut compressed)?);
            compressed.try_finish()
        })?);
        fs::remove_file(draft.join(LAYER))?;

        let mut configuration: Value =
            serde_json::from_slice(&fs::read(self.blob_path(&base.record.config))?)?;
        configuration["rootfs"] = json!({ "type": "layers", "diff_ids": diff_ids });
        // An engine gives a set-up image the entry point of the container that ran the script.
        if configuration
            .pointer("/config/Entrypoint/0")
            .is_some_and(|program| program == GUEST_PATH)
        {
            configuration["config"]["Entrypoint"] = Value::Null;
        }
        if let Some(history) =
            configuration["history"].as_array_mut().filter(|history| !history.is_empty())
        {
            history.push(json!({ "created_by": "cofferdam image commit" }));
        }
        let config = add_file(draft, configuration.to_string().as_bytes())?;
        Ok(Record::new("", Origin::Committed, config, layers))
    }

    /// Writes an image to a file as an OCI archive, which `docker load` takes too.
    pub async fn export(&self, name: &str, file: impl AsRef<Path>) -> Result<()> {
        let image = self.find(name).await?.ok_or_else(|| no_such_image(name))?;
        let file = file.as_ref().to_owned();
        self.blocking(move |store| {
            let _held = store.hold()?;
            let written = store.write_archive(&image.record, &file);
            written.map_err(|error| Error::io("write the image to", &file, io::Error::other(error)))
        })
        .await
    }

    /// A regular file gets its name only when it is whole.
    fn write_archive(&self, record: &Record, path: &Path) -> Result<(), BoxError> {
        let mut layers = Vec::new();
        for digest in &record.layers {
            let mut blob = BufReader::new(File::open(self.blob_path(digest))?);
            let size = blob.get_ref().metadata()?.len();
            layers.push((
                Descriptor::new(media_type(blob.fill_buf()?), size, digest.parse::<Digest>()?),
                blob,
            ));
        }
        let config = fs::read(self.blob_path(&record.config))?;
        let write =
            |file: &File| archive::write(BufWriter::new(file), &record.name, &config, layers);
        Ok(write_whole(path, Readers::Owner, |file| write(file).map_err(std::io::Error::other))?)
    }
}
