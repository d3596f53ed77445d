//! Changes what a named sandbox may do, at once and for every later start.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::Mutex;

use super::{Amendment, NamedSandbox, Record};
use crate::config::{AmendedPolicy, PublishedPort};
use crate::remote::Amender;
use crate::{Error, ForwardedPort, Outcome, Result, Sandbox, async_trait};

impl NamedSandbox {
    /// Changes what it may do, whether it runs or not. No amendment passes a ceiling, and each survives a restart.
    pub async fn amend(&self, amendment: Amendment) -> Result<()> {
        if self.is_running() {
            return self.connect().await?.amend(amendment).await;
        }
        // Holding the name keeps the sandbox from being started meanwhile.
        let _claim = self.registry.listen(&self.name).await?;
        let mut record = self.record()?;
        let policy = self.plan(&mut record)?.amend(record.amendments.clone())?;
        note_in(&mut record, &policy, &amendment)?;
        self.write(&record)
    }
}

/// Checks an amendment, and adds it to a record. Returns the policy that results.
fn note_in(
    record: &mut Record,
    policy: &AmendedPolicy,
    amendment: &Amendment,
) -> Result<AmendedPolicy> {
    let amended = match amendment {
        Amendment::Allow(text) => policy.allowing(text)?,
        Amendment::Deny(text) => policy.denying(text)?,
        Amendment::Revoke(name) => policy.revoking(name)?,
        &Amendment::Publish { on_host, inside } => {
            let published = &mut record.config.publish;
            if on_host != 0 && published.iter().any(|port| port.on_host == on_host) {
                return Err(port_is_taken(&format!("{on_host} is published already"), inside));
            }
            published.push(PublishedPort { on_host, inside });
            policy.clone()
        }
    };
    record.amendments = amended.amendments.clone();
    Ok(amended)
}

fn port_is_taken(cause: &str, inside: u16) -> Error {
    let fix = format!("write HOST-PORT:{inside} with another port, or with 0 for any free one");
    Error::invalid("port", format!("{cause}; {fix}"))
}

/// Amends a running sandbox, in its supervisor.
#[derive(Clone)]
pub(super) struct Live {
    named: NamedSandbox,
    pub(super) sandbox: Arc<dyn Sandbox>,
    /// The lock also makes amendments take turns.
    pub(super) state: Arc<Mutex<State>>,
}

pub(super) struct State {
    pub(super) policy: AmendedPolicy,
    ports: Vec<ForwardedPort>,
}

impl Live {
    pub(super) fn new(
        named: &NamedSandbox,
        sandbox: Arc<dyn Sandbox>,
        policy: AmendedPolicy,
    ) -> Self {
        Self {
            named: named.clone(),
            sandbox,
            state: Arc::new(Mutex::new(State { policy, ports: Vec::new() })),
        }
    }

    async fn publish(
        &self,
        mut record: Record,
        on_host: u16,
        inside: u16,
    ) -> Result<ForwardedPort> {
        let forwarded = self.sandbox.forward_port(inside, on_host).await;
        let port = forwarded.map_err(|error| port_is_taken(&error.to_string(), inside))?;
        record.ports.push(PublishedPort { on_host: port.address().port(), inside });
        self.named.write(&record)?;
        Ok(port)
    }

    async fn audit(&self, kind: &str, subject: &str) -> Result<()> {
        let spec = self.sandbox.info().spec();
        spec.note("amend", subject, Outcome::Success, json!({ "kind": kind })).await
    }
}

#[async_trait]
impl Amender for Live {
    async fn amend(&self, amendment: Amendment) -> Result<()> {
        let mut state = self.state.lock().await;
        let before = self.named.record()?;
        let mut record = before.clone();
        let policy = note_in(&mut record, &state.policy, &amendment)?;
        let (kind, subject) = match &amendment {
            Amendment::Allow(text) => ("allow", text),
            Amendment::Deny(text) => ("deny", text),
            Amendment::Revoke(name) => ("revoke", name),
            &Amendment::Publish { on_host, inside } => {
                state.ports.push(self.publish(record, on_host, inside).await?);
                return Ok(());
            }
        };

        // The record comes first, so that no crash can bring back what was denied.
        self.named.write(&record)?;
        if let Err(error) = self.sandbox.gate().replace_policy(policy.replacement()).await {
            return self.named.write(&before).and(Err(error));
        }
        state.policy = policy;
        if let Amendment::Revoke(name) = &amendment {
            self.sandbox.revoke(name).await?;
        }
        self.audit(kind, subject).await
    }
}
