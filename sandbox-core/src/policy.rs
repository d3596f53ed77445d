//! Deciding on actions.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::network::Network;
use crate::text::printable;
use crate::{Action, Limits};

/// Decides what a sandbox may do. A closure from `&Action` to [`Decision`] is one.
pub trait Policy: Send + Sync {
    /// Decides on one action. A command waits for the answer, so be quick, and do not block.
    fn decide(&self, action: &Action) -> Decision;

    /// The policy that this one wraps. All that it says, apart from its decisions, then holds unless
    /// this one says otherwise.
    fn base(&self) -> Option<&dyn Policy> {
        None
    }

    /// The most that a sandbox may use. The builder's own limits can only lower these.
    fn limits(&self) -> Limits {
        self.base().map(Policy::limits).unwrap_or_default()
    }

    /// More patterns to hide in the workspace. The builder cannot reveal what they match.
    fn hidden(&self) -> Vec<String> {
        self.base().map(Policy::hidden).unwrap_or_default()
    }

    /// More host paths to show, read-only.
    fn readable(&self) -> Vec<PathBuf> {
        self.base().map(Policy::readable).unwrap_or_default()
    }

    /// How the sandbox reaches the network. With none, it has no gateway at all.
    fn network(&self) -> Option<Network> {
        self.base()?.network()
    }

    /// The most that root inside is granted. Unless this is `Deny`, which is the default, the sandbox
    /// gets a system layer, and each [`Action::RunAs`] is put to [`decide`](Self::decide) too.
    fn root(&self) -> Verdict {
        self.base().map_or(Verdict::Deny, Policy::root)
    }

    /// Whether it must see the programs that commands start. By default it must.
    fn judges_programs(&self) -> bool {
        self.base().is_none_or(Policy::judges_programs)
    }

    /// The host files that it was read from. A sandbox that could write one of them is refused.
    fn files(&self) -> Vec<PathBuf> {
        self.base().map(Policy::files).unwrap_or_default()
    }

    /// Its decisions on applying changes, as the texts of policy files that must all agree. Saved work
    /// carries these. Without them, that work can be applied only by overruling its policy.
    fn apply_rules(&self) -> Option<Vec<String>> {
        None
    }

    /// A hash of the rules, for the audit trail.
    fn fingerprint(&self) -> Option<String> {
        None
    }
}

/// The name of the rule behind [`Policy::root`].
const ROOT_RULE: &str = "system.root";

/// Asks a policy about root only if it has opted in to that. One that ends in `_ => allow` must not
/// grant root by it.
pub fn consult(policy: &dyn Policy, action: &Action) -> Decision {
    match action {
        Action::RunAs(_) if policy.root() == Verdict::Deny => root_is_denied(),
        Action::RunAs(_) => match policy.decide(action) {
            own if own.verdict >= policy.root() => own,
            _ => Decision::ask(ROOT_RULE).because("root inside needs approval"),
        },
        _ => policy.decide(action),
    }
}

fn root_is_denied() -> Decision {
    Decision::deny(ROOT_RULE)
        .because("root inside needs root = \"allow\" or \"ask\" under [system], in the policy and any ceiling")
}

impl<F: Fn(&Action) -> Decision + Send + Sync> Policy for F {
    fn decide(&self, action: &Action) -> Decision {
        self(action)
    }
}

impl<P: Policy + ?Sized> Policy for Arc<P> {
    fn decide(&self, action: &Action) -> Decision {
        P::decide(self, action)
    }

    fn base(&self) -> Option<&dyn Policy> {
        P::base(self)
    }

    fn limits(&self) -> Limits {
        P::limits(self)
    }

    fn hidden(&self) -> Vec<String> {
        P::hidden(self)
    }

    fn readable(&self) -> Vec<PathBuf> {
        P::readable(self)
    }

    fn network(&self) -> Option<Network> {
        P::network(self)
    }

    fn root(&self) -> Verdict {
        P::root(self)
    }

    fn judges_programs(&self) -> bool {
        P::judges_programs(self)
    }

    fn files(&self) -> Vec<PathBuf> {
        P::files(self)
    }

    fn apply_rules(&self) -> Option<Vec<String>> {
        P::apply_rules(self)
    }

    fn fingerprint(&self) -> Option<String> {
        P::fingerprint(self)
    }
}

/// A policy beneath a ceiling, which it can only narrow. The stricter of the two always decides.
#[derive(Debug, Clone)]
pub struct Narrowed<C, P> {
    ceiling: C,
    policy: P,
}

impl<C: Policy, P: Policy> Narrowed<C, P> {
    /// Puts a policy beneath a ceiling.
    pub fn new(ceiling: C, policy: P) -> Self {
        Self { ceiling, policy }
    }
}

impl<C: Policy, P: Policy> Policy for Narrowed<C, P> {
    fn decide(&self, action: &Action) -> Decision {
        let ceiling = consult(&self.ceiling, action);
        let own = consult(&self.policy, action);
        // Where both ask, the ceiling's rule stands, so that the task cannot pick its approver.
        if own.verdict > ceiling.verdict || ceiling.verdict == Verdict::Allow {
            own
        } else {
            ceiling
        }
    }

    /// Where the ceiling sets no limit, the policy may raise the default.
    fn limits(&self) -> Limits {
        self.ceiling.limits().min(self.policy.limits())
    }

    fn hidden(&self) -> Vec<String> {
        [self.policy.hidden(), self.ceiling.hidden()].concat()
    }

    /// A readable path must be one that the ceiling names itself, because a path beneath it could
    /// be a link that leads out.
    fn readable(&self) -> Vec<PathBuf> {
        let permitted = self.ceiling.readable();
        self.policy.readable().into_iter().filter(|path| permitted.contains(path)).collect()
    }

    /// Pins, roots and indexes are the ceiling's, and a credential must be the same in both.
    fn network(&self) -> Option<Network> {
        Some(self.policy.network()?.beneath(self.ceiling.network().unwrap_or_default()))
    }

    /// A ceiling that does not mention root forbids it.
    fn root(&self) -> Verdict {
        self.ceiling.root().max(self.policy.root())
    }

    fn judges_programs(&self) -> bool {
        self.ceiling.judges_programs() || self.policy.judges_programs()
    }

    fn files(&self) -> Vec<PathBuf> {
        [self.ceiling.files(), self.policy.files()].concat()
    }

    fn apply_rules(&self) -> Option<Vec<String>> {
        Some([self.ceiling.apply_rules()?, self.policy.apply_rules()?].concat())
    }

    fn fingerprint(&self) -> Option<String> {
        Some(format!("{} within {}", self.policy.fingerprint()?, self.ceiling.fingerprint()?))
    }
}

/// The three answers, from the most to the least permissive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Go ahead.
    Allow,
    /// Wait for an [`Approver`](crate::Approver). With none, this is a denial.
    Ask,
    /// Refuse.
    Deny,
}

crate::display_as_stored!(Verdict);

/// A verdict, with the rule that gave it and the reason.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    verdict: Verdict,
    rule: Arc<str>,
    reason: Option<Arc<str>>,
}

impl Decision {
    /// A verdict by the rule of this name.
    pub fn new(verdict: Verdict, rule: impl Into<Arc<str>>) -> Self {
        Self { verdict, rule: rule.into(), reason: None }
    }

    /// Allowed, by the rule of this name.
    pub fn allow(rule: impl Into<Arc<str>>) -> Self {
        Self::new(Verdict::Allow, rule)
    }

    /// Needs approval, by the rule of this name.
    pub fn ask(rule: impl Into<Arc<str>>) -> Self {
        Self::new(Verdict::Ask, rule)
    }

    /// Denied, by the rule of this name.
    pub fn deny(rule: impl Into<Arc<str>>) -> Self {
        Self::new(Verdict::Deny, rule)
    }

    /// Adds a reason, for the approver and the agent to read.
    #[must_use]
    pub fn because(self, reason: impl Into<Arc<str>>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// The verdict.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// The rule that gave it.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// The reason, if the rule has one.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }
}

/// An action that was refused. It displays as one line that an agent can act on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Denial {
    /// What was refused.
    pub action: Action,
    /// The rule that denied it, or that asked for the approval it did not get.
    pub rule: String,
    /// Why.
    pub reason: String,
}

impl Denial {
    /// The refusal of an action, by the rule of this name.
    pub fn new(action: Action, rule: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { action, rule: rule.into(), reason: reason.into() }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rule = printable(&self.rule);
        let reason = printable(&self.reason);
        write!(formatter, "denied: {} (rule: {rule}): {reason}", self.action)
    }
}
