//! What the build of a Dockerfile needs of a store. The result of each step is an image, which is kept under a
//! key that stands for all that led to it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};

use cofferdam_leftovers::OwnedDirectory;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result, Sandbox, SavedLayer};
use serde_json::{Value, json};

use super::commit::LAYER;
use super::import::{add_file, own_name, with_configuration};
use super::record::Record;
use super::{Image, ImageSource, ImageStore, Origin, UnpackedImage};
use crate::{Observer, Pull, cache};

/// All steps have this name, so that they are listed and removed as one.
pub(super) const STEPS: &str = "build-cache";
/// An archive with nothing in it.
const EMPTY_LAYER: [u8; 1024] = [0; 1024];

/// A store, as a build sees it.
#[derive(Debug, Clone)]
pub struct Steps(pub ImageStore);

impl Steps {
    /// Who is told of progress.
    pub fn observer(&self) -> &Observer {
        &self.0.observer
    }

    /// Puts the image of this name to the policy, and gets it. The name is never taken for a path.
    pub async fn named(&self, spec: &Spec, name: &str, pull: Pull) -> Result<UnpackedImage> {
        let mut source = ImageSource::default();
        source.pull = pull;
        source.find_by_name(&self.0, spec, name).await
    }

    /// The image with no files.
    pub async fn empty(&self) -> Result<UnpackedImage> {
        if let Some(found) = self.find("scratch").await? {
            return Ok(found);
        }
        let make = |store: &ImageStore| {
            let _held = store.hold()?;
            let draft = OwnedDirectory::new(&store.path, "step")?;
            let layer = add_file(draft.path(), &EMPTY_LAYER[..]);
            let record = layer.and_then(|layer| with_configuration(layer, draft.path()));
            let record = record.map_err(|error| Error::io("write to", draft.path(), error))?;
            let record = Record { name: STEPS.into(), origin: Origin::Derived, ..record };
            store.unpacked(store.add(&key_of("scratch"), record, draft.path(), None)?)
        };
        self.0.blocking(make).await
    }

    /// The result of a step that has been made before.
    pub async fn find(&self, key: &str) -> Result<Option<UnpackedImage>> {
        let key = key_of(key);
        let find = move |store: &ImageStore| {
            cache::note_use(&store.record_path(&key));
            store.read_record(&key)?.map(|image| store.unpacked(image)).transpose()
        };
        self.0.blocking(find).await
    }

    /// Adds the plain layer that `fill` writes, on a thread where it may block.
    pub async fn add_layer(
        &self,
        key: &str,
        base: UnpackedImage,
        fill: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Result<UnpackedImage> {
        let names = (key_of(key), STEPS.to_owned());
        let add = move |store: &ImageStore| {
            let draft = OwnedDirectory::new(&store.path, "step")?;
            let failed = |error| Error::io("write to", draft.path(), error);
            let mut out = BufWriter::new(File::create(draft.path().join(LAYER)).map_err(failed)?);
            fill(&mut out)?;
            out.flush().map_err(failed)?;
            store.unpacked(store.add_drafted_layer(&base, &draft, names, Origin::Derived)?)
        };
        self.0.blocking(add).await
    }

    /// Adds what root has changed in a sandbox on `base`.
    pub async fn add_changes(
        &self,
        key: &str,
        base: UnpackedImage,
        sandbox: &dyn Sandbox,
    ) -> Result<(UnpackedImage, SavedLayer)> {
        let names = (key_of(key), STEPS.to_owned());
        let (image, saved) = self.0.add_system_layer(base, sandbox, names, Origin::Derived).await?;
        Ok((self.0.blocking(|store| store.unpacked(image)).await?, saved))
    }

    /// The object `config` of an image's configuration, which has its variables and their like.
    pub fn settings_of(&self, image: &UnpackedImage) -> Result<Value> {
        Ok(self.0.read_configuration(&image.record)?["config"].take())
    }

    /// Keeps the files of the last step under a name, with these settings.
    pub async fn keep(&self, files: UnpackedImage, settings: Value, name: &str) -> Result<Image> {
        let name = own_name(name)?;
        let keep = move |store: &ImageStore| {
            let _held = store.hold()?;
            let mut configuration = store.read_configuration(&files.record)?;
            configuration["config"] = json!(settings);
            let text = configuration.to_string();
            let id = crate::oci::archive::digest_of(text.as_bytes());
            if let Some(same) = store.read_record(&name)?.filter(|image| image.id() == id) {
                return Ok(same);
            }
            let draft = OwnedDirectory::new(&store.path, "step")?;
            let added = add_file(draft.path(), text.as_bytes());
            added.map_err(|error| Error::io("write to", draft.path(), error))?;
            let record = Record::new(&name, Origin::Built, id, files.record.layers.clone());
            store.add(&name, record, draft.path(), None)
        };
        self.0.blocking(keep).await
    }
}

/// No name has a space in it.
fn key_of(step: &str) -> String {
    format!("step {step}")
}

impl ImageStore {
    pub(super) fn read_configuration(&self, record: &Record) -> Result<Value> {
        let path = self.blob_path(&record.config);
        let read = || Ok::<_, io::Error>(serde_json::from_slice(&fs::read(&path)?)?);
        read().map_err(|error| Error::io("read", &path, error))
    }

    /// Leaves one of the steps in a list, with the size that all of them add to their bases.
    pub(super) fn join_steps(&self, images: &mut Vec<Image>) {
        let steps: Vec<_> = images.extract_if(.., |image| image.name() == STEPS).collect();
        // A blob that has just been pruned takes no room.
        let size_of = |step: &Image| self.blob_path(step.record.layers.last()?).metadata().ok();
        let size = steps.iter().filter_map(size_of).map(|blob| blob.len()).sum();
        if let Some(mut newest) = steps.into_iter().max_by_key(Image::last_used) {
            newest.record.size = size;
            images.push(newest);
        }
    }
}
