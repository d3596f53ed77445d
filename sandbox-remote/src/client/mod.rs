//! The connecting side.

mod approvals;
mod command;
mod events;
mod files;
mod gate;
mod link;
mod work;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cofferdam_runtime::backend::{CopyOptions, FileAnswer, FileOperation, Info, Plumbing};
use cofferdam_runtime::remote::{Description, Forker};
use cofferdam_runtime::{
    Change, Changes, Child, Command, CurrentUsage, Error, ForwardedPort, History, Report, Result,
    Rewound, Sandbox, SavedLayer, Snapshot, SyncOptions, Synced, async_trait,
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
        let info =
            description.into_info(Arc::new(gate), Arc::new(link.clone()), link.status.end.clone());
        let mut end_watch = JoinSet::new();
        end_watch.spawn(link.clone().watch_for_the_end());
        Ok(Self { link, info, _end_watch: end_watch })
    }

    /// Starts a command that runs on when its `Child` is dropped or this client leaves, and returns it
    /// with its id. A command on which `Child::detach` is called becomes such a process too.
    pub async fn spawn_background(&self, command: Command) -> Result<(u64, Child)> {
        let request = ProcessRequest::Spawn { command: command.into(), is_background: true };
        command::open(&self.link, request).await
    }

    /// Asks for a change to the served sandbox, if its server [allows that](crate::Server::allow_amendments).
    pub async fn amend(&self, amendment: crate::Amendment) -> Result<()> {
        self.link.call(Request::Amend(amendment)).await
    }

    /// Has the server save a fork as new work in its own store, and returns the id of that. It has the files of
    /// this step, or else the present ones.
    pub async fn save_fork(&self, step: Option<u64>) -> Result<String> {
        self.link.call(Request::Work(WorkRequest::SaveFork(step))).await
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

cofferdam_runtime::debug_shows!(RemoteSandbox, identity());

#[async_trait]
impl Forker for Link {
    async fn fork(&self, _parent: &dyn Sandbox, options: CopyOptions) -> Result<Box<dyn Sandbox>> {
        let (handle, call) = self.open(Request::Fork(options)).await?;
        Ok(Box::new(RemoteSandbox::describe(self.to_fork(handle, call)).await?))
    }
}

#[async_trait]
impl Plumbing for RemoteSandbox {
    fn info(&self) -> &Info {
        &self.info
    }

    async fn file(&self, path: &Path, operation: FileOperation) -> Result<FileAnswer> {
        files::perform(&self.link, path, operation).await
    }

    async fn take_snapshot(&self, options: CopyOptions) -> Result<Snapshot> {
        work::snapshot(&self.link, options).await
    }

    /// The server never lets its secrets out.
    async fn write_system_layer(&self, file: &Path, _keeps_secrets: bool) -> Result<SavedLayer> {
        self.link.call(Request::Work(WorkRequest::SaveSystemLayer(files::absolute(file)?))).await
    }
}

#[async_trait]
impl Sandbox for RemoteSandbox {
    async fn spawn(&self, command: Command) -> Result<Child> {
        let request = ProcessRequest::Spawn { command: command.into(), is_background: false };
        Ok(command::open(&self.link, request).await?.1)
    }

    async fn changes(&self) -> Result<Changes> {
        work::changes(&self.link, WorkRequest::Changes).await
    }

    async fn changes_without_ignored(&self) -> Result<Changes> {
        work::changes(&self.link, WorkRequest::ChangesWithoutIgnored).await
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        self.link.call(Request::Work(WorkRequest::ChangedFiles)).await
    }

    async fn load_system_layer(&self, file: &Path) -> Result<()> {
        self.link.call(Request::Work(WorkRequest::LoadSystemLayer(files::absolute(file)?))).await
    }

    async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        work::restore(&self.link, snapshot).await
    }

    async fn history(&self) -> Result<History> {
        work::in_json(&self.link, WorkRequest::History).await
    }

    async fn changes_in(&self, step: u64) -> Result<Changes> {
        work::changes(&self.link, WorkRequest::ChangesIn(step)).await
    }

    async fn rewind(&self, step: u64) -> Result<Rewound> {
        work::in_json(&self.link, WorkRequest::Rewind(step)).await
    }

    async fn revert(&self, step: u64) -> Result<Rewound> {
        work::in_json(&self.link, WorkRequest::Revert(step)).await
    }

    async fn sync(&self, options: &SyncOptions) -> Result<Synced> {
        self.link.call(Request::Work(WorkRequest::Sync(options.clone()))).await
    }

    async fn needs_sync(&self) -> Result<bool> {
        self.link.call(Request::Work(WorkRequest::NeedsSync)).await
    }

    async fn resume_work(&self, _work: &Changes) -> Result<Vec<PathBuf>> {
        Err(Error::invalid(
            "request",
            "only the process that serves a sandbox can resume saved work in it",
        ))
    }

    async fn extend_lifetime(&self, by: Duration) -> Result<()> {
        self.link.call(Request::ExtendLifetime(by)).await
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
