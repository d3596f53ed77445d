//! Puts a client's own tools to the server's gate.

use cofferdam_runtime::remote::{RemoteGate, RemotePermit};
use cofferdam_runtime::{Action, Decision, EventStream, Outcome, Result, async_trait};

use super::link::{Link, OnServer};
use crate::protocol::{GateRequest, Request};

pub(super) struct ServerGate {
    pub(super) link: Link,
    pub(super) allowed_hosts: Vec<String>,
}

#[async_trait]
impl RemoteGate for ServerGate {
    async fn admit(&self, action: Action) -> Result<Box<dyn RemotePermit>> {
        let (permit, ()) = self.link.hold(Request::Gate(GateRequest::Admit(action))).await?;
        Ok(Box::new(permit))
    }

    async fn consult(&self, action: &Action) -> Result<Decision> {
        self.link.call(Request::Gate(GateRequest::Consult(action.clone()))).await
    }

    async fn redact(&self, text: String) -> Result<String> {
        self.link.call(Request::Gate(GateRequest::Redact(text))).await
    }

    async fn events(&self) -> Result<EventStream> {
        super::events::subscribe(&self.link).await
    }

    fn allowed_hosts(&self) -> Vec<String> {
        self.allowed_hosts.clone()
    }
}

/// If it is dropped unfinished, the server records the action as abandoned.
#[async_trait]
impl RemotePermit for OnServer {
    async fn finish(self: Box<Self>, outcome: Outcome) -> Result<()> {
        self.link.call(Request::Gate(GateRequest::Finish(self.handle, outcome))).await
    }
}
