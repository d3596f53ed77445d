//! The record of what happened.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::text::printable;
use crate::{Action, BoxError, Identity};

/// Keeps audit records.
#[async_trait]
pub trait AuditSink: Send + Sync {
    /// Keeps one record. The action waits for this, and is refused if it fails.
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError>;

    /// Makes all records so far durable. Called when a sandbox ends.
    async fn flush(&self) -> Result<(), BoxError> {
        Ok(())
    }

    /// The host files that it writes. A sandbox that could write one of them too is refused.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

#[async_trait]
impl<S: AuditSink + ?Sized> AuditSink for Arc<S> {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        S::record(self, record).await
    }

    async fn flush(&self) -> Result<(), BoxError> {
        S::flush(self).await
    }

    fn files(&self) -> Vec<PathBuf> {
        S::files(self)
    }
}

/// How an action went.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// The action is allowed, and about to happen.
    Started,
    /// The action worked.
    Success,
    /// The action failed.
    Failure,
    /// The action was refused.
    Denied,
    /// The action's time ran out.
    Timeout,
}

crate::display_as_stored!(Outcome);

/// One event. It serializes to the JSON object of the audit format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditRecord {
    /// The format's version.
    pub v: u32,
    /// The record's position in its log, from 1. Until a sink numbers the record, this equals
    /// `step`.
    pub seq: u64,
    /// The record's position among those of its sandbox, from 1. Records refer to each other by
    /// this.
    pub step: u64,
    /// When it happened, in RFC 3339 and UTC.
    pub timestamp: String,
    /// The task.
    pub task_id: String,
    /// The agent.
    pub agent: String,
    /// The sandbox.
    pub sandbox: String,
    /// The host's user who runs the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The name of that host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    /// What happened, such as `command` or `file.write`.
    pub event: String,
    /// How it went.
    pub result: Outcome,
    /// The command line, quoted as for a shell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The file, tool, credential or directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
    /// The rule that decided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// Who answered the request for approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approver: Option<String>,
    /// The keys that depend on the event.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl AuditRecord {
    /// The version of the format that this release writes.
    pub const VERSION: u32 = 1;

    /// A record of now, with no details.
    pub fn new(identity: &Identity, event: impl Into<String>, result: Outcome) -> Self {
        Self {
            v: Self::VERSION,
            seq: 0,
            step: 0,
            timestamp: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            task_id: identity.task().into(),
            agent: identity.agent().into(),
            sandbox: identity.sandbox().to_string(),
            user: None,
            machine: None,
            event: event.into(),
            result,
            command: None,
            resource: None,
            rule: None,
            approver: None,
            details: Map::new(),
        }
    }

    /// A record of now, about an action.
    pub fn of_action(identity: &Identity, action: &Action, outcome: Outcome) -> Self {
        let about = |event: &str, resource: String| Self {
            resource: Some(resource),
            ..Self::new(identity, event, outcome)
        };
        match action {
            Action::Run(invocation) => {
                let record = Self {
                    command: Some(invocation.to_string()),
                    ..Self::new(identity, "command", outcome)
                };
                record.with(json!({ "directory": invocation.directory.as_ref().map(printable) }))
            }
            Action::RunAs(run) => Self {
                command: Some(run.invocation.to_string()),
                ..about("root", run.user.clone())
            }
            .with(json!({
                "directory": run.invocation.directory.as_ref().map(printable),
                "env": (!run.env.is_empty()).then_some(&run.env),
            })),
            Action::Image(image) => about("image", image.name.clone()),
            Action::File(file) => about(&format!("file.{}", file.access), printable(&file.path)),
            Action::Tool(tool) => {
                about("tool", tool.name.clone()).with(json!({ "input": tool.input }))
            }
            Action::Credential(name) => about("credential", name.clone()),
            Action::Apply(apply) => about("apply", printable(&apply.directory)),
            Action::Fetch(remote) => about("git.fetch", remote.clone()),
            Action::Push(push) => about("git.push", push.remote.clone()).with(json!({
                "ref": push.reference,
                "before": push.before,
                "after": push.after,
                "forced": push.is_forced,
            })),
            Action::Resolve(name) => about("resolve", name.clone()),
            Action::Connect(endpoint) => about("connect", endpoint.to_string())
                .with(json!({ "registry": endpoint.registry.map(|it| it.to_string()) })),
            Action::Request(request) => about("request", request.location()).with(json!({
                "method": request.method,
                "operation": request.operation,
                "mutation": request.graphql_mutation,
                "registry": request.endpoint.registry.map(|it| it.to_string()),
                "package": request.package.as_ref().map(|package| package.as_str()),
            })),
        }
    }

    /// Adds the keys of a JSON object, except those that are null.
    #[must_use]
    pub fn with(mut self, details: Value) -> Self {
        if let Value::Object(details) = details {
            self.details.extend(details.into_iter().filter(|(_, value)| !value.is_null()));
        }
        self
    }
}
