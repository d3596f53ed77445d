//! Asking a person.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::text::{command_line, printable};
use crate::{Action, BoxError, Decision, Identity, RunAs};

const MOST_PATHS: usize = 50;

/// Answers for the actions that a policy asks about.
#[async_trait]
pub trait Approver: Send + Sync {
    /// Asks, and waits for the answer. An error means no. The future is dropped when the time is up
    /// or the action is abandoned.
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError>;
}

#[async_trait]
impl<A: Approver + ?Sized> Approver for Arc<A> {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        A::review(self, request).await
    }
}

/// What an approver is asked.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ApprovalRequest {
    /// Who asks.
    pub identity: Identity,
    /// The exact action.
    pub action: Action,
    /// The rule that asks, and its reason.
    pub decision: Decision,
    /// How long the answer is waited for.
    pub timeout: Duration,
    /// If a yes for the sandbox or the project would allow more than the action, the rule or the preset that
    /// it adds.
    #[serde(default)]
    pub offer: Option<String>,
}

impl ApprovalRequest {
    /// A request, as the gate makes one. Useful for testing an approver.
    pub fn new(identity: Identity, action: Action, decision: Decision, timeout: Duration) -> Self {
        Self { identity, action, decision, timeout, offer: None }
    }

    /// What to show a person, as labels and values. No value holds a line break or anything else that
    /// a terminal would act on.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let Self { identity, action, decision, .. } = self;
        let mut facts = vec![
            ("agent", printable(identity.agent())),
            ("task", printable(identity.task())),
            ("action", action.to_string()),
        ];
        match action {
            Action::Run(invocation) | Action::RunAs(RunAs { invocation, .. }) => {
                facts.extend(
                    invocation.aliases.last().map(|target| ("links to", printable(target))),
                );
                facts.extend(
                    invocation.directory.as_ref().map(|directory| ("in", printable(directory))),
                );
            }
            Action::Tool(tool) => {
                facts.extend(tool.input.as_ref().map(|input| ("input", printable(input))));
            }
            Action::Push(push) => facts.extend(push.facts()),
            Action::Apply(apply) => {
                let more = apply
                    .paths
                    .len()
                    .checked_sub(MOST_PATHS + 1)
                    .map(|more| format!(" and {} more", more + 1));
                facts.push((
                    "paths",
                    command_line(apply.paths.iter().take(MOST_PATHS)) + &more.unwrap_or_default(),
                ));
            }
            _ => {}
        }
        if let Action::RunAs(RunAs { env, .. }) = action
            && !env.is_empty()
        {
            facts.push(("with", command_line(env)));
        }
        facts.push(("rule", printable(decision.rule())));
        facts.extend(decision.reason().map(|reason| ("reason", printable(reason))));
        facts
    }
}

/// How far an approval reaches. It covers only the exact action, unless the request makes an
/// [offer](ApprovalRequest::offer).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ApprovalScope {
    /// This one time.
    Once,
    /// Every time, for as long as this sandbox lives.
    Sandbox,
    /// In this sandbox, and in later ones for the same project. Without an offer, it is the same as `Sandbox`.
    Project,
}

/// An approver's answer, and who gave it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Approval {
    /// How far it reaches. Absent for no.
    pub scope: Option<ApprovalScope>,
    /// Who answered.
    pub by: String,
    /// What they added. With a refusal, the agent gets to read it.
    pub comment: Option<String>,
}

impl Approval {
    /// Yes, this one time.
    pub fn once(by: impl Into<String>) -> Self {
        Self { scope: Some(ApprovalScope::Once), ..Self::refused(by) }
    }

    /// Yes, for as long as this sandbox lives.
    pub fn for_sandbox(by: impl Into<String>) -> Self {
        Self { scope: Some(ApprovalScope::Sandbox), ..Self::refused(by) }
    }

    /// Yes, also for later sandboxes of this project.
    pub fn for_project(by: impl Into<String>) -> Self {
        Self { scope: Some(ApprovalScope::Project), ..Self::refused(by) }
    }

    /// No.
    pub fn refused(by: impl Into<String>) -> Self {
        Self { scope: None, by: by.into(), comment: None }
    }

    /// Whether the answer is yes.
    pub fn is_granted(&self) -> bool {
        self.scope.is_some()
    }

    /// Adds a comment.
    #[must_use]
    pub fn with_comment(self, comment: impl Into<String>) -> Self {
        Self { comment: Some(comment.into()), ..self }
    }
}
