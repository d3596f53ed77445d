//! The gate: every action is decided, approved if need be, and recorded before it happens.

mod activity;
mod approvals;
mod changes;
mod command;
mod creation;
mod file_streams;
mod files;
mod journal;
mod life;
mod lineage;
mod paths;
mod permit;
mod places;
mod push;
mod redaction;
mod sandbox;
mod system;
mod traffic;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use activity::Activity;
pub use activity::InUse;
use approvals::Approvals;
pub(crate) use changes::govern;
pub(crate) use creation::{create, create_checked};
use journal::Journal;
pub use lineage::{Lineage, Process};
pub use permit::Permit;
pub(crate) use sandbox::Governed;
use serde_json::{Value, json};
pub use traffic::{Approved, Traffic};

use crate::network::Network;
use crate::remote::RemoteGate;
use crate::{
    Access, Action, Approver, AuditRecord, AuditSink, Decision, Denial, Error, Identity, Narrowed,
    Outcome, Policy, Result, SecretString, Verdict, policy,
};

/// Who decides, who is asked and who is told.
#[derive(Clone)]
pub(crate) struct Governance {
    pub(crate) policy: Option<Arc<dyn Policy>>,
    pub(crate) ceiling: Option<Arc<dyn Policy>>,
    pub(crate) secrets: Vec<SecretString>,
    pub(crate) approver: Option<Arc<dyn Approver>>,
    pub(crate) approval_timeout: Duration,
    pub(crate) sink: Option<Arc<dyn AuditSink>>,
    pub(crate) best_effort: bool,
}

impl Default for Governance {
    fn default() -> Self {
        let approval_timeout = Duration::from_secs(600);
        Self {
            policy: None,
            ceiling: None,
            secrets: Vec::new(),
            approver: None,
            approval_timeout,
            sink: None,
            best_effort: false,
        }
    }
}

/// The gate of one sandbox.
///
/// Calls on a [`Sandbox`](crate::Sandbox) pass it by themselves. An application uses it to put its
/// own tools under the same policy, approver and audit trail:
///
/// ```
/// # use cofferdam_core::{Action, Outcome, Result, Sandbox};
/// # async fn example(sandbox: &dyn Sandbox) -> Result<()> {
/// let permit = sandbox.gate().admit(Action::tool("send_email")).await?;
/// // ... send it ...
/// permit.finish(Outcome::Success).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Gate(Arc<GateInner>);

struct GateInner {
    in_force: RwLock<ActivePolicy>,
    /// The last replacement, as it was given.
    replacement: RwLock<Option<Arc<dyn Policy>>>,
    replacements: tokio::sync::watch::Sender<()>,
    ceiling: Option<Arc<dyn Policy>>,
    places: RwLock<places::Places>,
    approvals: Approvals,
    journal: Arc<Journal>,
    running: lineage::RunningCommands,
    activity: Activity,
    /// The secrets that the sandbox has had on loan.
    leased: redaction::Redaction,
    /// The real gate, if the sandbox is in another process.
    remote: Option<Arc<dyn RemoteGate>>,
}

/// The policy, already beneath the ceiling.
#[derive(Clone)]
struct ActivePolicy {
    policy: Option<Arc<dyn Policy>>,
    network: Option<Arc<Network>>,
}

impl ActivePolicy {
    fn new(policy: Option<Arc<dyn Policy>>) -> Self {
        Self { network: policy.as_ref().and_then(|policy| policy.network()).map(Arc::new), policy }
    }
}

/// What a caller knows of an action, beyond the action itself.
#[derive(Default)]
struct Admission {
    details: Value,
    event: Option<&'static str>,
    approved_by: Option<String>,
}

fn beneath(ceiling: Option<&Arc<dyn Policy>>, policy: Arc<dyn Policy>) -> Arc<dyn Policy> {
    ceiling.map_or(policy.clone(), |ceiling| Arc::new(Narrowed::new(ceiling.clone(), policy)))
}

impl Gate {
    pub(crate) fn new(identity: Identity, workspace: PathBuf, governance: Governance) -> Self {
        Self::with_parts(identity, workspace, governance, None)
    }

    pub(crate) fn remote(
        identity: Identity,
        workspace: PathBuf,
        real: Arc<dyn RemoteGate>,
    ) -> Self {
        Self::with_parts(identity, workspace, Governance::default(), Some(real))
    }

    fn with_parts(
        identity: Identity,
        workspace: PathBuf,
        governance: Governance,
        remote: Option<Arc<dyn RemoteGate>>,
    ) -> Self {
        let Governance { policy, ceiling, secrets, approver, approval_timeout, sink, best_effort } =
            governance;
        let journal = Arc::new(Journal::new(identity, sink, best_effort));
        for secret in secrets.iter() {
            journal.redaction.add(secret);
        }
        let policy = policy.map(|policy| beneath(ceiling.as_ref(), policy)).or(ceiling.clone());
        Self(Arc::new(GateInner {
            in_force: RwLock::new(ActivePolicy::new(policy)),
            replacement: RwLock::default(),
            replacements: Default::default(),
            running: lineage::RunningCommands::default(),
            activity: Activity::default(),
            ceiling,
            places: RwLock::new(places::Places::new(workspace)),
            approvals: Approvals::new(approver, approval_timeout),
            journal,
            leased: redaction::Redaction::default(),
            remote,
        }))
    }

    fn in_force(&self) -> ActivePolicy {
        self.0.in_force.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn policy(&self) -> Option<Arc<dyn Policy>> {
        self.in_force().policy
    }

    pub(crate) fn replacement(&self) -> Option<Arc<dyn Policy>> {
        self.0.replacement.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn in_use(&self) -> Result<InUse> {
        self.0.activity.begin()
    }

    /// Records something that the application does, and that no policy decides on.
    async fn announce(&self, event: &str, details: Value) -> Result<Permit> {
        let journal = &self.0.journal;
        let record =
            journal.is_kept().then(|| journal.record(event, Outcome::Started).with(details));
        Permit::open(journal, record).await
    }

    pub(crate) fn has_network(&self) -> bool {
        self.in_force().network.is_some()
    }

    /// Whether there is a policy. This is for backends.
    #[doc(hidden)]
    pub fn has_policy(&self) -> bool {
        self.policy().is_some()
    }

    /// Whether a policy or an audit trail must see the programs that commands start. This is for
    /// backends.
    pub fn is_watching(&self) -> bool {
        self.has_policy() || self.0.journal.has_sink()
    }

    /// Replaces the rules of a live sandbox, beneath the same ceiling, and forgets standing
    /// approvals. Connections that the new rules would not let through are cut. Its limits, its
    /// credentials and what it sees stay as they were built.
    pub async fn replace_policy(&self, policy: impl Policy + 'static) -> Result<()> {
        if self.0.remote.is_some() {
            let reason = "only the process that serves this sandbox can replace its policy";
            return Err(Error::invalid("policy", reason));
        }
        if !self.is_watching() {
            return Err(Error::invalid(
                "policy",
                "this sandbox does not watch its programs; create it with a policy",
            ));
        }
        let given: Arc<dyn Policy> = Arc::new(policy);
        let policy = beneath(self.0.ceiling.as_ref(), given.clone());
        let journal = &self.0.journal;
        let mut next = ActivePolicy::new(Some(policy.clone()));
        if self.has_network() {
            next.network.get_or_insert_default();
        } else if next.network.is_some() {
            let reason = "this sandbox has no gateway; create it with a policy that has a network";
            return Err(Error::invalid("policy", reason));
        }
        journal
            .write(
                journal
                    .record("policy", Outcome::Success)
                    .with(json!({ "policy": policy.fingerprint() })),
            )
            .await?;
        *self.0.in_force.write().unwrap_or_else(PoisonError::into_inner) = next;
        *self.0.replacement.write().unwrap_or_else(PoisonError::into_inner) = Some(given);
        self.0.replacements.send_replace(());
        self.0.approvals.forget().await;
        Ok(())
    }

    /// Puts one more file of an admitted operation to the policy. It is recorded only if the policy
    /// does not simply allow it. This is for backends.
    pub async fn admit_file(&self, access: Access, path: &Path) -> Result<()> {
        let action = self.file_action(access, path);
        match self.decide(&action).verdict() {
            Verdict::Allow => Ok(()),
            _ => self.admit(action).await?.finish(Outcome::Success).await,
        }
    }

    /// The sandbox, agent and task.
    pub fn identity(&self) -> &Identity {
        self.0.journal.identity()
    }

    /// What the policy says of an action. Nobody is asked, and nothing is recorded.
    ///
    /// The client of a served sandbox does not have the policy, so there the answer is always "ask".
    /// [`consult`](Self::consult) works everywhere.
    pub fn decide(&self, action: &Action) -> Decision {
        if self.0.remote.is_some() {
            return Decision::ask("remote")
                .because("the policy is in the process that serves the sandbox");
        }
        match (self.policy(), action) {
            (Some(policy), _) => policy::consult(&*policy, action),
            (None, Action::RunAs(_)) => policy::root_is_denied(),
            (None, _) => Decision::allow("no policy"),
        }
    }

    /// Works like [`decide`](Self::decide), even if the sandbox is served by another process.
    pub async fn consult(&self, action: &Action) -> Result<Decision> {
        match &self.0.remote {
            Some(remote) => remote.consult(action).await,
            None => Ok(self.decide(action)),
        }
    }

    /// Replaces each credential that the sandbox has had on loan with `[redacted]`. Use it on text
    /// from the sandbox's files before a model or a person sees that.
    pub async fn redact(&self, mut text: String) -> Result<String> {
        if let Some(remote) = &self.0.remote {
            return remote.redact(text).await;
        }
        self.0.leased.clean(&mut text);
        Ok(text)
    }

    /// The hosts and the package indexes that the policy opens, to tell an agent. Rules may still
    /// deny single requests to them.
    pub fn allowed_hosts(&self) -> Vec<String> {
        if let Some(remote) = &self.0.remote {
            return remote.allowed_hosts();
        }
        let Some(network) = self.in_force().network else { return Vec::new() };
        let open = network.routes.iter().filter(|route| route.is_open);
        let mut hosts: Vec<String> = open.map(|route| route.to.to_string()).collect();
        hosts.extend(network.registries.keys().map(|ecosystem| format!("the {ecosystem} index")));
        hosts.sort();
        hosts.dedup();
        hosts
    }

    /// Lets an action through, or fails with [`Error::Denied`] or [`Error::Audit`].
    pub async fn admit(&self, action: Action) -> Result<Permit> {
        match &self.0.remote {
            Some(remote) => remote.admit(action).await.map(Permit::remote),
            None => self.admit_with(action, Value::Null).await,
        }
    }

    async fn admit_with(&self, action: Action, details: Value) -> Result<Permit> {
        let (record, _) = self.pass(&action, Admission { details, ..Admission::default() }).await?;
        Permit::open(&self.0.journal, record).await
    }

    /// Decides, and records a refusal. Returns the record that must precede the action, and who
    /// approved it.
    async fn pass(
        &self,
        action: &Action,
        admission: Admission,
    ) -> Result<(Option<AuditRecord>, Option<String>)> {
        self.admit_as(action, self.decide(action), admission).await
    }

    async fn admit_as(
        &self,
        action: &Action,
        decision: Decision,
        admission: Admission,
    ) -> Result<(Option<AuditRecord>, Option<String>)> {
        let journal = &self.0.journal;
        tracing::debug!(verdict = %decision.verdict(), rule = decision.rule());
        let (approver, refusal) = match decision.verdict() {
            Verdict::Allow => (None, None),
            Verdict::Deny => {
                (None, Some(decision.reason().unwrap_or("the policy forbids it").to_owned()))
            }
            Verdict::Ask if admission.approved_by.is_some() => (admission.approved_by, None),
            Verdict::Ask => match self.0.approvals.obtain(journal, action, &decision).await? {
                (by, None) if self.decide(action).verdict() == Verdict::Deny => {
                    (by, Some("the policy has since forbidden it".into()))
                }
                answer => answer,
            },
        };
        let record = journal.is_kept().then(|| {
            let mut record = journal.describe(action, Outcome::Started).with(admission.details);
            record.event = admission.event.map_or(record.event, Into::into);
            record.rule = Some(decision.rule().into());
            record.approver = approver.clone();
            record
        });
        let Some(reason) = refusal else { return Ok((record, approver)) };
        if let Some(record) = record {
            journal
                .write(
                    AuditRecord { result: Outcome::Denied, ..record }
                        .with(json!({ "reason": reason })),
                )
                .await?;
        }
        Err(Error::Denied(Box::new(Denial {
            action: action.clone(),
            rule: decision.rule().into(),
            reason,
        })))
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Gate").field("identity", self.identity()).finish_non_exhaustive()
    }
}
