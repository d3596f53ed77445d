//! The order of the steps that make a sandbox.

use std::time::Duration;

use cofferdam_host::contained::{explain, helper_plan, loader, sandbox_plan, settle_paths};
use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::contained::{CPU_DIRECTORY, Contained};
use cofferdam_host::{Isolation, Launch, connect};
use cofferdam_image::etc::USER_VARIABLES;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{
    Enforcement, Error, Level, PlatformProblem, Restriction, Result, Safeguard, Sandbox,
    async_trait,
};
use cofferdam_workspace::WorkspaceFiles;
use cofferdam_workspace::blocking::run_blocking;
use cofferdam_workspace::placement::{Abilities, Method, Placement};
use tokio::time::Instant;

use crate::api::Api;
use crate::attach::{Attachment, attach};
use crate::manifest::{LOADER, PodPlan, SANDBOX, SEALED};
use crate::pod::Pod;
use crate::{KubernetesBackend, network_policy};

/// After this much silence, each end takes the other for dead.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// Covers the copy of the workspace, and the wait in a pool.
const DEADLINE_MARGIN: Duration = Duration::from_secs(600);
const LONGEST_DEADLINE: Duration = Duration::from_secs(i32::MAX as u64);

pub(crate) async fn create(backend: &KubernetesBackend, spec: &Spec) -> Result<Box<dyn Sandbox>> {
    let spec = &settle_paths(spec)?;
    if spec.allows_root() {
        return Err(Error::Unavailable {
            reason: "the policy grants root inside, which Kubernetes' restricted Pod Security Standard refuses".into(),
            fix: "set root = \"deny\" under [system], and put the packages into the image".into(),
        });
    }
    cofferdam_image::name::admit(spec, &backend.image).await?;
    let (api, files) = tokio::try_join!(backend.api(), WorkspaceFiles::open(spec))?;
    // A pod can mount nothing of the application's machine.
    let placement = Placement::plan(spec, files, &Abilities::default())?;

    let measure = {
        let placement = placement.clone();
        let spec = spec.clone();
        move || Ok(placement.space_needed(&spec))
    };
    let size = run_blocking(measure).await?;
    let [start_timeout, headroom, lifetime] = [
        backend.start_timeout,
        backend.headroom,
        spec.limits().lifetime().unwrap_or(Duration::MAX),
    ]
    .map(|part| part.min(LONGEST_DEADLINE));
    let deadline = LONGEST_DEADLINE.min(start_timeout + DEADLINE_MARGIN + lifetime + headroom);
    let manifest = PodPlan { backend, spec, placement: &placement, size, deadline }.pod()?;

    let disk = Safeguard::new(
        Restriction::Disk,
        Level::Monitored,
        "measured as free space falls; the kubelet evicts the pod well past it",
    );
    let gap = network_policy::gap(api, &manifest["metadata"]["labels"]).await?;
    // A caller who has opened the network on purpose, and waived it, keeps that network.
    let may_confine_sockets = gap.is_none();
    let in_a_pod = |plan| Contained {
        has_own_user: true,
        silence_timeout: Some(SILENCE_TIMEOUT),
        may_confine_sockets,
        ..plan
    };
    let enforcement: Enforcement = gap.into_iter().chain([disk]).collect();

    let began = Instant::now();
    let mut pod = Pod::create(api, manifest).await?;
    let attaching = async {
        if placement.with_method(Method::ReadOnlyCopy).next().is_some() {
            pod.wait_for(LOADER, began + start_timeout).await?;
            let plan = Contained { watch_connects: false, ..helper_plan(spec) };
            let mut launch = loader(&placement, SEALED, in_a_pod(plan));
            launch.enforcement = enforcement.clone();
            load(api, spec, &pod.name, launch).await?;
        }
        pod.wait_for(SANDBOX, Instant::now() + start_timeout).await?;
        attach(api, &pod.name, SANDBOX).await
    };
    let (stream, attachment) = match attaching.await {
        Ok(attached) => attached,
        Err(error) => return pod.delete().await.and(Err(error)),
    };
    let mut plan = in_a_pod(sandbox_plan(spec, &placement));
    plan.scratch.push(OsBytes::new(CPU_DIRECTORY));
    let mut launch = Launch { contained: Some(plan), enforcement, ..Launch::new(spec, placement) };
    launch.set(USER_VARIABLES);
    launch.last_moment = Some((began + deadline).into_std());
    let running = RunningPod { pod, attachment, problem: None };
    connect(spec, launch, tokio::io::split(stream), running).await.map_err(explain)
}

/// A guest cannot fill what is read-only to it, so the pod's first container does.
async fn load(api: &Api, spec: &Spec, pod: &str, launch: Launch) -> Result<()> {
    let (stream, attachment) = attach(api, pod, LOADER).await?;
    let loader = connect(spec, launch, tokio::io::split(stream), attachment).await;
    loader.map_err(explain)?.destroy().await.map(drop)
}

#[async_trait]
impl Isolation for Attachment {
    async fn tear_down(&mut self) -> Result<()> {
        Ok(())
    }

    async fn explain_loss(&mut self) -> Option<String> {
        let said = Some(self.stderr.text()).filter(|said| !said.is_empty());
        said.or(Some("the attachment was closed by the cluster, or by something on the way".into()))
    }

    fn platform_problem(&self) -> Option<PlatformProblem> {
        Some(PlatformProblem::ConnectionLost)
    }
}

struct RunningPod {
    pod: Pod,
    attachment: Attachment,
    problem: Option<PlatformProblem>,
}

#[async_trait]
impl Isolation for RunningPod {
    async fn tear_down(&mut self) -> Result<()> {
        self.pod.delete().await
    }

    async fn explain_loss(&mut self) -> Option<String> {
        let Some((problem, reason)) = self.pod.explain_loss().await else {
            self.problem = self.attachment.platform_problem();
            return self.attachment.explain_loss().await;
        };
        self.problem = problem;
        Some(reason)
    }

    fn platform_problem(&self) -> Option<PlatformProblem> {
        self.problem
    }
}
