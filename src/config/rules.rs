//! What the settings say about the policy.

use super::values::parse_credential;
use super::{Config, usage};
use crate::{Action, Decision, Limits, Policy, Result, Rules, Verdict};

impl Config {
    /// All the rules that the settings name, with these others, as one policy.
    pub(super) fn rules(&self, others: &[Rules], has_ceiling: bool) -> Result<Option<Rules>> {
        let mut policies = others.to_vec();
        for name in &self.policy {
            policies.push(Rules::load(name)?);
        }
        let lists = [&self.allow, &self.ask, &self.remote, &self.credential];
        let adds_rules = lists.iter().any(|list| !list.is_empty());
        // A ceiling with no policy is the policy, and an empty one beneath it would take its network away.
        let adds_root = self.root && (adds_rules || !policies.is_empty() || !has_ceiling);
        if !adds_rules && !adds_root && policies.len() < 2 {
            return Ok(policies.pop());
        }
        let mut rules = Rules::builder();
        for policy in &policies {
            rules = rules.extend(policy);
        }
        if adds_root {
            rules = rules.root(Verdict::Allow);
        }
        for rule in &self.allow {
            rules = rules.network(Verdict::Allow, rule);
        }
        for rule in &self.ask {
            rules = rules.network(Verdict::Ask, rule);
        }
        for name in &self.remote {
            rules = rules.remote(name);
        }
        for text in &self.credential {
            rules = rules.credential(parse_credential(text)?);
        }
        rules.build().map(Some)
    }

    /// A credential opens no host, so that it cannot widen a policy. Alone it would do nothing.
    pub(super) fn check_credentials_have_a_use(&self, policy: &Rules) -> Result<()> {
        let Some(text) = self.credential.first() else { return Ok(()) };
        if policy.network().is_some_and(|network| network.routes.iter().any(|route| route.is_open))
        {
            return Ok(());
        }
        let hosts: Vec<String> =
            parse_credential(text)?.hosts.iter().map(ToString::to_string).collect();
        Err(usage(format!("--credential opens no host; add --allow {}", hosts.join(" --allow "))))
    }
}

/// The same rules under the same hash, for a sandbox whose settings overrule their limits.
pub(super) struct WithoutLimits(pub(super) Rules);

impl Policy for WithoutLimits {
    fn decide(&self, action: &Action) -> Decision {
        self.0.decide(action)
    }

    fn base(&self) -> Option<&dyn Policy> {
        Some(&self.0)
    }

    fn limits(&self) -> Limits {
        Limits::new()
    }

    fn apply_rules(&self) -> Option<Vec<String>> {
        self.0.apply_rules()
    }

    fn fingerprint(&self) -> Option<String> {
        self.0.fingerprint()
    }
}
