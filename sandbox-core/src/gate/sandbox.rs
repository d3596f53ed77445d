//! Wraps any backend's sandbox, so that nothing reaches it but through the gate.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::life::{self, Life};
use super::{InUse, Permit, command};
use crate::backend::{Files, Info};
use crate::limits::check_duration;
use crate::text::printable;
use crate::{
    Change, Changes, Child, Command, CurrentUsage, Error, EventStream, ForwardedPort, Outcome,
    Report, Result, Sandbox, SandboxBuilder, SavedLayer, Snapshot, SnapshotOptions,
};

pub(crate) struct Governed {
    life: Arc<Life>,
    /// The builder that forks are made with.
    builder: SandboxBuilder,
    /// The lifetime with all extensions, and the policy's limit on that.
    lifetime: (Mutex<Duration>, Option<Duration>),
    end_watch: JoinSet<()>,
}

impl Governed {
    pub(crate) fn new(
        (sandbox, permit): (Box<dyn Sandbox>, Permit),
        builder: SandboxBuilder,
        held: Vec<Box<dyn Any + Send + Sync>>,
    ) -> Self {
        let longest = sandbox.gate().policy().and_then(|policy| policy.limits().stated_lifetime());
        let lifetime = (Mutex::new(sandbox.limits().lifetime()), longest);
        let life = Arc::new(Life::new(sandbox, permit, held));
        Self { life, builder, lifetime, end_watch: JoinSet::new() }
    }

    pub(super) fn inner(&self) -> &dyn Sandbox {
        &*self.life.sandbox
    }

    /// Hands a waiting sandbox to its task.
    pub(crate) async fn assign(&self, task: &str) -> Result<()> {
        self.inner().restart_lifetime().await?;
        let journal = &self.inner().gate().0.journal;
        journal.assign(task);
        journal.write(journal.record("task", Outcome::Success)).await.map(drop)
    }

    /// Starts the idle time-out, which must not run while the sandbox waits in a pool.
    pub(crate) fn hand_over(mut self) -> Box<dyn Sandbox> {
        let sandbox = self.inner();
        let watching = life::watch(
            Arc::downgrade(&self.life),
            sandbox.gate().clone(),
            sandbox.info().end.clone(),
            sandbox.limits().idle_timeout(),
        );
        self.end_watch.spawn(watching);
        Box::new(self)
    }

    /// Reading is still allowed once the idle time-out has ended the sandbox.
    pub(super) fn in_use_for_reading(&self) -> Option<InUse> {
        self.inner().gate().in_use().ok()
    }

    async fn announced<T>(
        &self,
        (event, details): (&str, Value),
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let gate = self.inner().gate();
        let sandbox = self.inner().id();
        let _in_use = self.in_use_for_reading();
        let permit = gate.announce(event, details).await?;
        let result = work.instrument(tracing::info_span!("call", %sandbox, event)).await;
        permit.conclude(result, |_| Value::Null).await
    }
}

/// Whoever holds a clone of the gate must not keep the streams of a dropped sandbox open.
impl Drop for Governed {
    fn drop(&mut self) {
        self.inner().gate().0.journal.subscribers.close();
    }
}

#[async_trait]
impl Sandbox for Governed {
    fn info(&self) -> &Info {
        self.inner().info()
    }

    fn files(&self) -> &dyn Files {
        self
    }

    async fn spawn(&self, command: Command) -> Result<Child> {
        let span = tracing::info_span!("spawn", sandbox = %self.inner().id(), program = ?command.get_argv().first());
        let in_use = self.inner().gate().in_use()?;
        let mut child = command::spawn(self.inner(), command).instrument(span).await?;
        child.in_use = Some(in_use);
        Ok(child)
    }

    async fn changes(&self) -> Result<Changes> {
        let _in_use = self.in_use_for_reading();
        let span = tracing::info_span!("changes", sandbox = %self.inner().id());
        self.life.changes.collect(self.inner()).instrument(span).await
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        let _in_use = self.in_use_for_reading();
        let span = tracing::info_span!("changes", sandbox = %self.inner().id());
        self.inner().changed_files().instrument(span).await
    }

    async fn snapshot(&self) -> Result<Snapshot> {
        self.announced(("snapshot", Value::Null), self.inner().snapshot()).await
    }

    async fn snapshot_with(&self, options: SnapshotOptions) -> Result<Snapshot> {
        let details = json!({ "environment": options.includes_environment().then_some(true) });
        self.announced(("snapshot", details), self.inner().snapshot_with(options)).await
    }

    async fn save_system_layer(&self, file: &Path) -> Result<SavedLayer> {
        let details = json!({ "file": printable(file) });
        self.announced(("layer.save", details), self.inner().save_system_layer(file)).await
    }

    async fn load_system_layer(&self, file: &Path) -> Result<()> {
        let details = json!({ "file": printable(file) });
        if !self.inner().gate().allows_root() {
            return Err(Error::invalid(
                "request",
                "a system layer needs a policy that grants root",
            ));
        }
        self.announced(("layer.load", details), self.inner().load_system_layer(file)).await
    }

    async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        let restore = async {
            snapshot.check().await?;
            self.inner().restore(snapshot).await
        };
        self.announced(("restore", Value::Null), restore).await
    }

    async fn resume_work(&self, work: &Changes) -> Result<Vec<PathBuf>> {
        let details = json!({ "changes": work.all.len() });
        self.announced(("resume", details), self.inner().resume_work(work)).await
    }

    async fn fork(&self) -> Result<Box<dyn Sandbox>> {
        self.fork_with(SnapshotOptions::new()).await
    }

    async fn fork_with(&self, options: SnapshotOptions) -> Result<Box<dyn Sandbox>> {
        let _in_use = self.inner().gate().in_use()?;
        let mut snapshot = self.snapshot_with(options).await?;
        snapshot.is_fresh = true;
        self.builder.fork(self.inner(), &snapshot).await
    }

    async fn extend_lifetime(&self, by: Duration) -> Result<()> {
        let extend = async {
            check_duration("extension", by)?;
            let mut lifetime = self.lifetime.0.lock().await;
            if !self.inner().limits().has_lifetime() {
                return Ok(());
            }
            if let Some(longest) = self.lifetime.1.filter(|longest| *lifetime + by > *longest) {
                let reason = format!("the policy limits the whole lifetime to {longest:?}");
                return Err(Error::invalid("extension", reason));
            }
            check_duration("lifetime", *lifetime + by)?;
            // Counted first, so that a dropped future cannot get an extension for free.
            *lifetime += by;
            self.inner().extend_lifetime(by).await.inspect_err(|_| *lifetime -= by)
        };
        self.announced(("extend", json!({ "by_ms": by.as_millis() as u64 })), extend).await
    }

    async fn forward_port(&self, port: u16, host_port: u16) -> Result<ForwardedPort> {
        if port == 0 {
            return Err(Error::invalid("port", "the sandbox's port cannot be 0"));
        }
        let details = json!({ "port": port, "host_port": host_port });
        self.announced(("forward", details), self.inner().forward_port(port, host_port)).await
    }

    async fn restart_lifetime(&self) -> Result<()> {
        Err(Error::invalid(
            "request",
            "a sandbox's lifetime is a limit, and cannot be started again",
        ))
    }

    async fn revoke(&self, credential: &str) -> Result<()> {
        self.inner().revoke(credential).await
    }

    /// Watching a sandbox is no use of it.
    async fn report(&self) -> Result<Report> {
        self.inner().report().await
    }

    async fn current_usage(&self) -> Result<CurrentUsage> {
        self.inner().current_usage().await
    }

    async fn events(&self) -> Result<EventStream> {
        Ok(self.inner().gate().0.journal.subscribers.subscribe())
    }

    fn time_remaining(&self) -> Option<Duration> {
        self.inner().time_remaining()
    }

    async fn stop(&self) -> Result<Report> {
        self.life.stop().await
    }

    async fn destroy(&self) -> Result<Report> {
        self.life.destroy().await
    }
}
