//! The gate: every action is decided, approved if need be, and recorded before it happens.

mod activity;
mod admission;
mod approvals;
mod changes;
mod command;
mod creation;
mod file_streams;
mod files;
mod governance;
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
#[cfg(test)]
mod tests;
mod traffic;
mod witness;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use activity::Activity;
pub use activity::InUse;
use admission::Admission;
use approvals::Approvals;
pub(crate) use creation::{create, create_checked};
pub use governance::{Governance, StoredRules};
use journal::Journal;
pub use lineage::{Lineage, Process};
use parking_lot::RwLock;
pub use permit::Permit;
pub(crate) use sandbox::Governed;
use serde_json::{Value, json};
pub use traffic::{Adapter, Approved, Traffic};
pub use witness::Witnessed;

use crate::network::Network;
use crate::remote::RemoteGate;
use crate::{
    Access, Action, Decision, Error, EventStream, Identity, Narrowed, Outcome, Policy, Result,
    Verdict, consult,
};

/// The gate of one sandbox.
///
/// Calls on a [`Sandbox`](crate::Sandbox) pass it by themselves. An application uses it to put its
/// own tools under the same policy, approver and audit trail:
///
/// ```
/// # use cofferdam_runtime::{Action, Outcome, Result, Sandbox};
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
    /// Is held during a replacement, so that none undoes another.
    replacing: tokio::sync::Mutex<()>,
    adapter: RwLock<Option<Weak<dyn Adapter>>>,
    /// This is settled at the start, since a backend cannot begin to watch later.
    is_watching: bool,
    /// The policy that the sandbox was made with, as it was given.
    original: Option<Arc<dyn Policy>>,
    ceiling: Option<Arc<dyn Policy>>,
    places: RwLock<places::Places>,
    approvals: Approvals,
    journal: Arc<Journal>,
    running: lineage::RunningCommands,
    witnessed: parking_lot::Mutex<Witnessed>,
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
        let original = policy.clone();
        let policy = policy.map(|policy| beneath(ceiling.as_ref(), policy)).or(ceiling.clone());
        let judges_programs = policy.as_ref().is_some_and(|policy| policy.judges_programs());
        Self(Arc::new(GateInner {
            adapter: RwLock::default(),
            is_watching: judges_programs || journal.has_sink(),
            in_force: RwLock::new(ActivePolicy::new(policy)),
            replacement: RwLock::default(),
            replacements: Default::default(),
            replacing: Default::default(),
            running: lineage::RunningCommands::default(),
            witnessed: Default::default(),
            activity: Activity::default(),
            original,
            ceiling,
            places: RwLock::new(places::Places::new(workspace)),
            approvals: Approvals::new(approver, approval_timeout),
            journal,
            leased: redaction::Redaction::default(),
            remote,
        }))
    }

    fn in_force(&self) -> ActivePolicy {
        self.0.in_force.read().clone()
    }

    pub(crate) fn policy(&self) -> Option<Arc<dyn Policy>> {
        self.in_force().policy
    }

    pub(crate) fn replacement(&self) -> Option<Arc<dyn Policy>> {
        self.0.replacement.read().clone()
    }

    pub(crate) fn stored_rules(&self) -> StoredRules {
        let own = self.replacement().or_else(|| self.0.original.clone());
        StoredRules::of(own.as_deref(), self.0.ceiling.as_deref())
    }

    /// The host files that govern the sandbox, each with what it is.
    pub(crate) fn files(&self) -> Vec<(&'static str, PathBuf)> {
        let of_policy =
            self.0.original.iter().flat_map(|it| it.files()).map(|file| ("policy", file));
        let of_ceiling =
            self.0.ceiling.iter().flat_map(|it| it.files()).map(|file| ("ceiling", file));
        let logs = self.0.journal.files().into_iter().map(|file| ("audit log", file));
        of_policy.chain(of_ceiling).chain(logs).collect()
    }

    pub(crate) async fn events(&self) -> Result<EventStream> {
        match &self.0.remote {
            Some(remote) => remote.events().await,
            None => Ok(self.0.journal.subscribers.subscribe()),
        }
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

    pub(crate) async fn flush_records(&self) -> Result<()> {
        self.0.journal.flush().await
    }

    pub(crate) fn has_network(&self) -> bool {
        self.in_force().network.is_some()
    }

    /// Whether there is a policy. This is for backends.
    pub fn has_policy(&self) -> bool {
        self.policy().is_some()
    }

    /// Whether a policy or an audit trail must see the programs that commands start. This is for
    /// backends.
    pub fn is_watching(&self) -> bool {
        self.0.is_watching
    }

    /// Replaces the rules of a live sandbox, beneath the same ceiling, and forgets standing
    /// approvals. Connections that the new rules would not let through are cut. Its limits, its
    /// credentials and what it sees stay as they were built.
    pub async fn replace_policy(&self, policy: impl Policy + 'static) -> Result<()> {
        let _turn = self.0.replacing.lock().await;
        self.put_in_force(Arc::new(policy)).await
    }

    /// Works like [`replace_policy`](Self::replace_policy), for a policy or a ceiling that has changed its
    /// own mind.
    pub async fn reconsider(&self) -> Result<()> {
        let _turn = self.0.replacing.lock().await;
        let own = self
            .replacement()
            .or_else(|| self.0.original.clone())
            .or_else(|| self.0.ceiling.clone());
        let Some(own) = own else { return Ok(()) };
        self.put_in_force(own).await
    }

    async fn put_in_force(&self, given: Arc<dyn Policy>) -> Result<()> {
        if self.0.remote.is_some() {
            let reason = "only the process that serves this sandbox can replace its policy";
            return Err(Error::invalid("policy", reason));
        }
        if !self.is_watching() && (given.judges_programs() || !self.has_policy()) {
            return Err(Error::invalid(
                "policy",
                "this sandbox does not watch its programs; create it with a policy",
            ));
        }
        let policy = beneath(self.0.ceiling.as_ref(), given.clone());
        let journal = &self.0.journal;
        let mut next = ActivePolicy::new(Some(policy.clone()));
        if self.has_network() {
            next.network.get_or_insert_default();
        } else if next.network.is_some() {
            let reason = "this sandbox has no gateway; create it with a policy that has a network";
            return Err(Error::invalid("policy", reason));
        }
        let adapter = self.0.adapter.read().as_ref().and_then(Weak::upgrade);
        if let Some((adapter, network)) = adapter.zip(next.network.clone()) {
            adapter.adapt_to(network).await?;
        }
        journal
            .write(
                journal
                    .record("policy", Outcome::Success)
                    .with(json!({ "policy": policy.fingerprint() })),
            )
            .await?;
        *self.0.in_force.write() = next;
        *self.0.replacement.write() = Some(given);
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
        match self.policy() {
            Some(policy) => consult(&*policy, action),
            None => consult(&|_: &Action| Decision::allow("no policy"), action),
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
            None => self.permit(&action, Admission::default()).await,
        }
    }
}

cofferdam_core::debug_shows!(Gate, identity());
