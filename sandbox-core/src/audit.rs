//! The record of what happened.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{BoxError, Identity};

/// Keeps audit records.
#[async_trait]
pub trait AuditSink: Send + Sync {
    /// Keeps one record. The action waits for this, and is refused if it fails.
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError>;

    /// Makes all records so far durable. Called when a sandbox ends.
    async fn flush(&self) -> Result<(), BoxError> {
        Ok(())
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

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Started => "started",
            Self::Success => "success",
            Self::Failure => "failure",
            Self::Denied => "denied",
            Self::Timeout => "timeout",
        })
    }
}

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
            event: event.into(),
            result,
            command: None,
            resource: None,
            rule: None,
            approver: None,
            details: Map::new(),
        }
    }

    /// Adds the keys of a JSON object, except those that are null.
    pub(crate) fn with(mut self, details: Value) -> Self {
        if let Value::Object(details) = details {
            self.details.extend(details.into_iter().filter(|(_, value)| !value.is_null()));
        }
        self
    }
}
