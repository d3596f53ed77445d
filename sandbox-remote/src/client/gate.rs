//! Puts a client's own tools to the server's gate.

use cofferdam_core::remote::{RemoteGate, RemotePermit};
use cofferdam_core::{Action, Decision, Outcome, Result, async_trait};

use super::link::{Link, OpenCall};
use crate::protocol::{GateRequest, Handle, Request};

pub(super) struct ServerGate {
    pub(super) link: Link,
    pub(super) allowed_hosts: Vec<String>,
}

/// If it is dropped unfinished, the server records the action as abandoned.
struct ServerPermit {
    link: Link,
    handle: Handle,
    _call: OpenCall,
}

#[async_trait]
impl RemoteGate for ServerGate {
    async fn admit(&self, action: Action) -> Result<Box<dyn RemotePermit>> {
        let (handle, call) = self.link.open(Request::Gate(GateRequest::Admit(action))).await?;
        Ok(Box::new(ServerPermit { link: self.link.clone(), handle, _call: call }))
    }

    async fn consult(&self, action: &Action) -> Result<Decision> {
        self.link.call(Request::Gate(GateRequest::Consult(action.clone()))).await
    }

    async fn redact(&self, text: String) -> Result<String> {
        self.link.call(Request::Gate(GateRequest::Redact(text))).await
    }

    fn allowed_hosts(&self) -> Vec<String> {
        self.allowed_hosts.clone()
    }
}

#[async_trait]
impl RemotePermit for ServerPermit {
    async fn finish(self: Box<Self>, outcome: Outcome) -> Result<()> {
        self.link.call(Request::Gate(GateRequest::Finish(self.handle, outcome))).await
    }
}
