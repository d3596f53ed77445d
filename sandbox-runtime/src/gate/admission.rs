//! The way of one action: the policy decides, the approver answers, and a refusal is recorded.

use serde_json::{Value, json};

use super::approvals::Answer;
use super::{Gate, Permit};
use crate::{Action, AuditRecord, Decision, Denial, Error, Outcome, Result, Verdict};

/// What a caller knows of an action, beyond the action itself.
#[derive(Default)]
pub(super) struct Admission {
    pub(super) details: Value,
    /// Replaces the action's usual event.
    pub(super) event: Option<&'static str>,
    /// Who has said yes already, should the policy ask.
    pub(super) approved_by: Option<String>,
}

impl Admission {
    pub(super) fn with_details(details: Value) -> Self {
        Self { details, ..Self::default() }
    }
}

/// An action that may go ahead.
pub(super) struct Admitted {
    /// What must be written before the action, if records are kept.
    pub(super) record: Option<AuditRecord>,
    pub(super) approver: Option<String>,
}

impl Gate {
    /// Lets an action through whose end is to be recorded too.
    pub(super) async fn permit(&self, action: &Action, admission: Admission) -> Result<Permit> {
        let admitted = self.pass(action, admission).await?;
        Permit::open(&self.0.journal, admitted.record).await
    }

    /// Lets an action through that has no end of its own to record. Returns who approved it.
    pub(super) async fn pass_and_record(
        &self,
        action: &Action,
        admission: Admission,
    ) -> Result<Option<String>> {
        let admitted = self.pass(action, admission).await?;
        if let Some(record) = admitted.record {
            self.0.journal.write(record).await?;
        }
        Ok(admitted.approver)
    }

    pub(super) async fn pass(&self, action: &Action, admission: Admission) -> Result<Admitted> {
        self.carry_out(self.decide(action), action, admission).await
    }

    /// Acts on a decision, and records it if it ends in a refusal.
    pub(super) async fn carry_out(
        &self,
        decision: Decision,
        action: &Action,
        admission: Admission,
    ) -> Result<Admitted> {
        let journal = &self.0.journal;
        tracing::debug!(verdict = %decision.verdict(), rule = decision.rule());
        let answer = self.answer(&decision, action, admission.approved_by).await?;
        self.witness(action, &decision, &answer);

        let mut record = None;
        if journal.is_kept() {
            let record =
                record.insert(journal.describe(action, Outcome::Started).with(admission.details));
            if let Some(event) = admission.event {
                record.event = event.into();
            }
            record.rule = Some(decision.rule().into());
            record.approver = answer.by.clone();
        }
        let Some(reason) = answer.refusal else {
            return Ok(Admitted { record, approver: answer.by });
        };
        if let Some(mut record) = record {
            record.result = Outcome::Denied;
            journal.write(record.with(json!({ "reason": reason }))).await?;
        }
        Err(Error::Denied(Box::new(Denial::new(action.clone(), decision.rule(), reason))))
    }

    async fn answer(
        &self,
        decision: &Decision,
        action: &Action,
        approved_by: Option<String>,
    ) -> Result<Answer> {
        match decision.verdict() {
            Verdict::Allow => Ok(Answer::default()),
            Verdict::Deny => Ok(Answer::no(decision.reason().unwrap_or("the policy forbids it"))),
            Verdict::Ask if approved_by.is_some() => Ok(Answer { by: approved_by, refusal: None }),
            Verdict::Ask => {
                let mut answer = self.0.approvals.obtain(&self.0.journal, action, decision).await?;
                // The rules may have been replaced while the person was thinking.
                if answer.refusal.is_none() && self.decide(action).verdict() == Verdict::Deny {
                    answer.refusal = Some("the policy has since forbidden it".into());
                }
                Ok(answer)
            }
        }
    }
}
