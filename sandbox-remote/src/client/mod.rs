//! The connecting side.

mod approvals;
mod command;
mod events;
mod files;
mod gate;
mod link;
mod work;

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cofferdam_core::backend::{Files, Info};
use cofferdam_core::remote::Description;
use cofferdam_core::{
    Change, Changes, Child, Command, CurrentUsage, Error, EventStream, ForwardedPort, Report,
    Result, Sandbox, SavedLayer, Snapshot, SnapshotOptions, async_trait,
};
use link::Link;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;

use crate::BackgroundProcess;
use crate::protocol::{ProcessRequest, Request, WorkRequest};

/// A sandbox that a [`Server`](crate::Server) serves. It works like any other, except that dropping it
/// only disconnects, and that host paths and forwarded ports are the server's.
pub struct RemoteSandbox {
    link: Link,
    info: Info,
    _end_watch: JoinSet<()>,
}

impl RemoteSandbox {
    /// Connects over any byte stream. To use two halves, join them with `tokio::io::join`.
    pub async fn connect(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self> {
        Self::describe(Link::connect(stream).await?).await
    }

    async fn describe(link: Link) -> Result<Self> {
        let description: Description = link.call(Request::Describe).await?;
        let gate = gate::ServerGate {
            link: link.clone(),
            allowed_hosts: description.allowed_hosts.clone(),
        };
        let info = description.into_info(Arc::new(gate), link.status.end.clone());
        let mut end_watch = JoinSet::new();
        end_watch.spawn(link.clone().watch_for_the_end());
        Ok(Self { link, info, _end_watch: end_watch })
    }

    /// Starts a command that runs on when its `Child` is dropped or this client leaves, and returns it
    /// with its id. A command on which `Child::detach` is called becomes such a process too.
    pub async fn spawn_background(&self, command: Command) -> Result<(u64, Child)> {
        command::open(
            &self.link,
            ProcessRequest::Spawn { command: command.into(), is_background: true },
        )
        .await
    }

    /// The background processes that are running, and the last 32 that have ended, from the oldest.
    pub async fn background_processes(&self) -> Result<Vec<BackgroundProcess>> {
        self.link.call(Request::Process(ProcessRequest::List)).await
    }

    /// Follows a background process, beginning with its recent output. Dropping the child leaves the
    /// process running. A client that reads nothing for two seconds misses output, and is told so.
    pub async fn attach(&self, id: u64) -> Result<Child> {
        Ok(command::open(&self.link, ProcessRequest::Attach(id)).await?.1)
    }

    /// About the last 256 KiB that a background process has written, with both outputs together.
    pub async fn recent_output(&self, id: u64) -> Result<Vec<u8>> {
        let output: Bytes =
            self.link.call(Request::Process(ProcessRequest::RecentOutput(id))).await?;
        Ok(output.into())
    }
}

/// This gives it `read`, `write`, `gate` and the other methods of `dyn Sandbox`.
impl Deref for RemoteSandbox {
    type Target = dyn Sandbox;

    fn deref(&self) -> &Self::Target {
        self
    }
}

impl fmt::Debug for RemoteSandbox {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RemoteSandbox")
            .field("identity", self.identity())
            .finish_non_exhaustive()
    }
}

#[async_trait]
impl Sandbox for RemoteSandbox {
    fn info(&self) -> &Info {
        &self.info
    }

    fn files(&self) -> &dyn Files {
        &self.link
    }

    async fn spawn(&self, command: Command) -> Result<Child> {
        let request = ProcessRequest::Spawn { command: command.into(), is_background: false };
        Ok(command::open(&self.link, request).await?.1)
    }

    async fn changes(&self) -> Result<Changes> {
        work::changes(&self.link).await
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        self.link.call(Request::Work(WorkRequest::ChangedFiles)).await
    }

    async fn snapshot(&self) -> Result<Snapshot> {
        self.snapshot_with(SnapshotOptions::new()).await
    }

    async fn snapshot_with(&self, options: SnapshotOptions) -> Result<Snapshot> {
        work::snapshot(&self.link, self.workspace(), options).await
    }

    async fn save_system_layer(&self, file: &Path) -> Result<SavedLayer> {
        self.link.call(Request::Work(WorkRequest::SaveSystemLayer(files::absolute(file)?))).await
    }

    async fn load_system_layer(&self, file: &Path) -> Result<()> {
        self.link.call(Request::Work(WorkRequest::LoadSystemLayer(files::absolute(file)?))).await
    }

    async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        work::restore(&self.link, snapshot).await
    }

    async fn resume_work(&self, _work: &Changes) -> Result<Vec<PathBuf>> {
        Err(Error::invalid(
            "request",
            "only the process that serves a sandbox can resume saved work in it",
        ))
    }

    async fn fork(&self) -> Result<Box<dyn Sandbox>> {
        self.fork_with(SnapshotOptions::new()).await
    }

    async fn fork_with(&self, options: SnapshotOptions) -> Result<Box<dyn Sandbox>> {
        let (handle, call) = self.link.open(Request::Fork(options)).await?;
        Ok(Box::new(Self::describe(self.link.to_fork(handle, call)).await?))
    }

    async fn extend_lifetime(&self, by: Duration) -> Result<()> {
        self.link.call(Request::ExtendLifetime(by)).await
    }

    async fn restart_lifetime(&self) -> Result<()> {
        Err(Error::invalid(
            "request",
            "a sandbox's lifetime is a limit, and cannot be started again",
        ))
    }

    async fn forward_port(&self, port: u16, host_port: u16) -> Result<ForwardedPort> {
        let (address, call) = self.link.open(Request::ForwardPort { port, host_port }).await?;
        Ok(ForwardedPort::new(address, call))
    }

    async fn revoke(&self, credential: &str) -> Result<()> {
        self.link.call(Request::Revoke(credential.into())).await
    }

    async fn report(&self) -> Result<Report> {
        self.link.call(Request::Report).await
    }

    async fn current_usage(&self) -> Result<CurrentUsage> {
        self.link.call(Request::CurrentUsage).await
    }

    async fn events(&self) -> Result<EventStream> {
        events::subscribe(&self.link).await
    }

    fn time_remaining(&self) -> Option<Duration> {
        self.link.status.time_remaining()
    }

    async fn stop(&self) -> Result<Report> {
        self.link.call(Request::Stop).await
    }

    async fn destroy(&self) -> Result<Report> {
        self.link.call(Request::Destroy).await
    }
}
