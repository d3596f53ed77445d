//! From the image that the caller names to one that has the guest in it.

mod layer;
mod pull;
mod set_up;
mod store;

use std::path::Path;

use cofferdam_image::etc::User;
use cofferdam_image::{GUEST_PATH, name};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result};
use futures_util::StreamExt;
use layer::Layer;
use serde_json::json;
pub(crate) use store::{Image, prune};
use store::{cached, commit, inspect};
use tokio::io::AsyncWriteExt;

use crate::container::Container;
use crate::engine::Engine;
use crate::options::Options;
use crate::{Progress, Pull};

/// The image to start a sandbox from, and the id that it had before anything of ours was added. `user`
/// is set if it must run as the owner of a host directory.
pub(crate) async fn prepare(
    options: &Options,
    engine: &Engine,
    spec: &Spec,
    user: Option<User>,
) -> Result<(Image, String)> {
    let mut image = find(options, engine, spec).await?;
    if let Some(script) = &options.set_up {
        let base = image.clone();
        let make = async |tag: String| {
            let with_guest = add(options, engine, spec, &image, &Layer::GuestOnly).await?;
            set_up::run(options, engine, spec, &with_guest, script, &tag).await
        };
        // Sandboxes run as the user that the image's maker chose, and not as the script's user.
        let made = cached(engine, json!([base.id, script]), make).await?;
        image = Image { user: base.user, ..made };
    }
    let paths = [spec.workspace().path()]
        .into_iter()
        .chain(spec.volumes().iter().map(|volume| volume.path.as_path()));
    let directories = paths.map(|path| path.to_str().map(String::from)).collect::<Option<_>>();
    let directories = directories
        .ok_or_else(|| Error::invalid("path", "a container engine needs it in UTF-8"))?;
    let layer = Layer::Whole {
        user,
        directories,
        links_workspace: spec.needs_workspace_link(),
        has_gateway: spec.allows_root() && spec.traffic().is_some(),
    };
    Ok((add(options, engine, spec, &image, &layer).await?, image.id))
}

/// Writes an image to a file, as `docker save` does.
pub(crate) async fn save(engine: &Engine, name: &str, path: &Path) -> Result<()> {
    let failed = |error| Error::io("write", path, error);
    let mut file = tokio::fs::File::create(path).await.map_err(failed)?;
    let mut pieces = std::pin::pin!(engine.api.export_image(name));
    while let Some(piece) = pieces.next().await {
        file.write_all(&piece.map_err(engine.failed("save the image"))?).await.map_err(failed)?;
    }
    file.flush().await.map_err(failed)
}

async fn find(options: &Options, engine: &Engine, spec: &Spec) -> Result<Image> {
    let name = options.image.trim();
    let is_plain =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./:@-_[]".contains(&byte));
    if !is_plain
        || !(1..=512).contains(&name.len())
        || name.split('/').any(|part| part.trim_matches('.').is_empty())
    {
        return Err(Error::invalid("image", format!("\"{name:.100}\" is no name like debian:12")));
    }
    name::admit(spec, name).await?;
    let mut found = if options.pull == Pull::Always { None } else { inspect(engine, name).await? };
    if found.is_none() && options.pull != Pull::Never {
        pull::pull(options, engine, name).await?;
        found = inspect(engine, name).await?;
    }
    let found = found.ok_or_else(|| Error::Unavailable {
        reason: format!("the engine has no image named {name}"),
        fix: "pull or build it, or allow pulling".into(),
    })?;
    let of_registries =
        found.repo_digests.iter().flatten().filter_map(|it| Some(it.split_once('@')?.1.into()));
    name::recheck(spec, name, &of_registries.chain(found.id.clone()).collect::<Vec<String>>())
        .await?;
    let wanted = engine.guest()?.architecture();
    match [found.os.as_deref(), found.architecture.as_deref()].map(Option::unwrap_or_default) {
        ["linux", architecture] if architecture == wanted => Ok(Image::read(found)),
        [os, architecture] => Err(Error::Unavailable {
            reason: format!(
                "the image {name} is for {os}/{architecture}, and the engine runs linux/{wanted}"
            ),
            fix: format!("pull or build it with --platform linux/{wanted}"),
        }),
    }
}

async fn add(
    options: &Options,
    engine: &Engine,
    spec: &Spec,
    base: &Image,
    layer: &Layer,
) -> Result<Image> {
    let make = async |tag: String| {
        options.observer.report(Progress::Preparing);
        // This container never runs. What is written where the image has a volume must land in the
        // image itself.
        let mounts: Vec<_> =
            base.volumes.iter().map(|path| json!({ "Type": "tmpfs", "Target": path })).collect();
        let config = |image: &str| json!({ "Image": image, "Entrypoint": [GUEST_PATH], "HostConfig": { "Mounts": mounts, "NetworkMode": "none" } });
        let mut container = Container::create(engine, spec, config(&base.id)).await?;
        if layer.clear(engine, container.id()).await? {
            let cleared = commit(engine, container.id(), &format!("{tag}-cleared"), None).await?;
            container.remove().await?;
            container = Container::create(engine, spec, config(&cleared)).await?;
        }
        let made = async {
            let user = layer.write(engine, container.id(), &base.user).await?;
            commit(engine, container.id(), &tag, user).await.map(drop)
        };
        made.await.and(container.remove().await)
    };
    let guest = engine.guest()?.digest();
    cached(engine, json!([base.id, base.user, guest, format!("{layer:?}")]), make).await
}
