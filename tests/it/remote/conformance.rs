//! The whole suite, with the calls made by a client of a server.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam::backend::{Files, Info, Spec};
use cofferdam::remote::Server;
use cofferdam::{
    Backend, Change, Changes, Child, Command, CurrentUsage, ForwardedPort, ProcessBackend, Report,
    Result, Sandbox, SandboxId, Snapshot, async_trait, conformance_tests,
};

conformance_tests!(Served::default());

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
    client: Box<dyn Sandbox>,
    info: Info,
    /// Only the server has a fork.
    served: Option<Arc<dyn Sandbox>>,
    new_sandboxes: NewSandboxes,
}

impl BothSides {
    fn of(client: Box<dyn Sandbox>, new_sandboxes: &NewSandboxes) -> Self {
        let info = new_sandboxes.lock().unwrap().remove(&client.id()).unwrap();
        Self { client, info, served: None, new_sandboxes: new_sandboxes.clone() }
    }

    fn served(&self) -> &dyn Sandbox {
        self.served.as_deref().unwrap_or(&*self.client)
    }
}

#[async_trait]
impl Sandbox for BothSides {
    fn info(&self) -> &Info {
        &self.info
    }

    fn files(&self) -> &dyn Files {
        self.client.files()
    }

    fn time_remaining(&self) -> Option<Duration> {
        self.served().time_remaining()
    }

    async fn spawn(&self, command: Command) -> Result<Child> {
        self.client.spawn(command).await
    }

    async fn restart_lifetime(&self) -> Result<()> {
        self.client.restart_lifetime().await
    }

    async fn changes(&self) -> Result<Changes> {
        self.client.changes().await
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        self.client.changed_files().await
    }

    async fn snapshot(&self) -> Result<Snapshot> {
        self.client.snapshot().await
    }

    async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        self.client.restore(snapshot).await
    }

    async fn fork(&self) -> Result<Box<dyn Sandbox>> {
        Ok(Box::new(Self::of(self.client.fork().await?, &self.new_sandboxes)))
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

    async fn events(&self) -> Result<cofferdam::EventStream> {
        self.client.events().await
    }

    async fn stop(&self) -> Result<Report> {
        self.client.stop().await
    }

    async fn destroy(&self) -> Result<Report> {
        self.client.destroy().await
    }
}
