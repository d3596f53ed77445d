//! The options of `run` that say who decides and where it is recorded.

use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam::policy::RulesBuilder;
use cofferdam::{
    Action, Decision, Error, JsonlSink, Limits, Policy, Result, Rules, SandboxBuilder, Verdict,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{audit, policy};

#[derive(Args)]
pub(crate) struct Governance {
    /// The rules: a file, or a preset such as coding, code-review, kubernetes-readonly or pypi
    #[arg(long, value_name = "FILE|PRESET")]
    policy: Option<PathBuf>,
    /// Let the sandbox reach this, as in "*.example.com" or "GET example.com:8443/docs/**"
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// A policy that --policy and the limits can only narrow
    #[arg(long, value_name = "FILE|PRESET")]
    ceiling: Option<PathBuf>,
    /// Append a record of every action to this log
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// The file that holds the log's key
    #[arg(long, value_name = "FILE", requires = "audit")]
    audit_key: Option<PathBuf>,
    /// The agent's name, for approvals and the log
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The task's name, for approvals and the log
    #[arg(long, value_name = "NAME")]
    task: Option<String>,
}

impl Governance {
    /// Also returns the policy's limits, which the caller's flags may overrule.
    pub(crate) fn apply(
        &self,
        mut builder: SandboxBuilder,
        workspace: &Path,
        is_written: bool,
    ) -> Result<(SandboxBuilder, Limits)> {
        let [policy, ceiling] =
            [&self.policy, &self.ceiling].map(|name| name.as_deref().map(policy::load).transpose());
        let (mut policy, ceiling) = (policy?, ceiling?);
        if !self.allow.is_empty() {
            let rules = policy.iter().fold(Rules::builder(), RulesBuilder::extend);
            policy = Some(
                self.allow
                    .iter()
                    .fold(rules, |rules, rule| rules.network(Verdict::Allow, rule))
                    .build()?,
            );
        }
        if policy.iter().chain(&ceiling).any(|rules| rules.network().is_some()) {
            make_room_for_connections();
        }
        let limits = policy.as_ref().map(Policy::limits).unwrap_or_default();
        builder = policy.map(WithoutLimits).into_iter().fold(builder, SandboxBuilder::policy);
        builder = ceiling.into_iter().fold(builder, SandboxBuilder::ceiling);
        builder = self.agent.iter().fold(builder, SandboxBuilder::agent);
        builder = self.task.iter().fold(builder, SandboxBuilder::task);
        if let Some(log) = &self.audit {
            let shows_key = self.audit_key.as_ref().is_some_and(|key| is_inside(key, workspace));
            if shows_key || (is_written && is_inside(log, workspace)) {
                let reason = "the sandbox could read the audit key or write the log; keep them outside the workspace";
                return Err(Error::invalid("usage", reason));
            }
            builder = builder.audit(match &self.audit_key {
                Some(key) => JsonlSink::open_keyed(log, audit::read_key(key)?)?,
                None => JsonlSink::open(log)?,
            });
        }
        Ok((builder, limits))
    }
}

/// Each takes a descriptor here, and the usual soft limit is 1,024.
fn make_room_for_connections() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(8192);
    setrlimit(
        Resource::Nofile,
        Rlimit { current: limit.current.map(|now| now.max(wanted)), ..limit },
    )
    .ok();
}

/// The file need not exist yet.
fn is_inside(file: &Path, directory: &Path) -> bool {
    let place = file
        .canonicalize()
        .ok()
        .or_else(|| std::path::absolute(file).ok()?.parent()?.canonicalize().ok());
    place
        .zip(directory.canonicalize().ok())
        .is_some_and(|(place, directory)| place.starts_with(directory))
}

/// The same rules under the same hash, so that the log matches `cofferdam policy check`.
struct WithoutLimits(Rules);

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

    fn fingerprint(&self) -> Option<String> {
        self.0.fingerprint()
    }
}
