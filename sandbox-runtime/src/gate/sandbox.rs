//! Wraps any backend's sandbox, so that nothing reaches it but through the gate.

use crate::sandbox::Forker;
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
use super::{InUse, Permit, command, files};
use crate::backend::{CopyOptions, FileAnswer, FileOperation, Info, Plumbing};
use crate::text::printable;
use crate::{
    Change, Changes, Child, Command, CurrentUsage, Error, ForwardedPort, History, Limits, Outcome,
    Report, Result, Rewound, Sandbox, SavedLayer, Snapshot, SyncOptions, Synced, check_duration,
};

pub(crate) struct Governed {
    life: Arc<Life>,
    info: Info,
    /// The lifetime with all extensions, unless it has no limit.
    lifetime: Mutex<Option<Duration>>,
    /// The policy's limit on that.
    longest_lifetime: Option<Duration>,
    end_watch: JoinSet<()>,
}

impl Governed {
    pub(crate) fn new(
        (sandbox, permit): (Box<dyn Sandbox>, Permit),
        forker: Arc<dyn Forker>,
        held: Vec<Box<dyn Any + Send + Sync>>,
    ) -> Self {
        let of_policy = sandbox.gate().policy().map(|policy| policy.limits()).unwrap_or_default();
        Self {
            info: Info { forker: Some(forker), ..sandbox.info().clone() },
            lifetime: Mutex::new(sandbox.limits().lifetime()),
            longest_lifetime: of_policy.or(Limits::new().without_lifetime()).lifetime(),
            life: Arc::new(Life::new(sandbox, permit, held)),
            end_watch: JoinSet::new(),
        }
    }

    fn inner(&self) -> &dyn Sandbox {
        &*self.life.sandbox
    }

    /// Hands a waiting sandbox to its task.
    pub(crate) async fn assign(&self, task: &str) -> Result<()> {
        // The wait is given back, so that the task has the whole lifetime. This fails for a dead sandbox.
        let lifetime = self.inner().limits().lifetime().unwrap_or_default();
        let waited = lifetime.saturating_sub(self.inner().time_remaining().unwrap_or_default());
        self.inner().extend_lifetime(waited).await?;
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
    fn in_use_for_reading(&self) -> Option<InUse> {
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
impl Plumbing for Governed {
    fn info(&self) -> &Info {
        &self.info
    }

    async fn file(&self, path: &Path, operation: FileOperation) -> Result<FileAnswer> {
        let span = tracing::debug_span!("file", sandbox = %self.inner().id(), operation = operation.kind().0, ?path);
        files::perform(self.inner(), path, operation).instrument(span).await
    }

    async fn take_snapshot(&self, options: CopyOptions) -> Result<Snapshot> {
        let environment = options.includes_environment.then_some(true);
        let details = json!({ "environment": environment, "at": options.step });
        self.announced(("snapshot", details), self.inner().take_snapshot(options)).await
    }

    async fn write_system_layer(&self, file: &Path, keeps_secrets: bool) -> Result<SavedLayer> {
        let details = json!({ "file": printable(file) });
        self.announced(
            ("layer.save", details),
            self.inner().write_system_layer(file, keeps_secrets),
        )
        .await
    }
}

#[async_trait]
impl Sandbox for Governed {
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

    async fn changes_without_ignored(&self) -> Result<Changes> {
        let _in_use = self.in_use_for_reading();
        let span = tracing::info_span!("changes", sandbox = %self.inner().id());
        self.life.changes.collect_without_ignored(self.inner()).instrument(span).await
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        let _in_use = self.in_use_for_reading();
        let span = tracing::info_span!("changes", sandbox = %self.inner().id());
        self.inner().changed_files().instrument(span).await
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
        self.announced(("restore", Value::Null), self.inner().restore(snapshot)).await
    }

    async fn history(&self) -> Result<History> {
        let _in_use = self.in_use_for_reading();
        self.inner().history().await
    }

    async fn changes_in(&self, step: u64) -> Result<Changes> {
        let _in_use = self.in_use_for_reading();
        self.inner().changes_in(step).await
    }

    async fn rewind(&self, step: u64) -> Result<Rewound> {
        self.announced(("rewind", json!({ "at": step })), self.inner().rewind(step)).await
    }

    async fn revert(&self, step: u64) -> Result<Rewound> {
        self.announced(("revert", json!({ "at": step })), self.inner().revert(step)).await
    }

    async fn sync(&self, options: &SyncOptions) -> Result<Synced> {
        let details = json!({ "ignored": options.includes_ignored().then_some(true) });
        self.announced(("sync", details), self.inner().sync(options)).await
    }

    /// Watching the directory is no use of the sandbox.
    async fn needs_sync(&self) -> Result<bool> {
        self.inner().needs_sync().await
    }

    async fn resume_work(&self, work: &Changes) -> Result<Vec<PathBuf>> {
        let details = json!({ "changes": work.all.len() });
        self.announced(("resume", details), self.inner().resume_work(work)).await
    }

    async fn extend_lifetime(&self, by: Duration) -> Result<()> {
        let extend = async {
            check_duration("extension", by)?;
            let mut lifetime = self.lifetime.lock().await;
            let Some(lifetime) = &mut *lifetime else { return Ok(()) };
            if let Some(longest) = self.longest_lifetime
                && *lifetime + by > longest
            {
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
