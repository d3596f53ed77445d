//! Numbers one sandbox's records, and hands them to the sink in order.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::redaction::Redaction;
use crate::events::Subscribers;
use crate::{Action, AuditRecord, AuditSink, BoxError, Error, Identity, Outcome, Result, Usage};

/// These come from the system and not from variables, which anybody can set. A user may have no name.
static USER: LazyLock<Option<String>> = LazyLock::new(|| whoami::account().ok());
static MACHINE: LazyLock<Option<String>> = LazyLock::new(|| whoami::hostname().ok());

pub(super) struct Journal {
    identity: Identity,
    /// Replaces it when a pool hands the sandbox out.
    assigned: OnceLock<Identity>,
    sink: Option<Arc<dyn AuditSink>>,
    best_effort: bool,
    /// Is held while a record is written, so that the sink gets them in order.
    writing: Mutex<()>,
    last_step: AtomicU64,
    pub(super) redaction: Redaction,
    pub(super) subscribers: Subscribers,
}

impl Journal {
    pub(super) fn new(
        identity: Identity,
        sink: Option<Arc<dyn AuditSink>>,
        best_effort: bool,
    ) -> Self {
        Self {
            identity,
            sink,
            best_effort,
            assigned: OnceLock::new(),
            writing: Mutex::default(),
            last_step: AtomicU64::new(0),
            redaction: Redaction::default(),
            subscribers: Subscribers::default(),
        }
    }

    pub(super) fn identity(&self) -> &Identity {
        self.assigned.get().unwrap_or(&self.identity)
    }

    pub(super) fn assign(&self, task: &str) {
        self.assigned.get_or_init(|| self.identity.for_task(task));
    }

    pub(super) fn has_sink(&self) -> bool {
        self.sink.is_some()
    }

    pub(super) fn files(&self) -> Vec<std::path::PathBuf> {
        self.sink.iter().flat_map(|sink| sink.files()).collect()
    }

    /// Whether anybody would get a record.
    pub(super) fn is_kept(&self) -> bool {
        self.has_sink() || !self.subscribers.is_empty()
    }

    pub(super) fn record(&self, event: &str, outcome: Outcome) -> AuditRecord {
        AuditRecord::new(self.identity(), event, outcome)
    }

    pub(super) fn describe(&self, action: &Action, outcome: Outcome) -> AuditRecord {
        AuditRecord::of_action(self.identity(), action, outcome)
    }

    pub(super) fn last_written(&self) -> u64 {
        self.last_step.load(Relaxed)
    }

    /// Returns the record's number.
    pub(super) async fn write(&self, mut record: AuditRecord) -> Result<u64> {
        if !self.is_kept() {
            return Ok(0);
        }
        self.redaction.apply(&mut record);
        record.user.clone_from(&USER);
        record.machine.clone_from(&MACHINE);
        let _turn = self.writing.lock().await;
        record.step = self.last_step.fetch_add(1, Relaxed) + 1;
        record.seq = record.step;
        if let Some(sink) = &self.sink {
            self.judge(sink.record(&record).await)?;
        }
        self.subscribers.publish(&record);
        Ok(record.step)
    }

    pub(super) async fn flush(&self) -> Result<()> {
        let Some(sink) = &self.sink else { return Ok(()) };
        self.judge(sink.flush().await)
    }

    fn judge(&self, result: Result<(), BoxError>) -> Result<()> {
        match result {
            Err(error) if self.best_effort => {
                tracing::warn!(%error, sandbox = %self.identity.sandbox(), "an audit record was lost");
                Ok(())
            }
            other => other.map_err(Error::Audit),
        }
    }
}

pub(super) fn usage(usage: &Usage) -> Value {
    json!({
        "duration_ms": usage.duration.as_millis() as u64,
        "cpu_ms": usage.cpu.as_millis() as u64,
        "peak_memory": usage.peak_memory.as_u64(),
        "written": usage.written.as_u64(),
    })
}
