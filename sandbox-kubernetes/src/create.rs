//! The order of the steps that make a sandbox.

use std::sync::Arc;
use std::time::Duration;

use cofferdam_core::backend::Spec;
use cofferdam_core::{
    Level, PlatformProblem, Restriction, Result, Safeguard, Sandbox, async_trait,
};
use cofferdam_host::container::{self, Remote, check_paths, explain, open_origin};
use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::contained::{CPU_DIRECTORY, Contained};
use cofferdam_host::{Launch, Loss, Role, Wall, blocking, connect};
use tempfile::TempDir;
use tokio::time::Instant;

use crate::api::Api;
use crate::attach::{Attachment, attach};
use crate::manifest::{LOADER, Plan, SANDBOX, SEALED};
use crate::pod::Pod;
use crate::{KubernetesBackend, network_policy};

/// After this much silence, each end takes the other for dead.
const PATIENCE: Duration = Duration::from_secs(120);
/// Covers the copy of the workspace, and the wait in a pool.
const MARGIN: Duration = Duration::from_secs(600);
const LONGEST_DEADLINE: Duration = Duration::from_secs(i32::MAX as u64);

pub(crate) async fn create(backend: &KubernetesBackend, spec: &Spec) -> Result<Box<dyn Sandbox>> {
    check_paths(spec)?;
    let (api, (origin, clone)) = tokio::try_join!(backend.api(), open_origin(spec))?;
    let mut launch = container::launch(Default::default(), origin);
    let remote = Arc::new(Remote::plan(spec, &mut launch)?);
    let contained = launch.contained.get_or_insert_default();
    (contained.has_own_user, contained.patience) = (true, Some(PATIENCE));
    contained.scratch.push(OsBytes::new(CPU_DIRECTORY));
    let for_loader = Contained {
        scratch: Vec::new(),
        watch_execs: false,
        watch_connects: false,
        ..contained.clone()
    };

    let measured = (remote.clone(), spec.clone());
    let size = blocking::run_blocking(move || Ok(measured.0.size(&measured.1))).await?;
    let [start_timeout, headroom, lifetime] =
        [backend.start_timeout, backend.headroom, spec.limits().lifetime()]
            .map(|part| part.min(LONGEST_DEADLINE));
    let deadline = LONGEST_DEADLINE.min(start_timeout + MARGIN + lifetime + headroom);
    let manifest = Plan { backend, spec, remote: &remote, size, deadline }.pod()?;

    let disk = Safeguard::new(
        Restriction::Disk,
        Level::Monitored,
        "measured as free space falls; the kubelet evicts the pod well past it",
    );
    let gap = network_policy::gap(api, &manifest["metadata"]["labels"]).await?;
    launch.enforcement = gap.into_iter().chain([disk]).collect();

    let (began, mut pod) = (Instant::now(), Pod::create(api, manifest).await?);
    let attaching = async {
        if !remote.read_only.is_empty() {
            pod.wait_for(LOADER, began + start_timeout).await?;
            let mut loader = Launch::default();
            (loader.role, loader.contained, loader.enforcement) =
                (Role::Loader, Some(for_loader), launch.enforcement.clone());
            loader.loads = remote.read_only.iter().map(|load| load.beneath(SEALED)).collect();
            load(api, spec, &pod.name, loader).await?;
        }
        pod.wait_for(SANDBOX, Instant::now() + start_timeout).await?;
        attach(api, &pod.name, SANDBOX).await
    };
    let (stream, attachment) = match attaching.await {
        Ok(attached) => attached,
        Err(error) => return pod.delete().await.and(Err(error)),
    };
    let last_moment = began + deadline;
    connect(spec, launch, tokio::io::split(stream), Running { pod, attachment, last_moment, clone })
        .await
        .map_err(explain)
}

/// A guest cannot fill what is read-only to it, so the pod's first container does.
async fn load(api: &Api, spec: &Spec, pod: &str, launch: Launch) -> Result<()> {
    let (stream, attachment) = attach(api, pod, LOADER).await?;
    connect(spec, launch, tokio::io::split(stream), attachment)
        .await
        .map_err(explain)?
        .destroy()
        .await
        .map(drop)
}

#[async_trait]
impl Wall for Attachment {
    async fn tear_down(&mut self) -> Result<()> {
        Ok(())
    }

    async fn explain_loss(&mut self) -> Option<Loss> {
        let said = Some(self.complaint.text()).filter(|said| !said.is_empty());
        let reason = said.unwrap_or(
            "the attachment was closed by the cluster, or by something on the way".into(),
        );
        Some(Loss { problem: Some(PlatformProblem::ConnectionLost), reason })
    }
}

struct Running {
    pod: Pod,
    attachment: Attachment,
    last_moment: Instant,
    /// The clone of a git workspace.
    clone: Option<TempDir>,
}

#[async_trait]
impl Wall for Running {
    async fn tear_down(&mut self) -> Result<()> {
        let (deleted, clone) = (self.pod.delete().await, self.clone.take());
        blocking::run_blocking(|| Ok(clone.map(drop))).await.and(deleted)
    }

    async fn explain_loss(&mut self) -> Option<Loss> {
        match self.pod.explain_loss().await {
            None => self.attachment.explain_loss().await,
            loss => loss,
        }
    }

    fn last_moment(&self) -> Option<std::time::Instant> {
        Some(self.last_moment.into_std())
    }
}
