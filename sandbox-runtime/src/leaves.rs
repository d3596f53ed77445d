//! What the crates that build images and serve sandboxes need from this one. It changes with them, and is for
//! nobody else.

use std::sync::Arc;

use serde_json::json;
use tokio::io::DuplexStream;

use crate::backend::{CopyOptions, Spec};
use crate::{Error, Outcome, Policy, Result, Sandbox, SandboxBuilder, Snapshot};

/// Opens connections to the ports of one sandbox.
pub trait Dialer: Send + Sync {
    /// A connection to this port on the sandbox's loopback. If nothing listens there, it ends at once.
    fn dial(&self, port: u16) -> Result<DuplexStream>;
}

impl std::fmt::Debug for dyn Dialer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Dialer")
    }
}

/// Connects to a port of a sandbox. Unlike a forwarded port, this is open to nobody else on the host.
pub async fn dial(sandbox: &dyn Sandbox, port: u16) -> Result<DuplexStream> {
    let info = sandbox.info();
    let none = || Error::invalid("request", "this backend cannot connect to a port");
    let dialer = info.dialer.as_ref().ok_or_else(none)?;
    info.spec.note("forward", "", Outcome::Success, json!({ "port": port })).await?;
    dialer.dial(port)
}

/// A snapshot of all that a sandbox has written: its workspace, its home, its system layer and `/tmp`.
pub async fn whole_snapshot(sandbox: &dyn Sandbox) -> Result<Snapshot> {
    sandbox
        .take_snapshot(CopyOptions { includes_environment: true, includes_tmp: true, step: None })
        .await
}

/// The rules that are in force, with their ceiling.
pub fn policy_of(sandbox: &dyn Sandbox) -> Option<Arc<dyn Policy>> {
    sandbox.gate().policy()
}

/// What a builder would ask of its backend, for work that comes before any sandbox.
pub fn spec_of(builder: &SandboxBuilder) -> Result<Spec> {
    builder.spec()
}

/// Returns when the sinks have all that such work has recorded.
pub async fn flush_records(spec: &Spec) -> Result<()> {
    spec.gate.flush_records().await
}
