//! The order of the steps that make a sandbox.

use std::path::Path;
use std::sync::Arc;

use cofferdam_core::backend::Spec;
use cofferdam_core::{ByteSize, Result, Sandbox, WorkspaceSource};
use cofferdam_host::container::{
    GIT_IGNORE, HOME, check_paths, contained, open_origin, read_only, written_volumes,
};
use cofferdam_host::wire::OsBytes;
use cofferdam_host::{HostWorkspace, LINKED_GIT, Launch, Observer, Role, Supply};

use crate::container::{self, Mount, Plan};
use crate::engine::Engine;
use crate::image::{self, Image, User};
use crate::{DockerBackend, Progress, workspace};

pub(crate) async fn create(backend: &DockerBackend, spec: &Spec) -> Result<Box<dyn Sandbox>> {
    let (engine, (origin, clone)) = tokio::try_join!(backend.engine(), open_origin(spec))?;
    let (path, source) = (spec.workspace().path(), spec.workspace().source());
    let own = [path, Path::new("/tmp"), Path::new(HOME), Path::new(LINKED_GIT)];
    check_paths(spec)?;
    let readable = spec
        .readable()
        .iter()
        .map(|named| workspace::show_readable(engine, spec, named, origin.as_deref()));
    let readable = readable.collect::<Result<Vec<_>>>()?;

    let written = origin.as_deref().filter(|_| matches!(source, WorkspaceSource::ReadWrite(_)));
    let obstacle = written.and_then(|origin| workspace::obstacle(engine, origin));
    let direct = written.filter(|_| obstacle.is_none());
    let owner = direct.map(|origin| User(origin.survey().owner.0, origin.survey().owner.1));
    let image = image::prepare(backend, engine, spec, owner).await?;

    let (mut plan, mut launch) = (Plan::new(&image), describe(backend, &image, origin.clone()));
    let mut contained = contained(spec, spec.gate().is_watching());
    let mut volumes = vec![own[1], own[2]];
    let has_linked_git = origin.as_ref().is_some_and(|origin| origin.linked_git().is_some());
    let is_read_only = matches!(source, WorkspaceSource::ReadOnly(_));
    let mut _covers = None;
    if let Some(origin) = direct {
        let (directory, ignored) = workspace::mount_directly(spec, origin, &mut plan.mounts)?;
        launch.files.push((GIT_IGNORE.into(), ignored));
        (launch.supply, contained.is_direct, _covers) = (Supply::ShownAlone, true, Some(directory));
        contained.shared.push(OsBytes::new(path));
    } else if !is_read_only {
        launch.supply = if obstacle.is_some() { Supply::Mirrored } else { Supply::Copied };
        launch.notes.extend(obstacle.map(|reason| format!("the workspace is copied, and its changes are applied after each command, because {reason}")));
        volumes.push(path);
    }
    let loader;
    (loader, plan.loader) = load(backend, engine, spec, &image, origin.as_deref()).await?.unzip();
    volumes.extend((has_linked_git && !is_read_only).then_some(own[3]));
    plan.mounts.extend(written_volumes(spec).map(|path| (path.into(), Mount::Volume)));
    contained.scratch = volumes.iter().map(OsBytes::new).collect();
    // The image's own volumes are writable too, so they are labelled and count towards the disk limit.
    let others = Vec::from_iter(image.volumes.iter().map(Path::new).filter(|volume| {
        loader.is_none()
            && !own.contains(volume)
            && spec.volumes().iter().all(|named| named.path != *volume)
    }));
    contained.shared.extend(others.iter().map(OsBytes::new));
    plan.mounts.extend(
        volumes
            .into_iter()
            .chain(others)
            .map(|volume| (volume.into(), Mount::Volume))
            .chain(readable),
    );
    launch.contained = Some(contained);

    let launched = container::launch(backend, engine, spec, plan, launch, clone).await;
    if let Some(loader) = loader {
        loader.destroy().await?;
    }
    Ok(launched?.0)
}

fn describe(backend: &DockerBackend, image: &Image, origin: Option<Arc<HostWorkspace>>) -> Launch {
    let (mut launch, backend) =
        (cofferdam_host::container::launch(image.env.clone(), origin), backend.clone());
    launch.observer = Observer(Some(Arc::new(move |files, size| {
        backend.tell(Progress::Copying { files, size: ByteSize::bytes(size) })
    })));
    launch
}

/// A guest cannot fill a volume that is read-only to it, so another container does that first.
async fn load(
    backend: &DockerBackend,
    engine: &Engine,
    spec: &Spec,
    image: &Image,
    origin: Option<&HostWorkspace>,
) -> Result<Option<(Box<dyn Sandbox>, String)>> {
    let loads = read_only(spec, origin);
    let filled = Vec::from_iter(loads.iter().map(|load| load.target.as_path()));
    if filled.is_empty() {
        return Ok(None);
    }
    let (mut plan, mut launch) = (Plan::new(image), describe(backend, image, None));
    let others = image.volumes.iter().map(Path::new).filter(|volume| !filled.contains(volume));
    plan.mounts
        .extend(filled.iter().copied().chain(others).map(|path| (path.into(), Mount::Volume)));
    launch.role = Role::Loader;
    launch.contained.insert(contained(spec, false)).scratch =
        filled.iter().map(OsBytes::new).collect();
    launch.loads = loads;
    container::launch(backend, engine, spec, plan, launch, None).await.map(Some)
}
