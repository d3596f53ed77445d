//! The second half of an action's record.

use std::sync::Arc;

use serde_json::{Value, json};

use super::journal::Journal;
use crate::remote::RemotePermit;
use crate::{AuditRecord, Outcome, Result};

/// Leave to carry out one action. If it is dropped unfinished, the action is recorded as abandoned.
#[must_use = "finish the permit, to record how the action went"]
pub struct Permit(Unfinished);

struct Unfinished {
    /// The record that preceded the action, if records are kept.
    started: Option<(Arc<Journal>, AuditRecord)>,
    /// The real permit, if the gate is in another process.
    remote: Option<Box<dyn RemotePermit>>,
}

impl Permit {
    fn local(started: Option<(Arc<Journal>, AuditRecord)>) -> Self {
        Self(Unfinished { started, remote: None })
    }

    pub(super) fn remote(real: Box<dyn RemotePermit>) -> Self {
        Self(Unfinished { started: None, remote: Some(real) })
    }

    /// Writes the record that precedes the action, if records are kept.
    pub(super) async fn open(journal: &Arc<Journal>, record: Option<AuditRecord>) -> Result<Self> {
        let Some(mut record) = record else { return Ok(Self::local(None)) };
        record.step = journal.write(record.clone()).await?;
        Ok(Self::local(Some((journal.clone(), record))))
    }

    pub(super) fn step(&self) -> u64 {
        self.0.started.as_ref().map_or(0, |(_, started)| started.step)
    }

    /// Records how the action went.
    pub async fn finish(mut self, outcome: Outcome) -> Result<()> {
        match self.0.remote.take() {
            Some(remote) => remote.finish(outcome).await,
            None => self.finish_with(outcome, Value::Null).await,
        }
    }

    pub(super) async fn finish_with(mut self, outcome: Outcome, details: Value) -> Result<()> {
        let Some((journal, started)) = self.0.started.take() else { return Ok(()) };
        let AuditRecord { event, command, resource, step, .. } = started;
        let mut record = journal.record(&event, outcome);
        record.command = command;
        record.resource = resource;
        journal.write(record.with(json!({ "start": step })).with(details)).await.map(drop)
    }

    /// Records a result, and passes it on.
    pub(super) async fn conclude<T>(
        self,
        result: Result<T>,
        details: impl FnOnce(&T) -> Value,
    ) -> Result<T> {
        let (outcome, details) = match &result {
            _ if self.0.started.is_none() => return result,
            Ok(value) => (Outcome::Success, details(value)),
            Err(error) => (Outcome::Failure, json!({ "error": error.to_string() })),
        };
        let recorded = self.finish_with(outcome, details).await;
        result.and_then(|value| recorded.map(|()| value))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.0.started.is_some()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Some((journal, started)) = self.0.started.take()
        {
            runtime.spawn(async move {
                Self::local(Some((journal, started)))
                    .finish_with(Outcome::Failure, json!({ "error": "abandoned" }))
                    .await
            });
        }
    }
}

cofferdam_core::debug_shows!(Permit);
