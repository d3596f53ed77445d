//! Asks the approver, and remembers what was approved for the whole sandbox.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::Mutex;

use super::journal::Journal;
use crate::{
    Action, Approval, ApprovalRequest, ApprovalScope, Approver, Decision, Outcome, Result,
};

/// What has come of a decision. The default is a yes that needed nobody.
#[derive(Default)]
pub(super) struct Answer {
    pub(super) by: Option<String>,
    /// The reason to give the agent, unless the answer is yes.
    pub(super) refusal: Option<String>,
}

impl Answer {
    pub(super) fn no(reason: impl Into<String>) -> Self {
        Self { by: None, refusal: Some(reason.into()) }
    }
}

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

    pub(super) async fn obtain(
        &self,
        journal: &Journal,
        action: &Action,
        decision: &Decision,
    ) -> Result<Answer> {
        if let Some(by) = self.standing.lock().await.get(action) {
            return Ok(Answer { by: Some(by.clone()), refusal: None });
        }
        let Some(approver) = &self.approver else {
            return Ok(Answer::no("it needs approval, and there is nobody to ask"));
        };
        let record = |outcome| {
            let mut record = journal.describe(action, outcome);
            record.event = "approval".into();
            record.rule = Some(decision.rule().into());
            record
        };
        let question = record(Outcome::Started).with(json!({ "reason": decision.reason() }));
        let start = journal.write(question).await?;

        let identity = journal.identity().clone();
        let request =
            ApprovalRequest::new(identity, action.clone(), decision.clone(), self.timeout);
        let approval = match self.ask(&**approver, &request).await {
            Ok(approval) => approval,
            Err((outcome, reason)) => {
                journal
                    .write(record(outcome).with(json!({ "start": start, "reason": reason })))
                    .await?;
                return Ok(Answer::no(reason));
            }
        };

        let refusal = refusal_in(&approval);
        let mut answered =
            record(if refusal.is_some() { Outcome::Denied } else { Outcome::Success });
        answered.approver = Some(approval.by.clone());
        let details = json!({ "start": start, "scope": approval.scope, "comment": approval.comment, "reason": refusal });
        journal.write(answered.with(details)).await?;
        // An approval stands only once it is in the trail.
        if approval.scope.is_some_and(|scope| scope != ApprovalScope::Once) {
            self.standing.lock().await.insert(action.clone(), approval.by.clone());
        }
        Ok(Answer { by: Some(approval.by), refusal })
    }

    /// The error says how the asking ended without an answer.
    async fn ask(
        &self,
        approver: &dyn Approver,
        request: &ApprovalRequest,
    ) -> Result<Approval, (Outcome, String)> {
        match tokio::time::timeout(self.timeout, approver.review(request)).await {
            Ok(Ok(approval)) => Ok(approval),
            Ok(Err(error)) => {
                Err((Outcome::Failure, format!("it needs approval, and asking failed: {error}")))
            }
            Err(_) => Err((Outcome::Timeout, "it needs approval, and none came in time".into())),
        }
    }
}

fn refusal_in(approval: &Approval) -> Option<String> {
    if approval.is_granted() {
        return None;
    }
    let comment = approval.comment.as_ref().map(|comment| format!(": {comment}"));
    Some(format!("{} refused it{}", approval.by, comment.unwrap_or_default()))
}
