//! The end of a sandbox, whether the application asks for it or a time-out brings it.

use std::any::Any;
use std::sync::Weak;
use std::time::Duration;

use serde_json::json;
use tokio::sync::Mutex;
use tracing::Instrument;

use super::changes::ChangeLog;
use super::{Gate, Permit, journal};
use crate::backend::EndSignal;
use crate::{Ending, Error, Outcome, Report, Result, Sandbox, WorkspaceSource};

/// A backend's sandbox, with all that must be settled when it ends.
pub(super) struct Life {
    pub(super) sandbox: Box<dyn Sandbox>,
    pub(super) changes: ChangeLog,
    unsettled: Mutex<PendingCleanup>,
}

struct PendingCleanup {
    /// The second half of the sandbox's own record.
    permit: Option<Permit>,
    /// The sandbox's share of a capacity, and its claims on volumes.
    held: Vec<Box<dyn Any + Send + Sync>>,
    /// What went wrong in an end that nobody was waiting for. `destroy` returns it.
    unreported: Option<Error>,
}

impl Life {
    pub(super) fn new(
        sandbox: Box<dyn Sandbox>,
        permit: Permit,
        held: Vec<Box<dyn Any + Send + Sync>>,
    ) -> Self {
        let unsettled = PendingCleanup { permit: Some(permit), held, unreported: None };
        Self { sandbox, changes: ChangeLog::default(), unsettled: Mutex::new(unsettled) }
    }

    pub(super) async fn stop(&self) -> Result<Report> {
        let mut unsettled = self.unsettled.lock().await;
        self.stop_for(&mut unsettled, Ending::Stopped).await
    }

    pub(super) async fn destroy(&self) -> Result<Report> {
        let mut unsettled = self.unsettled.lock().await;
        let report = self.destroy_for(&mut unsettled, Ending::Destroyed).await?;
        unsettled.unreported.take().map_or(Ok(report), Err)
    }

    async fn end_unasked(&self, ending: Ending) {
        let mut unsettled = self.unsettled.lock().await;
        if unsettled.permit.is_none() {
            return;
        }
        let ended = match ending {
            Ending::Lost => self.destroy_for(&mut unsettled, ending).await,
            _ => self.stop_for(&mut unsettled, ending).await,
        };
        if let Err(error) = ended {
            tracing::warn!(%error, %ending, "cannot end a sandbox cleanly");
            unsettled.unreported = Some(error);
        }
    }

    async fn stop_for(&self, unsettled: &mut PendingCleanup, ending: Ending) -> Result<Report> {
        let report = self.sandbox.stop().await;
        let recorded = self.record_changes(unsettled).await;
        let report = self.settle(unsettled, ending, report).await;
        recorded.and(report)
    }

    async fn destroy_for(&self, unsettled: &mut PendingCleanup, ending: Ending) -> Result<Report> {
        let span = tracing::info_span!("destroy", sandbox = %self.sandbox.id());
        // Saved work outlives the sandbox, so it is secured before the trail reads it.
        let spec = &self.sandbox.info().spec;
        let is_shared = matches!(
            spec.asked.workspace.source(),
            WorkspaceSource::ReadOnly(_) | WorkspaceSource::ReadWrite(_)
        );
        let is_saved = spec.asked.work.store.is_some() && !is_shared;
        let mut recorded = Ok(());
        if !is_saved {
            recorded = self.record_changes(unsettled).await;
        }
        let report = self.sandbox.destroy().instrument(span).await;
        if is_saved {
            recorded = self.record_changes(unsettled).await;
        }
        let report = self.settle(unsettled, ending, report).await;
        recorded.and(report)
    }

    async fn record_changes(&self, unsettled: &PendingCleanup) -> Result<()> {
        if unsettled.permit.is_none() || !self.sandbox.gate().0.journal.has_sink() {
            return Ok(());
        }
        self.changes.record_last(&*self.sandbox).await
    }

    /// Gives back what the sandbox held, and writes its last record.
    async fn settle(
        &self,
        unsettled: &mut PendingCleanup,
        ending: Ending,
        report: Result<Report>,
    ) -> Result<Report> {
        // A sandbox that has only been stopped, or has timed out, still has its files and its isolation.
        if matches!(ending, Ending::Destroyed | Ending::Lost) {
            unsettled.held.clear();
        }
        let end = &self.sandbox.info().end;
        end.announce(ending);
        let ending = end.get().unwrap_or(ending);
        let Some(permit) = unsettled.permit.take() else { return report };

        let outcome = match ending {
            _ if report.is_err() => Outcome::Failure,
            Ending::Lifetime | Ending::Idle => Outcome::Timeout,
            Ending::Lost => Outcome::Failure,
            Ending::Stopped | Ending::Destroyed => Outcome::Success,
        };
        let mut details = match &report {
            Ok(report) => json!({
                "usage": journal::usage(&report.usage),
                "commands": report.commands,
                "bytes_in": report.bytes_in.as_u64(),
                "bytes_out": report.bytes_out.as_u64(),
            }),
            Err(error) => json!({ "error": error.to_string() }),
        };
        details["ended_by"] = ending.to_string().into();
        let recorded = permit.finish_with(outcome, details).await;
        self.sandbox.gate().0.journal.subscribers.close();
        let flushed = self.sandbox.gate().0.journal.flush().await;
        let report = report?;
        recorded.and(flushed).map(|()| report)
    }
}

/// Settles an end that the backend announces, or that the idle time-out brings. It holds the sandbox
/// only weakly, so that dropping the sandbox ends it at once.
pub(super) async fn watch(life: Weak<Life>, gate: Gate, end: EndSignal, idle: Option<Duration>) {
    let ending = tokio::select! {
        ending = end.wait() => ending,
        () = gate.0.activity.idle_for(idle.unwrap_or_default()), if idle.is_some() => Ending::Idle,
    };
    let Some(life) = life.upgrade() else { return };
    // The end runs on a task of its own, so that dropping the handle does not cut the records
    // short.
    tokio::spawn(async move { life.end_unasked(ending).await });
}
