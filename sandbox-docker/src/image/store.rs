//! The images that an engine has. A derived image is tagged with a hash of all that went into it, so
//! the engine serves as the cache.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bollard::models::ImageInspect;
use bollard::query_parameters::{
    CommitContainerOptionsBuilder, ListImagesOptionsBuilder, RemoveImageOptions,
};
use cofferdam_host::wire::contained::CPU_DIRECTORY;
use cofferdam_image::cache;
use cofferdam_image::etc::User;
use cofferdam_runtime::{Error, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use crate::container::{ContainerPlan, OWNER_LABEL};
use crate::engine::{Engine, from_json, status};

/// Podman would look for a short name in its registries.
const REPOSITORY: &str = "localhost/cofferdam-cache";

/// Raise it when what is put into an image changes.
const CACHE_VERSION: u32 = 3;

/// Sandboxes that start together must not each derive the same image.
static DERIVING: parking_lot::Mutex<BTreeMap<String, std::sync::Arc<Mutex<()>>>> =
    parking_lot::Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub(crate) struct Image {
    pub(crate) id: String,
    /// The image's `USER`. In an image that is ready for a sandbox, that is two numbers.
    pub(crate) user: String,
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) volumes: Vec<String>,
}

impl Image {
    /// A container of this image, with no mounts yet.
    pub(crate) fn container(&self) -> ContainerPlan {
        ContainerPlan {
            image_id: self.id.clone(),
            user: self.user.clone(),
            ..ContainerPlan::default()
        }
    }

    /// The user of an image that is ready for a sandbox.
    pub(crate) fn user_ids(&self) -> Result<User> {
        let (uid, gid) = self.user.split_once(':').unwrap_or_default();
        let ids = uid.parse().ok().zip(gid.parse().ok());
        ids.map(|(uid, gid)| User { uid, gid })
            .ok_or_else(|| Error::Other("the derived image has lost its user".into()))
    }

    pub(super) fn read(found: ImageInspect) -> Self {
        let config = found.config.unwrap_or_default();
        let variables = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let env = variables.map(|(name, value)| (name.into(), value.into()));
        let volumes =
            config.volumes.iter().flatten().map(|path| format!("/{}", path.trim_matches('/')));
        Self {
            id: found.id.unwrap_or_default(),
            user: config.user.clone().unwrap_or_default(),
            env: env.collect(),
            // Podman commits our own volume as one of the image's.
            volumes: volumes.filter(|path| path != CPU_DIRECTORY).collect(),
        }
    }
}

pub(super) async fn inspect(engine: &Engine, name: &str) -> Result<Option<ImageInspect>> {
    match engine.api.inspect_image(name).await {
        Err(error) if status(&error) == Some(404) => Ok(None),
        other => other.map(Some).map_err(engine.failed("inspect the image")),
    }
}

/// The image for this key. If the engine has none, `make` must commit one under the tag it is given.
pub(super) async fn cached<F: Future<Output = Result<()>>>(
    engine: &Engine,
    key: Value,
    make: impl FnOnce(String) -> F,
) -> Result<Image> {
    let tag = hex::encode(&Sha256::digest(json!([CACHE_VERSION, key]).to_string())[..16]);
    let name = format!("{REPOSITORY}:{tag}");
    note_use(&tag);
    if let Some(found) = inspect(engine, &name).await? {
        return Ok(Image::read(found));
    }
    let turn = DERIVING.lock().entry(tag.clone()).or_default().clone();
    let _turn = turn.lock().await;
    if inspect(engine, &name).await?.is_none() {
        make(tag).await?;
    }
    inspect(engine, &name)
        .await?
        .map(Image::read)
        .ok_or_else(|| Error::Other("the derived image was removed at once".into()))
}

/// An engine does not know when an image was last used, so a file for each says that.
fn use_file(tag: &str) -> Option<PathBuf> {
    Some(cache::location(None)?.join("docker").join(tag))
}

fn note_use(tag: &str) {
    // At worst, the image is pruned early, and derived again.
    if let Some(file) = use_file(tag) {
        cofferdam_leftovers::make_private(file.parent().unwrap_or(&file)).ok();
        std::fs::File::create(file).and_then(|file| file.set_modified(SystemTime::now())).ok();
    }
}

/// Removes the derived images that were made long ago, and that this user has not used since. The
/// engine refuses to remove one that a container has. Describes each.
pub(crate) async fn prune(engine: &Engine) -> Result<Vec<String>> {
    let filters = HashMap::from([("label", vec!["cofferdam.cache=1"])]);
    let listing = engine
        .api
        .list_images(Some(ListImagesOptionsBuilder::new().filters(&filters).build()))
        .await;
    let mut removed = Vec::new();
    for image in listing.map_err(engine.failed("list images"))? {
        let made = UNIX_EPOCH + Duration::from_secs(image.created.clamp(0, 1 << 40) as u64);
        for name in &image.repo_tags {
            let Some(file) =
                name.strip_prefix(REPOSITORY).and_then(|rest| use_file(rest.strip_prefix(':')?))
            else {
                continue;
            };
            let last_used =
                file.metadata().and_then(|metadata| metadata.modified()).unwrap_or(made);
            if last_used.elapsed().unwrap_or_default() <= cache::KEPT_UNUSED {
                continue;
            }
            match engine.api.remove_image(name, None::<RemoveImageOptions>, None).await {
                Err(error) if matches!(status(&error), Some(404 | 409)) => continue,
                other => drop(other.map_err(engine.failed("remove an image"))?),
            }
            // An image that another user has derived has no file here.
            std::fs::remove_file(file).ok();
            removed.push(format!("image {name}"));
        }
    }
    Ok(removed)
}

pub(super) async fn commit(
    engine: &Engine,
    container: &str,
    tag: &str,
    user: Option<User>,
) -> Result<String> {
    let options = CommitContainerOptionsBuilder::new()
        .container(container)
        .repo(REPOSITORY)
        .tag(tag)
        .pause(false);
    let user = user.map(|user| user.to_string());
    // Podman reads only the instructions, and not the body.
    let options = options.changes(
        &user.as_ref().map_or("LABEL cofferdam.cache=1".into(), |user| format!("USER {user}")),
    );
    let config: bollard::models::ContainerConfig =
        from_json(json!({ "User": user, "Labels": { OWNER_LABEL: "", "cofferdam.cache": "1" } }))?;
    engine
        .api
        .commit_container(options.build(), config)
        .await
        .map(|image| image.id)
        .map_err(engine.failed("save the derived image"))
}
