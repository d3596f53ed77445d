//! Sinks that need no file or server.

use std::sync::Arc;

use cofferdam_core::{AuditRecord, AuditSink, BoxError, async_trait};
use parking_lot::Mutex;

/// Keeps every record in memory. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct MemorySink(Arc<Mutex<Vec<AuditRecord>>>);

impl MemorySink {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The records so far.
    pub fn records(&self) -> Vec<AuditRecord> {
        self.0.lock().clone()
    }
}

#[async_trait]
impl AuditSink for MemorySink {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        self.0.lock().push(record.clone());
        Ok(())
    }
}

/// Emits each record as a `tracing` event at the info level, with the target `cofferdam::audit`.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TracingSink;

impl TracingSink {
    /// A new one.
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl AuditSink for TracingSink {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        let json = serde_json::to_string(record)?;
        tracing::info!(target: "cofferdam::audit", sandbox = record.sandbox, event = record.event, result = %record.result, record = json);
        Ok(())
    }
}

/// Gives each record to several sinks. All get it, and it fails if any of them does.
#[derive(Clone, Default)]
#[must_use]
pub struct FanOut(Vec<Arc<dyn AuditSink>>);

impl FanOut {
    /// A sink with nothing to forward to yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a sink.
    pub fn with(mut self, sink: impl AuditSink + 'static) -> Self {
        self.0.push(Arc::new(sink));
        self
    }
}

#[async_trait]
impl AuditSink for FanOut {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        let mut result = Ok(());
        for sink in &self.0 {
            result = result.and(sink.record(record).await);
        }
        result
    }

    async fn flush(&self) -> Result<(), BoxError> {
        let mut result = Ok(());
        for sink in &self.0 {
            result = result.and(sink.flush().await);
        }
        result
    }

    fn files(&self) -> Vec<std::path::PathBuf> {
        self.0.iter().flat_map(|sink| sink.files()).collect()
    }
}

cofferdam_core::debug_shows!(FanOut);
