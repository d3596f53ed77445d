//! The suite, with the calls made by a client of a server.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use cofferdam::backend::{CopyOptions, FileAnswer, FileOperation, Info, Plumbing, Spec};
use cofferdam::remote::Server;
use cofferdam::{
    Backend, Change, Changes, Child, Command, CurrentUsage, ForwardedPort, ProcessBackend, Report,
    Result, Sandbox, SandboxId, SavedLayer, Snapshot, SyncOptions, Synced, async_trait,
};
use cofferdam_runtime::remote::Forker;

fn run(case: &'static str) {
    cofferdam::conformance::__run(Served::default(), case);
}

cases_that_depend_on_it!($ run; commands, files, file_edits, sync, changes, work, snapshots, state, governance);

/// The serving side's facts about each new sandbox, until its client takes them.
type NewSandboxes = Arc<Mutex<HashMap<SandboxId, Info>>>;

#[derive(Default)]
struct Served(ProcessBackend, NewSandboxes);

#[async_trait]
impl Backend for Served {
    fn name(&self) -> &str {
        self.0.name()
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        let sandbox = self.0.create(spec).await?;
        self.1.lock().unwrap().insert(sandbox.id(), sandbox.info().clone());
        Ok(sandbox)
    }

    async fn present(&self, sandbox: Box<dyn Sandbox>) -> Result<Box<dyn Sandbox>> {
        let sandbox: Arc<dyn Sandbox> = sandbox.into();
        let client = super::connect(Server::new(sandbox.clone()).allow_host_access()).await;
        Ok(Box::new(BothSides {
            served: Some(sandbox),
            ..BothSides::of(Box::new(client), &self.1)
        }))
    }
}

/// Some cases replace the policy or resume saved work, which only the serving side may do. So `info`,
/// with the gate and the end, is that side's.
struct BothSides {
    client: Arc<dyn Sandbox>,
    info: Info,
    /// Only the server has a fork.
    served: Option<Arc<dyn Sandbox>>,
}

struct ClientsForks(Weak<dyn Sandbox>, NewSandboxes);

#[async_trait]
impl Forker for ClientsForks {
    async fn fork(&self, _: &dyn Sandbox, options: CopyOptions) -> Result<Box<dyn Sandbox>> {
        let client = self.0.upgrade().unwrap();
        let fork = cofferdam_runtime::remote::fork(&*client, options).await?;
        Ok(Box::new(BothSides::of(fork, &self.1)))
    }
}

impl BothSides {
    fn of(client: Box<dyn Sandbox>, new_sandboxes: &NewSandboxes) -> Self {
        let info = new_sandboxes.lock().unwrap().remove(&client.id()).unwrap();
        let client: Arc<dyn Sandbox> = client.into();
        let forker = Arc::new(ClientsForks(Arc::downgrade(&client), new_sandboxes.clone()));
        let info = cofferdam_runtime::remote::with_forker(info, forker);
        Self { client, info, served: None }
    }

    fn served(&self) -> &dyn Sandbox {
        self.served.as_deref().unwrap_or(&*self.client)
    }
}

#[async_trait]
impl Plumbing for BothSides {
    fn info(&self) -> &Info {
        &self.info
    }

    async fn file(&self, path: &Path, operation: FileOperation) -> Result<FileAnswer> {
        self.client.file(path, operation).await
    }

    async fn take_snapshot(&self, options: CopyOptions) -> Result<Snapshot> {
        self.client.take_snapshot(options).await
    }

    async fn write_system_layer(&self, file: &Path, keeps_secrets: bool) -> Result<SavedLayer> {
        self.served().write_system_layer(file, keeps_secrets).await
    }
}

#[async_trait]
impl Sandbox for BothSides {
    async fn load_system_layer(&self, file: &Path) -> Result<()> {
        self.served().load_system_layer(file).await
    }

    fn time_remaining(&self) -> Option<Duration> {
        self.served().time_remaining()
    }

    async fn spawn(&self, command: Command) -> Result<Child> {
        self.client.spawn(command).await
    }

    async fn changes(&self) -> Result<Changes> {
        self.client.changes().await
    }

    async fn changes_without_ignored(&self) -> Result<Changes> {
        self.client.changes_without_ignored().await
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        self.client.changed_files().await
    }

    async fn history(&self) -> Result<cofferdam::History> {
        self.client.history().await
    }

    async fn changes_in(&self, step: u64) -> Result<Changes> {
        self.client.changes_in(step).await
    }

    async fn rewind(&self, step: u64) -> Result<cofferdam::Rewound> {
        self.client.rewind(step).await
    }

    async fn revert(&self, step: u64) -> Result<cofferdam::Rewound> {
        self.client.revert(step).await
    }

    async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        self.client.restore(snapshot).await
    }

    async fn sync(&self, options: &SyncOptions) -> Result<Synced> {
        self.client.sync(options).await
    }

    async fn needs_sync(&self) -> Result<bool> {
        self.client.needs_sync().await
    }

    async fn resume_work(&self, work: &Changes) -> Result<Vec<PathBuf>> {
        self.served().resume_work(work).await
    }

    async fn extend_lifetime(&self, by: Duration) -> Result<()> {
        self.client.extend_lifetime(by).await
    }

    async fn forward_port(&self, port: u16, host_port: u16) -> Result<ForwardedPort> {
        self.client.forward_port(port, host_port).await
    }

    async fn revoke(&self, credential: &str) -> Result<()> {
        self.client.revoke(credential).await
    }

    async fn report(&self) -> Result<Report> {
        self.client.report().await
    }

    async fn current_usage(&self) -> Result<CurrentUsage> {
        self.client.current_usage().await
    }

    async fn stop(&self) -> Result<Report> {
        self.client.stop().await
    }

    async fn destroy(&self) -> Result<Report> {
        self.client.destroy().await
    }
}
