//! The policy of a sandbox whose owner can change what it reaches.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::network::{Endpoint, Host, Network, UNLISTED_HOST};
use crate::{Action, Decision, Error, Limits, Narrowed, Policy, Result, Rules, Verdict};

/// The rule that denies what no other allows.
const BY_DEFAULT: &str = "network.default";

/// What a sandbox's owner has changed since it was made.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Amendments {
    /// The rules and presets that were allowed.
    pub allowed: Vec<String>,
    /// The rules that were denied.
    pub denied: Vec<String>,
    /// The names of the credentials that were revoked.
    pub revoked: Vec<String>,
}

/// Whether a host that no rule names is asked about, and not just denied.
pub(crate) struct Questions {
    is_attended: Box<dyn Fn() -> bool + Send + Sync>,
    /// The hosts to which a person has said no. Clients try again at once, and must not make us ask again.
    pub(crate) refused: Mutex<HashSet<String>>,
}

impl Questions {
    pub(crate) fn when(is_attended: impl Fn() -> bool + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { is_attended: Box::new(is_attended), refused: Mutex::default() })
    }
}

/// A sandbox's rules with their amendments. It always has a gateway, so that a host can be allowed later.
#[derive(Clone)]
pub(crate) struct AmendedPolicy {
    /// The rules as they were read at the start. An amendment must not bring in later edits to their files.
    original: Option<Rules>,
    ceiling: Option<Arc<dyn Policy>>,
    may_gain_addresses: bool,
    pub(crate) amendments: Amendments,
    questions: Arc<Questions>,
    rules: Rules,
}

/// The other end of a connection or a request.
pub(crate) fn endpoint_of(action: &Action) -> Option<&Endpoint> {
    match action {
        Action::Connect(endpoint) => Some(endpoint),
        Action::Request(request) => Some(&request.endpoint),
        _ => None,
    }
}

fn preset_named(text: &str) -> Option<Rules> {
    Rules::preset(text).ok()
}

/// A misspelt preset would otherwise be taken for a host.
fn check_is_no_bare_word(text: &str) -> Result<()> {
    let is_word =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if !is_word || preset_named(text).is_some() {
        return Ok(());
    }
    let reason =
        format!("no preset is named \"{text}\"; for a host, add its port, as in {text}:443");
    Err(Error::invalid("rule", reason))
}

fn add_once(list: &mut Vec<String>, text: &str) {
    if !list.iter().any(|known| known == text) {
        list.push(text.into());
    }
}

fn combine(original: Option<&Rules>, amendments: &Amendments) -> Result<Rules> {
    let mut rules = Rules::builder();
    for text in &amendments.allowed {
        rules = match preset_named(text) {
            Some(preset) => rules.extend(&preset),
            None => rules.network(Verdict::Allow, text),
        };
    }
    for text in &amendments.denied {
        rules = rules.network(Verdict::Deny, text).because("the sandbox's owner has denied it");
    }
    // These come last, so that their addresses of services and indexes stand.
    if let Some(original) = original {
        rules = rules.extend(original);
    }
    rules.build()
}

impl AmendedPolicy {
    pub(super) fn new(
        original: Option<Rules>,
        ceiling: Option<Arc<dyn Policy>>,
        may_gain_addresses: bool,
        amendments: Amendments,
        questions: Arc<Questions>,
    ) -> Result<Self> {
        let rules = combine(original.as_ref(), &amendments)?;
        Ok(Self { original, ceiling, may_gain_addresses, amendments, questions, rules })
    }

    fn with(&self, amendments: Amendments) -> Result<Self> {
        let rules = combine(self.original.as_ref(), &amendments)?;
        Ok(Self { amendments, rules, ..self.clone() })
    }

    fn beneath_the_ceiling(&self) -> Arc<dyn Policy> {
        match self.ceiling.clone() {
            Some(ceiling) => Arc::new(Narrowed::new(ceiling, self.clone())),
            None => Arc::new(self.clone()),
        }
    }

    /// Fails if the ceiling or a denial would leave nothing of it.
    pub(crate) fn allowing(&self, text: &str) -> Result<Self> {
        let text = text.trim();
        check_is_no_bare_word(text)?;
        let refuse = |reason: String| Err(Error::invalid("rule", reason));
        let added = match preset_named(text) {
            Some(preset) => preset,
            None => Rules::builder().network(Verdict::Allow, text).build()?,
        };
        let examples = added.network_examples();
        if !added.is_only_about_hosts() || examples.is_empty() {
            return refuse(format!(
                "\"{text}\" is more than a list of hosts; name it in a policy when you create the sandbox"
            ));
        }

        let mut amendments = self.amendments.clone();
        amendments.denied.retain(|denied| denied != text);
        add_once(&mut amendments.allowed, text);
        let amended = self.with(amendments)?;

        let denial_by = |policy: &dyn Policy| {
            let decisions: Vec<_> = examples.iter().map(|action| policy.decide(action)).collect();
            let is_denied = decisions.iter().all(|decision| decision.verdict() == Verdict::Deny);
            is_denied.then(|| decisions[0].rule().to_owned())
        };
        if let Some(rule) = denial_by(&amended) {
            let fix = if amended.amendments.denied.contains(&rule) {
                "allow that first"
            } else {
                "take that out of the policy"
            };
            return refuse(format!("\"{text}\" stays closed, since \"{rule}\" is denied; {fix}"));
        }
        if let Some(rule) = denial_by(&*amended.beneath_the_ceiling()) {
            return refuse(format!(
                "the ceiling does not allow \"{text}\" (rule: {rule}); name less, or ask whoever keeps the ceiling"
            ));
        }
        Ok(amended)
    }

    pub(crate) fn denying(&self, text: &str) -> Result<Self> {
        let text = text.trim();
        check_is_no_bare_word(text)?;
        let mut amendments = self.amendments.clone();
        amendments.allowed.retain(|allowed| allowed != text);
        let Some(preset) = preset_named(text) else {
            add_once(&mut amendments.denied, text);
            return self.with(amendments);
        };

        let amended = self.with(amendments)?;
        let is_open = |action| amended.rules.decide(action).verdict() != Verdict::Deny;
        if amended.amendments == self.amendments || preset.network_examples().iter().any(is_open) {
            let reason = format!(
                "a preset can be taken back only if \"allow\" alone has opened it; deny the hosts of {text} by name"
            );
            return Err(Error::invalid("rule", reason));
        }
        Ok(amended)
    }

    /// Whether the action is for a name of which the rules say nothing at all, and somebody is there to ask.
    fn is_worth_asking(&self, action: &Action) -> bool {
        let name = match action {
            Action::Resolve(name) => name,
            _ => match endpoint_of(action) {
                Some(Endpoint { host: Host::Name(name), registry: None, .. }) => name,
                _ => return false,
            },
        };
        (self.questions.is_attended)()
            && !name.ends_with(".invalid")
            && !self.questions.refused.lock().contains(name)
            && self.rules.decide(&Action::Resolve(name.clone())).rule() == BY_DEFAULT
    }

    pub(crate) fn revoking(&self, name: &str) -> Result<Self> {
        let credentials = self.beneath_the_ceiling().network().unwrap_or_default().credentials;
        let names: Vec<String> =
            credentials.into_iter().map(|credential| credential.name).collect();
        if !names.iter().any(|known| known == name) {
            let known = if names.is_empty() { "none".into() } else { names.join(", ") };
            let reason = format!("the sandbox has none named \"{name}\"; it has {known}");
            return Err(Error::invalid("credential", reason));
        }
        let mut amendments = self.amendments.clone();
        add_once(&mut amendments.revoked, name);
        self.with(amendments)
    }
}

impl Policy for AmendedPolicy {
    fn decide(&self, action: &Action) -> Decision {
        match action {
            Action::Credential(name) if self.amendments.revoked.contains(name) => {
                Decision::deny("gateway.revoked").because("it has been revoked")
            }
            _ => match self.rules.decide(action) {
                decision if decision.rule() == BY_DEFAULT && self.is_worth_asking(action) => {
                    Decision::ask(UNLISTED_HOST).because("no rule names this host")
                }
                decision => decision,
            },
        }
    }

    fn base(&self) -> Option<&dyn Policy> {
        Some(&self.rules)
    }

    /// The settings overrule the limits in the rules.
    fn limits(&self) -> Limits {
        Limits::new()
    }

    fn network(&self) -> Option<Network> {
        let mut network = self.rules.network().unwrap_or_default();
        network.may_gain_addresses = self.may_gain_addresses;
        Some(network)
    }

    fn judges_programs(&self) -> bool {
        self.original.is_some()
    }

    fn apply_rules(&self) -> Option<Vec<String>> {
        self.original.as_ref().map_or(Some(Vec::new()), Policy::apply_rules)
    }

    fn fingerprint(&self) -> Option<String> {
        self.rules.fingerprint()
    }
}
