//! Asks about a host that no rule names, and turns a lasting yes into a rule.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::Amendment;
use super::amend::Live;
use crate::config::{Questions, allow_for_project, endpoint_of};
use crate::network::{Endpoint, UNLISTED_HOST};
use crate::remote::Amender;
use crate::{
    Approval, ApprovalRequest, ApprovalScope, Approver, BoxError, Rules, Verdict, async_trait,
};

/// Stands before a sandbox's own approver.
pub(super) struct HostQuestions {
    live: Live,
    approver: Arc<dyn Approver>,
    questions: Arc<Questions>,
    /// A client opens many connections at once, and the answer to the first may settle the others.
    turn: Mutex<()>,
}

impl HostQuestions {
    pub(super) fn new(live: Live, approver: Arc<dyn Approver>, questions: Arc<Questions>) -> Self {
        Self { live, approver, questions, turn: Mutex::default() }
    }

    async fn ask(
        &self,
        request: &ApprovalRequest,
        endpoint: &Endpoint,
    ) -> Result<Approval, BoxError> {
        let _turn = self.turn.lock().await;
        match self.live.sandbox()?.gate().decide(&request.action).verdict() {
            Verdict::Allow => return Ok(Approval::once("an earlier answer")),
            Verdict::Deny => return Ok(Approval::refused("an earlier answer")),
            Verdict::Ask => {}
        }
        let rule = rule_for(endpoint);
        let mut request = request.clone();
        request.offer = Some(rule.clone());
        let approval = self.approver.review(&request).await?;
        match approval.scope {
            None => drop(self.questions.refused.lock().insert(endpoint.host.to_string())),
            Some(ApprovalScope::Once) => {}
            Some(scope) => {
                self.live.amend(Amendment::Allow(rule.clone())).await?;
                if scope == ApprovalScope::Project {
                    let config = self.live.named.record()?.config;
                    allow_for_project(
                        config.directory().ok_or("the workspace is no directory")?,
                        &rule,
                    )?;
                }
            }
        }
        Ok(approval)
    }
}

#[async_trait]
impl Approver for HostQuestions {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        match endpoint_of(&request.action) {
            Some(endpoint) if request.decision.rule() == UNLISTED_HOST => {
                self.ask(request, endpoint).await
            }
            _ => self.approver.review(request).await,
        }
    }
}

/// The preset that covers the endpoint, or else the rule that names it.
fn rule_for(endpoint: &Endpoint) -> String {
    let host = endpoint.host.to_string();
    // A name with no dot would be taken for a preset.
    if ![80, 443].contains(&endpoint.port) || !host.contains('.') {
        return endpoint.to_string();
    }
    Rules::preset_for(&host).map_or(host, Into::into)
}
