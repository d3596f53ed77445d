//! What the client of a sandbox in another process needs from this crate. It changes with
//! `cofferdam-remote`, and is for nobody else.

pub use crate::sandbox::Forker;
use crate::spec::Asked;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::backend::{CopyOptions, EndSignal, InUse, Info, Spec};
use crate::{
    Action, ByteSize, Child, Decision, Enforcement, EventStream, Gate, Identity, ImageId, Limits,
    Outcome, Result, Sandbox, Workspace,
};

/// The gate of a sandbox in another process.
#[async_trait]
pub trait RemoteGate: Send + Sync {
    /// See [`Gate::admit`].
    async fn admit(&self, action: Action) -> Result<Box<dyn RemotePermit>>;
    /// See [`Gate::consult`].
    async fn consult(&self, action: &Action) -> Result<Decision>;
    /// See [`Gate::redact`].
    async fn redact(&self, text: String) -> Result<String>;
    /// See `Sandbox::events`.
    async fn events(&self) -> Result<EventStream>;
    /// See [`Gate::allowed_hosts`].
    fn allowed_hosts(&self) -> Vec<String>;
}

/// A permit that such a gate has given.
#[async_trait]
pub trait RemotePermit: Send + Sync {
    /// Records how the action went.
    async fn finish(self: Box<Self>, outcome: Outcome) -> Result<()>;
}

/// The facts about a sandbox that its clients are told.
#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    identity: Identity,
    backend: String,
    #[serde(with = "crate::encoding")]
    workspace: PathBuf,
    #[serde(with = "crate::encoding")]
    host_directory: Option<PathBuf>,
    writes_to_the_host: bool,
    limits: Limits,
    enforcement: Enforcement,
    #[serde(with = "crate::encoding")]
    hidden: Vec<PathBuf>,
    notes: Vec<String>,
    has_root: bool,
    has_gateway: bool,
    has_steps: bool,
    image: Option<ImageId>,
    work_id: Option<String>,
    /// The hosts that the policy in force opens.
    pub allowed_hosts: Vec<String>,
}

impl Description {
    /// Describes a sandbox.
    pub fn of(sandbox: &dyn Sandbox) -> Self {
        Self {
            identity: sandbox.identity().clone(),
            backend: sandbox.backend().into(),
            workspace: sandbox.workspace().into(),
            host_directory: sandbox.host_directory().map(Into::into),
            writes_to_the_host: sandbox.writes_to_the_host(),
            limits: *sandbox.limits(),
            enforcement: sandbox.enforcement().clone(),
            hidden: sandbox.hidden().into(),
            notes: sandbox.notes().into(),
            has_root: sandbox.has_root(),
            has_gateway: sandbox.info().has_gateway,
            has_steps: sandbox.info().has_steps,
            image: sandbox.image().cloned(),
            work_id: sandbox.work_id().map(Into::into),
            allowed_hosts: sandbox.gate().allowed_hosts(),
        }
    }

    /// The same facts, as a client's `Sandbox` has them.
    pub fn into_info(
        self,
        gate: Arc<dyn RemoteGate>,
        forker: Arc<dyn Forker>,
        end: EndSignal,
    ) -> Info {
        let workspace = match &self.host_directory {
            Some(directory) if self.writes_to_the_host => Workspace::read_write(directory),
            _ => Workspace::empty(),
        };
        let gate = Gate::remote(self.identity, self.workspace.clone(), gate);
        let asked = Asked {
            workspace: workspace.at(self.workspace),
            limits: self.limits,
            ..Asked::default()
        };
        let info = Info {
            hidden: self.hidden,
            notes: self.notes,
            has_root: self.has_root,
            has_gateway: self.has_gateway,
            has_steps: self.has_steps,
            image: self.image,
            work_id: self.work_id,
            host_directory: self.host_directory,
            end,
            ..Info::new(&Spec::new(gate, self.backend, asked), self.enforcement)
        };
        with_forker(info, forker)
    }
}

/// Takes over a command's share in keeping its sandbox from being idle.
pub fn take_use(child: &mut Child) -> Option<InUse> {
    child.in_use.take()
}

/// Keeps a sandbox from being idle, for as long as the result is held.
pub fn begin_use(sandbox: &dyn Sandbox) -> Result<InUse> {
    sandbox.gate().in_use()
}

/// Sets how much of each output a command keeps when capturing.
pub fn with_capture_limit(mut child: Child, limit: ByteSize) -> Child {
    child.capture_limit = limit;
    child
}

/// The same facts, for a sandbox whose forks somebody else makes.
pub fn with_forker(info: Info, forker: Arc<dyn Forker>) -> Info {
    Info { forker: Some(forker), ..info }
}

/// Forks a sandbox as a client has asked.
pub async fn fork(sandbox: &dyn Sandbox, options: CopyOptions) -> Result<Box<dyn Sandbox>> {
    crate::sandbox::begin_fork(sandbox, options).await
}
