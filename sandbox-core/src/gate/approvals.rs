//! Asks the approver, and remembers what was approved for the whole sandbox.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::Mutex;

use super::journal::Journal;
use crate::{
    Action, ApprovalRequest, ApprovalScope, Approver, AuditRecord, Decision, Outcome, Result,
};

pub(super) struct Approvals {
    approver: Option<Arc<dyn Approver>>,
    timeout: Duration,
    /// Each action that may be repeated, and who said so.
    standing: Mutex<HashMap<Action, String>>,
}

impl Approvals {
    pub(super) fn new(approver: Option<Arc<dyn Approver>>, timeout: Duration) -> Self {
        Self { approver, timeout, standing: Mutex::default() }
    }

    pub(super) async fn forget(&self) {
        self.standing.lock().await.clear();
    }

    /// Returns who answered and, unless the answer is yes, the reason to give the agent.
    pub(super) async fn obtain(
        &self,
        journal: &Journal,
        action: &Action,
        decision: &Decision,
    ) -> Result<(Option<String>, Option<String>)> {
        if let Some(by) = self.standing.lock().await.get(action) {
            return Ok((Some(by.clone()), None));
        }
        let Some(approver) = &self.approver else {
            return Ok((None, Some("it needs approval, and there is nobody to ask".into())));
        };
        let record = |outcome| AuditRecord {
            event: "approval".into(),
            rule: Some(decision.rule().into()),
            ..journal.describe(action, outcome)
        };
        let start = journal
            .write(record(Outcome::Started).with(json!({ "reason": decision.reason() })))
            .await?;

        let request = ApprovalRequest::new(
            journal.identity().clone(),
            action.clone(),
            decision.clone(),
            self.timeout,
        );
        let (outcome, answer, refusal) =
            match tokio::time::timeout(self.timeout, approver.review(&request)).await {
                Err(_) => (
                    Outcome::Timeout,
                    None,
                    Some("it needs approval, and none came in time".into()),
                ),
                Ok(Err(error)) => (
                    Outcome::Failure,
                    None,
                    Some(format!("it needs approval, and asking failed: {error}")),
                ),
                Ok(Ok(answer)) if answer.is_granted() => (Outcome::Success, Some(answer), None),
                Ok(Ok(answer)) => {
                    let comment = answer
                        .comment
                        .as_ref()
                        .map(|comment| format!(": {comment}"))
                        .unwrap_or_default();
                    let refusal = format!("{} refused it{comment}", answer.by);
                    (Outcome::Denied, Some(answer), Some(refusal))
                }
            };
        let by = answer.as_ref().map(|answer| answer.by.clone());
        let stands =
            answer.as_ref().is_some_and(|answer| answer.scope == Some(ApprovalScope::Sandbox));
        let scope = refusal.is_none().then_some(if stands { "sandbox" } else { "once" });
        let comment = answer.and_then(|answer| answer.comment);
        let details =
            json!({ "start": start, "scope": scope, "comment": comment, "reason": refusal });
        journal
            .write(AuditRecord { approver: by.clone(), ..record(outcome) }.with(details))
            .await?;
        if stands {
            self.standing.lock().await.insert(action.clone(), by.clone().unwrap_or_default());
        }
        Ok((by, refusal))
    }
}
