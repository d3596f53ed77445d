//! The order of the steps that make a sandbox.

use std::path::Path;

use cofferdam_host::contained::{helper_plan, sandbox_plan, settle_paths};
use cofferdam_host::wire::OsBytes;
use cofferdam_host::{Launch, SystemLayer};
use cofferdam_image::etc::{Etc, GIT_IGNORE, USER_VARIABLES, User};
use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{ImageId, Result, Sandbox};
use cofferdam_workspace::WorkspaceFiles;
use cofferdam_workspace::placement::{Covers, Method, Placement};

use crate::container::{self, ContainerPlan, Launched, Mount, Privileges};
use crate::engine::Engine;
use crate::image::{self, Image};
use crate::options::Options;
use crate::{mounts, root};

pub(crate) async fn create(
    options: &Options,
    connecting: impl Future<Output = Result<&Engine>>,
    spec: &Spec,
) -> Result<Box<dyn Sandbox>> {
    let spec = &settle_paths(spec)?;
    let (engine, files) = tokio::try_join!(connecting, WorkspaceFiles::open(spec))?;
    let abilities = mounts::abilities(engine, files.live(), spec.allows_root());
    let placement = Placement::plan(spec, files, &abilities)?;
    let mounts = mounts::plan(engine, &placement)?;

    // A workspace that is mounted can be written only by its owner.
    let bound = placement.with_method(Method::Bind).next();
    let bound = bound.and_then(|placed| Some((placed, placement.workspace().live()?)));
    let owner =
        bound.map(|(_, scanned)| scanned.survey().owner).map(|(uid, gid)| User { uid, gid });
    let (image, base_id) = image::prepare(options, engine, spec, owner).await?;

    let mut container = ContainerPlan { mounts, ..image.container() };
    let mut guest = sandbox_plan(spec, &placement);
    let mut launch = Launch::new(spec, placement.clone());
    launch.observer = options.observer.clone();
    launch.set(USER_VARIABLES);
    launch.image_env = image.env.clone();
    launch.image = Some(ImageId::new(options.image.trim(), base_id));
    guest.has_sudo = true;
    if spec.allows_root() {
        let user = image.user_ids()?;
        container.privileges = Privileges::RootInside;
        guest.user_beside_root = Some((user.uid, user.gid));
        guest.shared.push(OsBytes::new("/"));
        let reserved = image.volumes.iter().map(Into::into).collect();
        let etc = Etc { user, ..Etc::default() };
        launch.system = Some(SystemLayer { etc, reserved, ..SystemLayer::default() });
        launch.enforcement = root::enforcement(engine);
    }

    // What is mounted over the secrets has to exist only until the container runs.
    let mut _stand_ins = None;
    if let Some((placed, scanned)) = bound {
        let label = spec.identity().sandbox().to_string();
        let directory = OwnedDirectory::new(&temporary_directory(), &label)?;
        let covers = Covers::of(scanned);
        let binds = covers.to_binds(placed, directory.path())?;
        container.mounts.extend(binds.into_iter().map(Mount::Bind));
        launch.files.push((GIT_IGNORE.into(), covers.git_ignore));
        guest.is_direct = true;
        guest.shared.push(OsBytes::new(&placed.target));
        _stand_ins = Some(directory);
    }

    let loader = load_read_only(options, engine, spec, &image, &placement).await?;
    match &loader {
        Some(loader) => container.loader = Some(loader.container_id.clone()),
        // The image's own volumes are writable too, so they are labelled and count towards the disk limit.
        None => {
            for volume in image.volumes.iter().map(Path::new) {
                if container.mounts.iter().all(|mount| mount.target() != volume) {
                    guest.shared.push(OsBytes::new(volume));
                    container.mounts.push(Mount::Volume(volume.into()));
                }
            }
        }
    }

    // Podman's kill does not wait for the end, and a loader's volumes outlive their container.
    container.defers_removal = options.defers_removal && !engine.is_podman && loader.is_none();
    launch.contained = Some(guest);
    let launched = container::launch(options, engine, spec, container, launch).await;
    if let Some(loader) = loader {
        loader.sandbox.destroy().await?;
    }
    Ok(launched?.sandbox)
}

/// Starts a container that fills the volumes of the read-only copies, if there are any.
async fn load_read_only(
    options: &Options,
    engine: &Engine,
    spec: &Spec,
    image: &Image,
    placement: &Placement,
) -> Result<Option<Launched>> {
    let copies = placement.with_method(Method::ReadOnlyCopy);
    let filled: Vec<&Path> = copies.map(|placed| placed.target.as_path()).collect();
    if filled.is_empty() {
        return Ok(None);
    }
    let of_image = image.volumes.iter().map(Path::new).filter(|volume| !filled.contains(volume));
    let volumes = filled.iter().copied().chain(of_image);
    let mounts = volumes.map(|target| Mount::Volume(target.into())).collect();
    let container = ContainerPlan { mounts, ..image.container() };

    let mut guest = helper_plan(spec);
    guest.scratch = filled.iter().map(OsBytes::new).collect();
    let launch = Launch {
        observer: options.observer.clone(),
        ..cofferdam_host::contained::loader(placement, "/", guest)
    };
    container::launch(options, engine, spec, container, launch).await.map(Some)
}
