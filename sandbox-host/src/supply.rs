//! Sends a new guest what its wall does not show.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::backend::{Mount, Spec};
use cofferdam_core::{Access, Error, Result, WorkProgress};
use cofferdam_wire::{OsBytes, Request};
use cofferdam_workspace::{Edits, HostWorkspace};

use crate::channel::{Channel, Purpose};
use crate::files::trees::block_on;
use crate::files::upload::upload;
use crate::{LINKED_GIT, Launch, Role, blocking};

/// How a workspace's origin gets inside.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Supply {
    /// The wall shows all of it.
    #[default]
    Shown,
    /// The wall shows it, but not the git directory that it points to.
    ShownAlone,
    /// It is copied.
    Copied,
    /// It is copied, and its changes are applied to it after each command.
    Mirrored,
}

/// A host file or tree to copy in, which does not count towards the disk limit.
#[derive(Debug, Clone)]
pub struct Load {
    /// On the host.
    pub source: PathBuf,
    /// Inside.
    pub target: PathBuf,
    pub(crate) edits: Edits,
}

impl Load {
    pub(crate) fn whole(source: &Path, target: &Path) -> Self {
        Self { source: source.into(), target: target.into(), edits: Edits::new() }
    }

    /// To another place, from which the wall will show it.
    pub fn beneath(&self, directory: impl AsRef<Path>) -> Self {
        Self {
            target: directory.as_ref().join(self.target.strip_prefix("/").unwrap_or(&self.target)),
            ..self.clone()
        }
    }
}

/// Returns the volumes whose changes must be carried back.
pub(crate) async fn supply(
    spec: &Spec,
    channel: &Arc<Channel>,
    launch: &Launch,
) -> Result<Vec<(Mount, Arc<HostWorkspace>)>> {
    let root = launch.origin.as_ref().map(|origin| origin.root());
    if let Some(volume) = spec
        .volumes()
        .iter()
        .find(|volume| root.is_some_and(|root| volume.directory.starts_with(root)))
    {
        let reason =
            format!("{} is kept inside the workspace; keep its store elsewhere", volume.name);
        return Err(Error::invalid("volume", reason));
    }
    let origin = launch.origin.clone().filter(|_| launch.supply != Supply::Shown);
    let is_written =
        |volume: &&Mount| volume.access == Access::Write && launch.role == Role::Sandbox;
    let volumes = Vec::from_iter(spec.volumes().iter().filter(is_written).cloned());
    if origin.is_none() && volumes.is_empty() && launch.loads.is_empty() {
        return Ok(Vec::new());
    }
    let (channel, workspace) = (channel.clone(), spec.workspace().path().to_owned());
    let (supply, observer, loads) = (launch.supply, launch.observer.clone(), launch.loads.clone());
    let (shows_volumes, must_seal) =
        (launch.shows_volumes, launch.role == Role::Sandbox && !loads.is_empty());
    let copy_all = async move {
        let copy =
            async |root: &Path, request: fn(OsBytes) -> Request, target: &Path, edits: &Edits| {
                upload(&channel, root, (request, target), edits, &observer).await
            };
        let tell = async |request: Request, path: &PathBuf| {
            channel.open(&request, Purpose("prepare", path.clone()))?.done().await
        };
        if let Some(linked) = origin.as_ref().and_then(|origin| origin.linked_git()) {
            copy(linked.root(), Request::Unpack, LINKED_GIT.as_ref(), linked.edits()).await?;
            tell(Request::MarkUnchanged(OsBytes::new(LINKED_GIT)), &LINKED_GIT.into()).await?;
        }
        if let Some(origin) = origin.filter(|_| supply != Supply::ShownAlone) {
            copy(origin.root(), Request::Unpack, &workspace, origin.edits()).await?;
            tell(Request::MarkUnchanged(OsBytes::new(&workspace)), &workspace).await?;
        }
        for Load { source, target, edits } in &loads {
            copy(source, Request::Load, target, edits).await?;
        }
        if must_seal {
            tell(Request::Seal, &workspace).await?;
        }
        let mut mirrored = Vec::new();
        for volume in volumes {
            let path = OsBytes::new(&volume.path);
            if !shows_volumes {
                let origin = HostWorkspace::open_whole(&volume.directory)?;
                copy(origin.root(), Request::Load, &volume.path, origin.edits()).await?;
                tell(Request::MarkUnchanged(path.clone()), &volume.path).await?;
                mirrored.push((volume.clone(), Arc::new(origin)));
            }
            tell(Request::LimitVolume(path, volume.size_limit.as_u64()), &volume.path).await?;
        }
        Ok(mirrored)
    };
    blocking::run_cancellable(&WorkProgress::new(), |job| block_on(job, copy_all)).await
}
