//! The whole suite, with every call made by a client of a server.

use std::sync::Arc;
use std::time::Duration;

use cofferdam::backend::{Files, Info, Spec};
use cofferdam::remote::{RemoteSandbox, Server};
use cofferdam::{
    Backend, Change, Changes, Child, Command, CurrentUse, ForwardedPort, ProcessBackend, Report,
    Result, Sandbox, Snapshot, async_trait, conformance_tests,
};

conformance_tests!(Served(ProcessBackend::new()));

struct Served(ProcessBackend);

#[async_trait]
impl Backend for Served {
    fn name(&self) -> &str {
        self.0.name()
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        self.0.create(spec).await
    }

    async fn present(&self, sandbox: Box<dyn Sandbox>) -> Result<Box<dyn Sandbox>> {
        let sandbox: Arc<dyn Sandbox> = sandbox.into();
        let info = sandbox.info().clone();
        let client = super::connect(Server::new(sandbox).let_clients_use_the_host()).await;
        Ok(Box::new(WithServersGate { client, info }))
    }
}

/// Some cases replace the policy, which only the serving side may do. So `info` leads to that gate.
struct WithServersGate {
    client: RemoteSandbox,
    info: Info,
}

#[async_trait]
impl Sandbox for WithServersGate {
    fn info(&self) -> &Info {
        &self.info
    }

    fn files(&self) -> &dyn Files {
        self.client.files()
    }

    fn time_remaining(&self) -> Option<Duration> {
        self.client.time_remaining()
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
        self.client.fork().await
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

    async fn current_use(&self) -> Result<CurrentUse> {
        self.client.current_use().await
    }

    async fn stop(&self) -> Result<Report> {
        self.client.stop().await
    }

    async fn destroy(&self) -> Result<Report> {
        self.client.destroy().await
    }
}
