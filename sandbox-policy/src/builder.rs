//! A policy in Rust, with all that a policy file can say.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cofferdam_core::network::{Ecosystem, HOST_REMOTE, TrafficLimits};
use cofferdam_core::{Credential, Limits, Result, Verdict};

use crate::Rules;
use crate::reach::Reach;
use crate::rule::{Table, Written};

/// Builds [`Rules`]. It can say all that a policy file can, and rules have the same syntax.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct RulesBuilder {
    pub(crate) rules: BTreeSet<Written>,
    pub(crate) defaults: BTreeMap<Table, Verdict>,
    pub(crate) limits: Limits,
    pub(crate) hidden: Vec<String>,
    pub(crate) readable: Vec<PathBuf>,
    pub(crate) reach: Reach,
    /// The files that the rules were read from.
    pub(crate) files: Vec<PathBuf>,
    last: Option<Written>,
    inherited_defaults: BTreeMap<Table, Verdict>,
    inherited_limits: Limits,
    inherited_reach: Reach,
}

impl RulesBuilder {
    /// Adds the rules of another policy. Its defaults and limits hold unless this one sets its own;
    /// between several that are extended, the strictest holds.
    pub fn extend(mut self, other: &Rules) -> Self {
        let other = other.source().clone();
        self.rules.extend(other.rules);
        for (table, verdict) in other.defaults {
            self.inherited_defaults
                .entry(table)
                .and_modify(|own| *own = verdict.max(*own))
                .or_insert(verdict);
        }
        self.inherited_limits = self.inherited_limits.min(other.limits);
        let limits = self.inherited_reach.limits.min(other.reach.limits);
        self.inherited_reach = Reach { limits, ..other.reach.over(self.inherited_reach) };
        self.hidden.splice(..0, other.hidden);
        self.readable.extend(other.readable);
        self.files.extend(other.files);
        self
    }

    pub(crate) fn rule(mut self, table: Table, verdict: Verdict, text: &str) -> Self {
        let written = Written { table, verdict, text: text.trim().into(), reason: None };
        self.rules.extend(self.last.replace(written));
        self
    }

    pub(crate) fn default_for(mut self, table: Table, verdict: Verdict) -> Self {
        self.defaults.insert(table, verdict);
        self
    }

    /// A rule on programs, such as `kubectl delete pod --context staging`.
    pub fn command(self, verdict: Verdict, rule: &str) -> Self {
        self.rule(Table::Commands, verdict, rule)
    }

    /// A rule on files used through the API, such as `write .github/**`.
    pub fn file(self, verdict: Verdict, rule: &str) -> Self {
        self.rule(Table::Files, verdict, rule)
    }

    /// A rule on the application's tools, such as `send_*`.
    pub fn tool(self, verdict: Verdict, rule: &str) -> Self {
        self.rule(Table::Tools, verdict, rule)
    }

    /// A rule on applying changes to paths, such as `Makefile`.
    pub fn change(self, verdict: Verdict, rule: &str) -> Self {
        self.rule(Table::Apply, verdict, rule)
    }

    /// A rule on the network, such as `*.example.com` or `DELETE api.example.com/**`.
    pub fn network(self, verdict: Verdict, rule: &str) -> Self {
        self.rule(Table::Network, verdict, rule)
    }

    /// A rule on the names of packages, such as `@acme/*`. It opens the ecosystem's index too.
    pub fn package(mut self, ecosystem: Ecosystem, verdict: Verdict, rule: &str) -> Self {
        self.reach.registries.entry(ecosystem).or_default();
        self.rule(Table::Packages(ecosystem), verdict, rule)
    }

    /// A rule on images by registry, name or digest, such as `registry.example.com` or `python:3*`.
    pub fn image(self, verdict: Verdict, rule: &str) -> Self {
        self.rule(Table::Images, verdict, rule)
    }

    /// A rule on git remotes, such as `fetch origin` or `push origin agent/*`.
    pub fn git(self, verdict: Verdict, rule: &str) -> Self {
        self.rule(Table::Git, verdict, rule)
    }

    /// Allows fetching from a git remote, and asks before each push to it.
    pub fn remote(self, name: &str) -> Self {
        let builder = self.git(Verdict::Allow, &format!("fetch {name}"));
        if name == HOST_REMOTE {
            return builder;
        }
        builder.git(Verdict::Ask, &format!("push {name}")).because("it publishes commits")
    }

    /// Gives the rule that was added last a reason, for the approver and the agent to read.
    pub fn because(mut self, reason: impl Into<String>) -> Self {
        self.last = self.last.map(|last| Written { reason: Some(reason.into()), ..last });
        self
    }

    /// The verdict on programs that no rule names. It is allow unless set.
    pub fn other_commands(self, verdict: Verdict) -> Self {
        self.default_for(Table::Commands, verdict)
    }

    /// The verdict on files that no rule names. It is allow unless set.
    pub fn other_files(self, verdict: Verdict) -> Self {
        self.default_for(Table::Files, verdict)
    }

    /// The verdict on tools that no rule names. It is allow unless set.
    pub fn other_tools(self, verdict: Verdict) -> Self {
        self.default_for(Table::Tools, verdict)
    }

    /// The verdict on applying changes that no rule names. It is allow unless set.
    pub fn other_changes(self, verdict: Verdict) -> Self {
        self.default_for(Table::Apply, verdict)
    }

    /// The verdict on images that no rule names. It is allow unless set.
    pub fn other_images(self, verdict: Verdict) -> Self {
        self.default_for(Table::Images, verdict)
    }

    /// The verdict on running a program as root inside. It is deny unless set.
    pub fn root(self, verdict: Verdict) -> Self {
        self.default_for(Table::System, verdict)
    }

    /// The verdict on packages that no rule names. It is allow unless set.
    pub fn other_packages(mut self, ecosystem: Ecosystem, verdict: Verdict) -> Self {
        self.reach.registries.entry(ecosystem).or_default();
        self.default_for(Table::Packages(ecosystem), verdict)
    }

    /// Permits downloads from the indexes at these URLs. With none, the host's own client is asked.
    pub fn registry(
        mut self,
        ecosystem: Ecosystem,
        indexes: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.reach.registries.insert(ecosystem, indexes.into_iter().map(Into::into).collect());
        self
    }

    /// The address of a service that rules name in braces, such as `{kubernetes}`.
    pub fn service(mut self, name: impl Into<String>, address: impl Into<String>) -> Self {
        self.reach.services.insert(name.into(), address.into());
        self
    }

    /// Pins a name to an address, which may be on loopback.
    pub fn pin(mut self, name: impl Into<String>, address: IpAddr) -> Self {
        self.reach.pins.insert(name.into(), address);
        self
    }

    /// Trusts the roots in a PEM file for upstream TLS, beside the system's.
    pub fn ca(mut self, file: impl AsRef<Path>) -> Self {
        self.reach.roots.push(file.as_ref().into());
        self
    }

    /// Lets the sandbox use a credential.
    pub fn credential(mut self, credential: Credential) -> Self {
        self.reach.credentials.insert(credential.name.clone(), credential);
        self
    }

    /// The most traffic that a sandbox may cause.
    pub fn traffic_limits(mut self, limits: TrafficLimits) -> Self {
        self.reach.limits = limits;
        self
    }

    /// The most that a sandbox may use.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Hides what matches this pattern in the workspace, in the syntax of `.gitignore`.
    pub fn hide(mut self, pattern: impl Into<String>) -> Self {
        self.hidden.push(pattern.into());
        self
    }

    /// Shows another host path, read-only.
    pub fn readable(mut self, path: impl AsRef<Path>) -> Self {
        self.readable.push(path.as_ref().into());
        self
    }

    /// Checks the rules, and indexes them.
    pub fn build(mut self) -> Result<Rules> {
        self.rules.extend(self.last.take());
        self.inherited_defaults.append(&mut self.defaults);
        self.defaults = take(&mut self.inherited_defaults);
        self.limits = self.limits.or(take(&mut self.inherited_limits));
        self.reach = self.reach.over(take(&mut self.inherited_reach));
        Rules::compile(self)
    }
}
