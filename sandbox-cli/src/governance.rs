//! The options of `run` that say who decides and where it is recorded.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam::policy::RulesBuilder;
use cofferdam::storage::SavedWork;
use cofferdam::{
    Action, Approval, Changes, Decision, Error, JsonlSink, Limits, Policy, ProcessBackend, Result,
    Rules, SandboxBuilder, Verdict,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{audit, policy};

// The labels under which saved work remembers the files that governed its run.
const POLICY_LABEL: &str = "policy";
const CEILING_LABEL: &str = "ceiling";
const AUDIT_LABEL: &str = "audit";
const AUDIT_KEY_LABEL: &str = "audit-key";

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
    pub(crate) ceiling: Option<PathBuf>,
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
    /// This also returns the policy's limits, which the caller's flags may overrule.
    pub(crate) fn apply(
        &self,
        mut builder: SandboxBuilder,
        workspace: &Path,
        is_written: bool,
    ) -> Result<(SandboxBuilder, Limits)> {
        let [policy, ceiling] =
            [&self.policy, &self.ceiling].map(|name| name.as_deref().map(policy::load).transpose());
        let mut policy = policy?;
        let ceiling = ceiling?;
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
        if let Some(policy) = policy.map(WithoutLimits) {
            builder = builder.policy(policy);
        }
        if let Some(ceiling) = ceiling {
            builder = builder.ceiling(ceiling);
        }
        if let Some(agent) = &self.agent {
            builder = builder.agent(agent);
        }
        if let Some(task) = &self.task {
            builder = builder.task(task);
        }
        if let Some(log) = &self.audit {
            let shows_key = self.audit_key.as_ref().is_some_and(|key| is_inside(key, workspace));
            if shows_key || (is_written && is_inside(log, workspace)) {
                let reason = "the sandbox could read the audit key or write the log; keep them outside the workspace";
                return Err(Error::invalid("usage", reason));
            }
            builder = builder.audit(open_log(log, self.audit_key.as_deref())?);
        }
        let files = [
            (POLICY_LABEL, &self.policy),
            (CEILING_LABEL, &self.ceiling),
            (AUDIT_LABEL, &self.audit),
            (AUDIT_KEY_LABEL, &self.audit_key),
        ];
        for (label, file) in files {
            let Some(file) = file else { continue };
            let is_preset = matches!(label, POLICY_LABEL | CEILING_LABEL)
                && Rules::preset(&file.to_string_lossy()).is_ok();
            // A later apply may run in another directory.
            let named = std::path::absolute(file)
                .ok()
                .filter(|_| !is_preset)
                .unwrap_or_else(|| file.clone());
            builder = builder.work_label(label, named.to_string_lossy());
        }
        Ok((builder, limits))
    }

    /// Writing the patch would replace a file that the run depends on.
    pub(crate) fn check_apart_from(&self, patch: &Path) -> Result<()> {
        let flags = [
            ("--audit", &self.audit),
            ("--audit-key", &self.audit_key),
            ("--policy", &self.policy),
            ("--ceiling", &self.ceiling),
        ];
        for (flag, file) in flags {
            let is_preset = |file: &Path| flag != "--audit" && !file.exists();
            if file.as_deref().is_some_and(|file| !is_preset(file) && is_same_file(file, patch)) {
                return Err(Error::invalid(
                    "usage",
                    format!("--patch and {flag} name the same file"),
                ));
            }
        }
        Ok(())
    }
}

/// Puts an apply of saved work under the rules and into the log that its run had. Where the rules ask,
/// the person who typed the command has answered.
pub(crate) fn govern_saved(
    work: &SavedWork,
    changes: Changes,
    overrules_policy: bool,
) -> Result<Changes> {
    let label = |name| work.label(name).map(Path::new);
    let mut builder =
        SandboxBuilder::new(ProcessBackend::new()).agent(work.agent()).task(work.task());
    let cannot_load = |error| {
        let reason = format!(
            "{error}; the run was under these rules, and --overrule-policy applies without them"
        );
        Error::invalid("policy", reason)
    };
    if let Some(file) = label(POLICY_LABEL).filter(|_| !overrules_policy) {
        builder = builder.policy(policy::load(file).map_err(cannot_load)?);
    }
    match label(CEILING_LABEL).map(policy::load) {
        Some(Ok(ceiling)) => builder = builder.ceiling(ceiling),
        Some(Err(error)) if !overrules_policy => return Err(cannot_load(error)),
        _ => {}
    }
    if let Some(log) = label(AUDIT_LABEL) {
        match open_log(log, label(AUDIT_KEY_LABEL)) {
            Ok(sink) => builder = builder.audit(sink),
            Err(error) if overrules_policy => {
                crate::output::say(format_args!("the apply is not recorded: {error}"))
            }
            Err(error) => {
                let reason = format!("{error}; --overrule-policy applies without a record");
                return Err(Error::invalid("audit log", reason));
            }
        }
    }
    let approver = cofferdam::approval::from_fn(|_| async {
        Ok(Approval::once("the user of cofferdam apply"))
    });
    builder.approver(approver).govern(changes)
}

fn open_log(log: &Path, key: Option<&Path>) -> Result<JsonlSink> {
    match key {
        Some(key) => JsonlSink::open_keyed(log, audit::read_key(key)?),
        None => JsonlSink::open(log),
    }
}

/// Neither needs to exist yet.
fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |file: &Path| file.metadata().ok().map(|found| (found.dev(), found.ino()));
    let place = |file: &Path| {
        let file = std::path::absolute(file).ok()?;
        // A link that leads nowhere yet is created as its target.
        let file = file
            .read_link()
            .map_or(Some(file.clone()), |target| Some(file.parent()?.join(target)))?;
        Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?))
    };
    match identity(first) {
        Some(found) => Some(found) == identity(second),
        None => place(first).is_some_and(|found| Some(found) == place(second)),
    }
}

/// Each connection takes a descriptor in this process, and the usual soft limit is 1,024.
fn make_room_for_connections() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(8192);
    // If the limit cannot be raised, fewer connections can be open at once.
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
