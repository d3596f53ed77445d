//! Creating a sandbox.

use crate::sandbox::Forker;
use crate::spec::Asked;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tracing::Instrument;

use crate::backend::{CopyOptions, Spec, VolumeSource};
use crate::command::check_variable;
use crate::gate::{self, Governance};
use crate::network::Resolver;
use crate::volume::{self, VolumeRequest};
use crate::{
    Access, Approver, AuditSink, Backend, ByteSize, Capacity, CredentialBroker, Gate, HOME,
    Identity, Limits, Policy, Restriction, Result, Sandbox, SandboxId, SecretString, WorkProgress,
    Workspace, WorkspaceSource, apart, check_duration, directories, secrets,
};

/// Describes a sandbox, and creates any number of them.
///
/// With nothing but a backend, the sandbox is safe: no network, none of the host's environment, an
/// empty workspace and the default [`Limits`].
#[derive(Clone)]
#[must_use]
pub struct SandboxBuilder {
    backend: Arc<dyn Backend>,
    agent: String,
    task: String,
    asked: Asked,
    volumes: Vec<VolumeRequest>,
    governance: Governance,
    capacity: Option<Capacity>,
    parent: Option<SandboxId>,
}

impl SandboxBuilder {
    /// Starts from the safe defaults.
    pub fn new(backend: impl Backend + 'static) -> Self {
        Self {
            backend: Arc::new(backend),
            agent: "unnamed".into(),
            task: "unnamed".into(),
            asked: Asked {
                cache: directories::cache(),
                uses_git_settings: true,
                ..Asked::default()
            },
            volumes: Vec::new(),
            governance: Governance::default(),
            capacity: None,
            parent: None,
        }
    }

    /// Names the agent, for approvers and the audit trail.
    pub fn agent(self, name: impl Into<String>) -> Self {
        Self { agent: name.into(), ..self }
    }

    /// Names the task, for approvers and the audit trail.
    pub fn task(self, name: impl Into<String>) -> Self {
        Self { task: name.into(), ..self }
    }

    /// Sets what the sandbox works on.
    pub fn workspace(mut self, workspace: Workspace) -> Self {
        self.asked.workspace = workspace;
        self
    }

    /// Sets the limits. Where the policy has a lower one, that holds.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.asked.limits = limits;
        self
    }

    /// Counts the sandbox against a shared cap, so that [`create`](Self::create) waits for room.
    pub fn capacity(self, capacity: Capacity) -> Self {
        Self { capacity: Some(capacity), ..self }
    }

    /// Sets a variable for every command. The sandbox can read it, so it is no place for a secret.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.asked.env.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Shows another host file or directory, read-only, under its own name. Nothing in it is hidden.
    pub fn readable(mut self, path: impl AsRef<Path>) -> Self {
        self.asked.readable.push(path.as_ref().into());
        self
    }

    /// Shows a volume at this absolute path, outside the workspace. The agent must own it, or have
    /// been granted this access.
    pub fn volume(
        mut self,
        volume: impl VolumeSource + 'static,
        path: impl AsRef<Path>,
        access: Access,
    ) -> Self {
        self.volumes.push(VolumeRequest {
            source: Arc::new(volume),
            path: path.as_ref().into(),
            access,
        });
        self
    }

    /// Makes a volume the sandbox's home directory, so that caches and settings outlive the sandbox.
    pub fn home(self, volume: impl VolumeSource + 'static) -> Self {
        self.volume(volume, HOME, Access::Write)
    }

    /// Whether git in the sandbox has the identity and the harmless settings that it would have in the
    /// workspace on the host. By default it has. Without them, commits have a placeholder for their author.
    pub fn git_settings(mut self, is_used: bool) -> Self {
        self.asked.uses_git_settings = is_used;
        self
    }

    /// Names the private directory for what is slow to get or to find out, in place of `~/.cache/cofferdam`:
    /// images, the host's package indexes, and the files in `/etc` that are as their packages installed them.
    /// It can be removed whenever no sandbox is running.
    pub fn cache_in(mut self, directory: impl AsRef<Path>) -> Self {
        self.asked.cache = Some(directory.as_ref().into());
        self
    }

    /// Saves each sandbox's work in this store, however the sandbox ends, under the sandbox's id.
    /// The store is a `WorkStore` or the path of one. Without a store, nothing is saved.
    pub fn save_work_in(mut self, store: impl AsRef<Path>) -> Self {
        self.asked.work.store = Some(store.as_ref().into());
        self
    }

    /// Keeps frozen directories in this store, and the store out of the sandbox's sight, but saves no work.
    pub fn freeze_in(mut self, store: impl AsRef<Path>) -> Self {
        self.asked.work.store = None;
        self.asked.work.other_store = Some(store.as_ref().into());
        self
    }

    /// Whether to save the work even if the sandbox changes nothing, so that a later sandbox can go on
    /// with just the same files. By default, such work is dropped.
    pub fn keep_unchanged_work(mut self, keep: bool) -> Self {
        self.asked.work.keeps_unchanged = keep;
        self
    }

    /// How much room the [steps](Sandbox::history) may take for old versions of files: 1 GiB by default. Past
    /// that, the oldest steps are merged. With 0, no steps are made.
    pub fn step_budget(mut self, budget: ByteSize) -> Self {
        self.asked.work.step_budget = Some(budget);
        self
    }

    /// Saves a note of the application's own beside the work. Secrets in it are redacted.
    pub fn work_label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.asked.work.labels.insert(name.into(), value.into());
        self
    }

    /// Sets the handle for watching and cancelling the collecting, saving and applying of work.
    pub fn work_progress(mut self, progress: WorkProgress) -> Self {
        self.asked.work.progress = progress;
        self
    }

    /// Sets the policy. With none, all that the isolation permits is allowed.
    pub fn policy(mut self, policy: impl Policy + 'static) -> Self {
        self.governance.policy = Some(Arc::new(policy));
        self
    }

    /// Sets an organisation's policy, which this sandbox's own, now or later, can only narrow.
    pub fn ceiling(mut self, ceiling: impl Policy + 'static) -> Self {
        self.governance.ceiling = Some(Arc::new(ceiling));
        self
    }

    /// Names a broker for the sources of the policy's credentials. It replaces a built-in one.
    pub fn broker(
        mut self,
        name: impl Into<String>,
        broker: impl CredentialBroker + 'static,
    ) -> Self {
        self.asked.brokers.insert(name.into(), Arc::new(broker));
        self
    }

    /// Sets how the gateway looks up permitted names. By default it asks the system.
    pub fn resolver(mut self, resolver: impl Resolver + 'static) -> Self {
        self.asked.resolver = Some(Arc::new(resolver));
        self
    }

    /// Keeps a secret of four bytes or more out of audit records. Leased ones are kept out anyway.
    pub fn redact(mut self, secret: impl Into<SecretString>) -> Self {
        self.governance.secrets.push(secret.into());
        self
    }

    /// Sets who answers when the policy asks. With none, the answer is no.
    pub fn approver(mut self, approver: impl Approver + 'static) -> Self {
        self.governance.approver = Some(Arc::new(approver));
        self
    }

    /// How long to wait for an approver before taking silence for no. Ten minutes by default.
    pub fn approval_timeout(mut self, timeout: Duration) -> Self {
        self.governance.approval_timeout = timeout;
        self
    }

    /// Sets where audit records go. If the sink fails, the action is refused.
    pub fn audit(mut self, sink: impl AuditSink + 'static) -> Self {
        self.governance.sink = Some(Arc::new(sink));
        self.governance.best_effort = false;
        self
    }

    /// Works like [`audit`](Self::audit), but if the sink fails, the action goes ahead with a
    /// warning.
    pub fn audit_best_effort(self, sink: impl AuditSink + 'static) -> Self {
        let mut builder = self.audit(sink);
        builder.governance.best_effort = true;
        builder
    }

    /// Accepts a sandbox in which this restriction is absent. It is still enforced where it can be.
    pub fn waive(mut self, restriction: Restriction) -> Self {
        self.asked.demands.waived.push(restriction);
        self
    }

    /// Refuses a sandbox in which this restriction is only monitored.
    pub fn require_kernel(mut self, restriction: Restriction) -> Self {
        self.asked.demands.in_kernel.push(restriction);
        self
    }

    /// Creates a sandbox. It needs a Tokio runtime with I/O and time enabled.
    pub async fn create(&self) -> Result<Box<dyn Sandbox>> {
        self.backend.present(self.create_governed().await?.hand_over()).await
    }

    pub(crate) async fn create_governed(&self) -> Result<gate::Governed> {
        self.create_after(|| {}).await
    }

    /// Calls `has_room` once the sandbox has its share of the capacity.
    pub(crate) async fn create_after(&self, has_room: impl FnOnce()) -> Result<gate::Governed> {
        let local = self.with_local_snapshot().await?;
        local.as_ref().unwrap_or(self).create_locally(has_room).await
    }

    /// Returns another builder if the workspace is a snapshot whose content is in another process.
    async fn with_local_snapshot(&self) -> Result<Option<Self>> {
        let Some(snapshot) = &self.asked.workspace.snapshot else { return Ok(None) };
        let Some(local) = snapshot.store.download().await? else { return Ok(None) };
        let workspace = Workspace::from_snapshot(&local).in_place_of(&self.asked.workspace);
        let workspace = self.asked.workspace.patterns().iter().fold(workspace, Workspace::hide);
        Ok(Some(self.clone().workspace(workspace)))
    }

    async fn create_locally(&self, has_room: impl FnOnce()) -> Result<gate::Governed> {
        let mut spec = self.spec()?;
        let backend = self.backend.name();
        let sandbox = spec.identity().sandbox();
        let span =
            tracing::info_span!("create", %sandbox, backend, agent = self.agent, task = self.task);
        let share = match &self.capacity {
            Some(capacity) => Some(capacity.reserve(&self.agent, spec.limits()).await?),
            None => None,
        };
        has_room();
        let mut held;
        (spec.volumes, held) =
            volume::claim(&self.volumes, &self.agent, spec.asked.workspace.path()).await?;
        held.push(Box::new(share));
        apart::check(&spec)?;
        let created = gate::create(&*self.backend, &spec, self.parent).instrument(span).await?;
        Ok(gate::Governed::new(created, Arc::new(self.clone()), held))
    }

    pub(crate) fn spec(&self) -> Result<Spec> {
        self.asked.limits.validate()?;
        check_duration("approval time-out", self.governance.approval_timeout)?;
        for (name, value) in self.asked.env.iter() {
            check_variable(name, value)?;
        }
        let workspace = self.asked.workspace.clone().checked()?;
        let mut governance = self.governance.clone();
        for (name, value) in &self.asked.env {
            let value = value.to_string_lossy();
            if secrets::is_secret_variable(&name.to_string_lossy()) {
                governance.secrets.push(value.as_ref().into());
            }
            let within = secrets::find(value.as_bytes()).into_iter();
            governance.secrets.extend(within.map(|credential| value[credential].into()));
        }
        if let WorkspaceSource::Git(source) = self.asked.workspace.source()
            && let Some((user, password)) = source.login()
        {
            let is_token = secrecy::ExposeSecret::expose_secret(password).is_empty();
            governance.secrets.push(if is_token { user } else { password }.clone());
        }
        let identity = Identity::new(&self.agent, &self.task)?;
        let gate = Gate::new(identity, workspace.path().into(), governance);
        let mut asked = Asked { workspace, ..self.asked.clone() };
        if let Some(policy) = gate.policy() {
            policy.limits().validate()?;
            asked.limits = asked.limits.min(policy.limits());
            asked.readable.extend(policy.readable());
            for pattern in policy.hidden() {
                asked.workspace = asked.workspace.hide(pattern);
            }
        }
        Ok(Spec::new(gate, self.backend.name().into(), asked))
    }
}

/// A fork has its parent's limits and view, even if the parent's rules have been replaced since.
#[async_trait]
impl Forker for SandboxBuilder {
    async fn fork(&self, parent: &dyn Sandbox, options: CopyOptions) -> Result<Box<dyn Sandbox>> {
        let _in_use = parent.gate().in_use()?;
        let snapshot = parent.take_snapshot(options).await?;
        let workspace = Workspace::from_snapshot(&snapshot).in_place_of(&self.asked.workspace);
        let mut builder = self.clone().workspace(workspace).task(parent.identity().task());
        // A home that cannot be written is of no use, so the fork gets one of its own.
        builder.volumes.retain(|volume| volume.path != Path::new(HOME));
        for volume in builder.volumes.iter_mut() {
            volume.access = Access::Read;
        }
        builder.parent = Some(parent.id());
        builder.asked.work.keeps_unchanged = false;
        let fork = builder.create_governed().await?.hand_over();
        if let Some(policy) = parent.gate().replacement() {
            fork.gate().replace_policy(policy).await?;
        }
        Ok(fork)
    }
}

cofferdam_core::debug_shows!(SandboxBuilder, agent, task);
