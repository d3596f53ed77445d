//! From what the caller has said about a backend's image to one that a sandbox can be made from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Result, Sandbox};
use tokio::sync::{Mutex, OnceCell};

use super::{Image, ImageStore, Origin, UnpackedImage, no_such_image};
use crate::{Observer, Pull, cache, name, set_up};

/// A backend's image, and how to get it.
#[derive(Debug, Clone, Default)]
pub struct ImageSource {
    /// A name or a path.
    named: PathBuf,
    /// When to pull it.
    pub pull: Pull,
    /// The script that adds to it.
    pub set_up: Option<String>,
    /// The cache directory, if it is not the usual one.
    pub cache: Option<PathBuf>,
    /// Who is told of progress.
    pub observer: Observer,
    /// The state of the files at the path. Looking at a tree is slow, so it is done once.
    fingerprint: Arc<OnceCell<String>>,
    /// Sandboxes that start together must not each pull, import or set up the same image.
    turn: Arc<Mutex<()>>,
}

impl ImageSource {
    /// Changes the image, and keeps the settings.
    #[must_use]
    pub fn with_image(self, named: impl Into<PathBuf>) -> Self {
        Self { named: named.into(), fingerprint: Arc::default(), ..self }
    }

    /// Whether an image has been named.
    pub fn is_set(&self) -> bool {
        !self.named.as_os_str().is_empty()
    }

    /// Puts the image to the policy, and gets it. `create` makes the sandbox for a set-up script.
    pub async fn prepare<F>(
        &self,
        spec: &Spec,
        create: impl FnOnce(Spec, UnpackedImage) -> F,
    ) -> Result<UnpackedImage>
    where
        F: Future<Output = Result<Box<dyn Sandbox>>>,
    {
        let store = ImageStore {
            observer: self.observer.clone(),
            ..ImageStore::in_cache(self.cache.as_deref())?
        };
        let asked_as = self.named.to_string_lossy().into_owned();
        let mut base = match name::is_path(&self.named) {
            true => self.find_at_path(&store, spec).await?,
            false => self.find_by_name(&store, spec, &asked_as).await?,
        };
        base.asked_as.clone_from(&asked_as);
        let Some(script) = &self.set_up else { return Ok(base) };

        let key = format!("set-up {} {} {script}", base.record.config, base.files_key());
        let names = (key.clone(), format!("{} (set up)", base.record.name));
        let run_script = async {
            let builder = create(spec.for_set_up(), base.clone()).await?;
            let made = async {
                set_up::execute(&*builder, set_up::command(script).user("root"), &self.observer)
                    .await?;
                builder.stop().await?;
                store.add_system_layer(base, &*builder, names, Origin::Derived).await
            };
            let made = made.await;
            let destroyed = builder.destroy().await;
            made.and_then(|(image, _)| destroyed.map(|_| image))
        };
        let mut made =
            self.cached(&store, key, set_up::recorded(spec, &asked_as, script, run_script)).await?;
        made.asked_as = asked_as;
        Ok(made)
    }

    pub(super) async fn find_by_name(
        &self,
        store: &ImageStore,
        spec: &Spec,
        named: &str,
    ) -> Result<UnpackedImage> {
        // Most names are written in their usual spelling, and those need not be parsed.
        let mut guesses = [named.to_owned(), format!("{named}:latest")].into_iter();
        let known = guesses.find(|key| !key.contains(' ') && store.record_path(key).exists());
        let key =
            known.map_or_else(|| name::parse(named).map(|it| name::usual_spelling(&it)), Ok)?;
        name::admit(spec, named).await?;
        if self.pull == Pull::Always {
            store.pull(named).await?;
        }
        let pull = async {
            if self.pull == Pull::Never {
                Err(no_such_image(named))
            } else {
                store.pull(named).await
            }
        };
        let image = self.cached(store, key, pull).await?;
        name::recheck(spec, named, &digests(&image)).await.map(|()| image)
    }

    async fn find_at_path(&self, store: &ImageStore, spec: &Spec) -> Result<UnpackedImage> {
        let source = store.check_source(&self.named)?;
        let shown = source.to_string_lossy().into_owned();
        spec.admit_image(&shown, vec![shown.clone()]).await?;
        let look = || {
            let source = source.clone();
            store.blocking(move |_| Ok(cache::key("image", &[Path::new(&source)])))
        };
        let key = format!("path {}", self.fingerprint.get_or_try_init(look).await?);
        let (own_key, name) = (key.clone(), shown.clone());
        let import = store
            .blocking(move |store| store.import_as(&source, (&own_key, &name), Origin::Derived));
        let image = self.cached(store, key, import).await?;
        spec.recheck_image(&shown, [vec![shown.clone()], digests(&image)].concat())
            .await
            .map(|()| image)
    }

    /// The image that the store has under this key, or else the one that `make` puts there.
    async fn cached(
        &self,
        store: &ImageStore,
        key: String,
        make: impl Future<Output = Result<Image>>,
    ) -> Result<UnpackedImage> {
        let find = || {
            let key = key.clone();
            store.blocking(move |store| {
                cache::note_use(&store.record_path(&key));
                store.read_record(&key)?.map(|image| store.unpacked(image)).transpose()
            })
        };
        if let Some(found) = find().await? {
            return Ok(found);
        }
        let _turn = self.turn.lock().await;
        if let Some(found) = find().await? {
            return Ok(found);
        }
        // The future is large, and is hardly ever needed.
        let image = Box::pin(make).await?;
        store.blocking(|store| store.unpacked(image)).await
    }
}

fn digests(image: &UnpackedImage) -> Vec<String> {
    image.record.manifests.iter().chain([&image.record.config]).cloned().collect()
}
