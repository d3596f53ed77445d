//! Changes what a named sandbox may do, at once and for every later start.

use std::sync::{Arc, OnceLock, Weak};

use serde_json::json;
use tokio::sync::Mutex;

use super::questions::HostQuestions;
use super::{Amendment, NamedSandbox, Record};
use crate::config::{AmendedPolicy, Amendments, Plan, PublishedPort, Questions, Variable};
use crate::remote::{Amender, Server};
use crate::{Error, ForwardedPort, Outcome, Result, Sandbox, async_trait};

/// With this, an agent can tell its user just what to type.
const NAME_VARIABLE: &str = "COFFERDAM_NAME";

impl NamedSandbox {
    /// Changes what it may do, whether it runs or not. No amendment passes a ceiling, and each survives a restart.
    pub async fn amend(&self, amendment: Amendment) -> Result<()> {
        if self.is_running() {
            return self.connect().await?.amend(amendment).await;
        }
        // Holding the name keeps the sandbox from being started meanwhile.
        let _claim = self.registry.listen(&self.name).await?;
        let mut record = self.record()?;
        let mut plan = self.plan(&record)?;
        if let Some(profile) = &record.profile {
            plan.add_rules_of_profile(profile)?;
        }
        let policy = plan.amend(record.amendments.clone(), Questions::when(|| false))?;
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
            let port = PublishedPort { on_host, inside };
            let published = &mut record.config.publish;
            if on_host != 0 && published.iter().any(|other| other.on_host == on_host) {
                return Err(port.is_taken(format_args!("{on_host} is published already")));
            }
            published.push(port);
            policy.clone()
        }
    };
    record.amendments = amended.amendments.clone();
    Ok(amended)
}

/// Amends a running sandbox, in the process that holds it.
#[derive(Clone)]
pub(super) struct Live {
    pub(super) named: NamedSandbox,
    /// The sandbox holds this value as its approver, and so is not held by it.
    sandbox: Arc<OnceLock<Weak<dyn Sandbox>>>,
    /// The lock also makes amendments take turns.
    state: Arc<Mutex<LiveState>>,
}

struct LiveState {
    policy: AmendedPolicy,
    ports: Vec<ForwardedPort>,
}

impl Live {
    /// Gives a plan a policy that can be amended. While `is_attended` says so, its approver is also asked
    /// about hosts that no rule names.
    pub(super) fn prepare(
        named: &NamedSandbox,
        plan: &mut Plan,
        amendments: Amendments,
        is_attended: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        let can_ask = plan.approver.is_some() && !plan.config.names_an_approver();
        let questions = Questions::when(move || can_ask && is_attended());
        let policy = plan.amend(amendments, questions.clone())?;
        plan.config
            .env
            .insert(0, Variable { name: NAME_VARIABLE.into(), value: Some(named.name().into()) });
        let state = Arc::new(Mutex::new(LiveState { policy, ports: Vec::new() }));
        let live = Self { named: named.clone(), sandbox: Arc::default(), state };
        if let Some(approver) = plan.approver.take() {
            plan.approver = Some(Arc::new(HostQuestions::new(live.clone(), approver, questions)));
        }
        Ok(live)
    }

    /// Notes the ports that the plan's sandbox has, and returns its server.
    pub(super) fn begin(
        &self,
        sandbox: &Arc<dyn Sandbox>,
        plan: &Plan,
        ports: &[ForwardedPort],
    ) -> Result<Server> {
        self.sandbox.get_or_init(|| Arc::downgrade(sandbox));
        let real = |(asked, port): (&PublishedPort, &ForwardedPort)| PublishedPort {
            on_host: port.address().port(),
            inside: asked.inside,
        };
        let published: Vec<_> = plan.config.publish.iter().zip(ports).map(real).collect();
        let mut record = self.named.record()?;
        if record.ports != published {
            record.ports = published;
            self.named.write(&record)?;
        }
        Ok(Server::new(sandbox.clone()).allow_host_access().allow_amendments(self.clone()))
    }

    pub(super) fn sandbox(&self) -> Result<Arc<dyn Sandbox>> {
        let sandbox = self.sandbox.get().and_then(Weak::upgrade);
        sandbox.ok_or_else(|| Error::Other("the sandbox is not running".into()))
    }

    async fn publish(&self, mut record: Record, asked: PublishedPort) -> Result<ForwardedPort> {
        let forwarded = self.sandbox()?.forward_port(asked.inside, asked.on_host).await;
        let port = forwarded.map_err(|error| asked.is_taken(error))?;
        record.ports.push(PublishedPort { on_host: port.address().port(), ..asked });
        self.named.write(&record)?;
        Ok(port)
    }
}

#[async_trait]
impl Amender for Live {
    async fn amend(&self, amendment: Amendment) -> Result<()> {
        let sandbox = self.sandbox()?;
        let mut state = self.state.lock().await;
        let before = self.named.record()?;
        let mut record = before.clone();
        let policy = note_in(&mut record, &state.policy, &amendment)?;
        let (kind, subject) = match &amendment {
            Amendment::Allow(text) => ("allow", text),
            Amendment::Deny(text) => ("deny", text),
            Amendment::Revoke(name) => ("revoke", name),
            &Amendment::Publish { on_host, inside } => {
                state.ports.push(self.publish(record, PublishedPort { on_host, inside }).await?);
                return Ok(());
            }
        };
        // The record comes first, so that no crash can bring back what was denied.
        self.named.write(&record)?;
        if let Err(error) = sandbox.gate().replace_policy(policy.clone()).await {
            return self.named.write(&before).and(Err(error));
        }
        state.policy = policy;
        if let Amendment::Revoke(name) = &amendment {
            sandbox.revoke(name).await?;
        }
        sandbox
            .info()
            .spec()
            .note("amend", subject, Outcome::Success, json!({ "kind": kind }))
            .await
    }
}
