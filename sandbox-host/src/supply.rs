//! Carries out the host's part of a placement: it sends a new guest the directories that are copied.

use cofferdam_image::Observer;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::backend::{Mount, Spec};
use cofferdam_runtime::{Access, Result, WorkProgress};
use cofferdam_wire::{OsBytes, Request};
use cofferdam_workspace::blocking::run_cancellable;
use cofferdam_workspace::placement::{self, Method, Placed, Placement};
use cofferdam_workspace::{Edits, WorkspaceFiles};

use crate::Launch;
use crate::channel::{Channel, Purpose};
use crate::files::trees::block_on;
use crate::files::upload::{Upload, upload};

/// A volume whose changes must be carried back, with the scan of its host directory.
pub(crate) type MirroredVolume = (Mount, Arc<WorkspaceFiles>);

pub(crate) async fn supply(
    spec: &Spec,
    channel: &Arc<Channel>,
    launch: &Launch,
) -> Result<Vec<MirroredVolume>> {
    let is_sandbox = launch.is_for_the_caller();
    let is_copied = |placed: &Placed| matches!(placed.method, Method::Copy | Method::Mirror);
    let has_copies = launch.placement.iter().any(is_copied) || launch.staging.is_some();
    if is_sandbox {
        close_paths(channel, &launch.placement).await?;
    }
    // Most sandboxes on the process backend have nothing to send, and must not wait for a thread.
    if !has_copies && spec.volumes().is_empty() {
        return Ok(Vec::new());
    }
    let sender = Sender {
        channel: channel.clone(),
        observer: launch.observer.clone(),
        placement: launch.placement.clone(),
    };
    let staging = launch.staging.clone();
    let spec = spec.clone();
    let send_all = async move || {
        if let Some(staging) = &staging {
            sender.send_read_only(staging, is_sandbox).await?;
        }
        if !is_sandbox {
            return Ok(Vec::new());
        }
        sender.send_workspace().await?;
        sender.send_writable_volumes(&spec).await
    };
    run_cancellable(&WorkProgress::new(), move |job| block_on(job, send_all())).await
}

/// A layer has every path open to its owner, so an overlay shows them so at first.
async fn close_paths(channel: &Arc<Channel>, placement: &Placement) -> Result<()> {
    for placed in placement.with_method(Method::Overlay) {
        let closed = placed.frozen_part().map(|part| placement.workspace().closed_paths(part));
        for (path, mode) in closed.unwrap_or_default() {
            let path = placed.target.join(path);
            let request = Request::SetMode(OsBytes::new(&path), mode);
            channel.perform(&request, Purpose("prepare", path)).await?;
        }
    }
    Ok(())
}

struct Sender {
    channel: Arc<Channel>,
    observer: Observer,
    placement: Placement,
}

impl Sender {
    /// Sends the workspace and its git directory, if they are copied. Both count towards the disk limit.
    async fn send_workspace(&self) -> Result<()> {
        let is_copied = |placed: &&Placed| {
            matches!(placed.method, Method::Copy | Method::Mirror)
                && placed.purpose != placement::Purpose::Volume
        };
        for placed in self.placement.iter().filter(is_copied) {
            self.copy_placed(placed, Request::Unpack, &placed.target).await?;
            self.mark_unchanged(&placed.target).await?;
        }
        Ok(())
    }

    async fn send_read_only(&self, staging: &Path, must_seal: bool) -> Result<()> {
        let mut has_sent = false;
        for placed in self.placement.with_method(Method::ReadOnlyCopy) {
            self.copy_placed(placed, Request::Load, &placed.target_beneath(staging)).await?;
            has_sent = true;
        }
        if must_seal && has_sent {
            self.request(Request::Seal, staging).await?;
        }
        Ok(())
    }

    async fn send_writable_volumes(&self, spec: &Spec) -> Result<Vec<MirroredVolume>> {
        let mut mirrored = Vec::new();
        for volume in spec.volumes().iter().filter(|volume| volume.access == Access::Write) {
            let path = &spec.gate().real_path(&volume.path);
            if self.placement.with_method(Method::Mirror).any(|placed| placed.target == *path) {
                let scanned = WorkspaceFiles::of_volume(&volume.directory)?;
                let destination = (Request::Load as fn(_) -> _, &**path);
                let no_edits = Edits::new();
                upload(&self.channel, &volume.directory, destination, &no_edits, &self.observer)
                    .await?;
                self.mark_unchanged(path).await?;
                let mut volume = volume.clone();
                volume.path.clone_from(path);
                mirrored.push((volume, Arc::new(scanned)));
            }
            let limit = Request::LimitVolume(OsBytes::new(path), volume.size_limit.as_u64());
            self.request(limit, path).await?;
        }
        Ok(mirrored)
    }

    async fn copy_placed(
        &self,
        placed: &Placed,
        request: fn(OsBytes) -> Request,
        target: &Path,
    ) -> Result<()> {
        let workspace = self.placement.workspace();
        if let Some(part) = placed.frozen_part() {
            let upload = Upload::begin(&self.channel, (request, target), self.observer.clone())?;
            return upload.send_all(workspace.entries(part)).await;
        }
        let live = workspace.live().filter(|_| placed.purpose == placement::Purpose::Workspace);
        let no_edits = Edits::new();
        let edits = live.map_or(&no_edits, |live| live.edits());
        upload(&self.channel, &placed.source, (request, target), edits, &self.observer)
            .await
            .map(drop)
    }

    async fn mark_unchanged(&self, path: &Path) -> Result<()> {
        self.request(Request::MarkUnchanged(OsBytes::new(path)), path).await
    }

    async fn request(&self, request: Request, path: &Path) -> Result<()> {
        self.channel.perform(&request, Purpose("prepare", PathBuf::from(path))).await
    }
}
