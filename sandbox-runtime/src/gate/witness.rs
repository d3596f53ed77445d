//! Remembers the requests, denials and approvals since the last step, whether or not there is an audit log.

use std::collections::BTreeSet;

use serde_json::json;

use super::Gate;
use super::approvals::Answer;
use crate::{Action, AuditPlace, AuditRecord, Cause, Decision, Outcome, Step};

/// How many requests and hosts are kept, and how many denials and approvals.
const MOST_KEPT: usize = 200;
/// How many bytes a step keeps of a command or an address.
const LONGEST_KEPT: usize = 4096;

/// What a gate has seen during some time. This is for backends.
#[derive(Debug, Clone, Default)]
pub struct Witnessed {
    requests: Vec<AuditRecord>,
    hosts: BTreeSet<String>,
    decisions: Vec<AuditRecord>,
    /// The number of the last audit record in that time.
    last_record: u64,
}

impl Witnessed {
    /// The most bytes of a command that are needed to describe it. A secret that is cut in two there is far
    /// beyond what a step keeps.
    pub const LONGEST_COMMAND: usize = 4 * LONGEST_KEPT;

    /// Adds what was seen afterwards.
    pub fn extend(&mut self, later: Self) {
        self.requests.extend(later.requests.into_iter().take(MOST_KEPT - self.requests.len()));
        self.decisions.extend(later.decisions.into_iter().take(MOST_KEPT - self.decisions.len()));
        self.hosts.extend(later.hosts.into_iter().take(MOST_KEPT - self.hosts.len()));
        self.last_record = self.last_record.max(later.last_record);
    }

    /// Requests that have led to no change belong to no step. Denials and approvals wait for the next one.
    pub fn forget_requests(&mut self) {
        self.requests.clear();
        self.hosts.clear();
    }
}

fn shorten(text: &mut String, longest: usize) {
    if let Some((end, _)) = text.char_indices().find(|(position, _)| *position >= longest) {
        text.replace_range(end.., " ...");
        text.shrink_to_fit();
    }
}

fn shorten_record(record: &mut AuditRecord, longest: usize) {
    for text in [&mut record.command, &mut record.resource].into_iter().flatten() {
        shorten(text, longest);
    }
    record.details.remove("input");
}

impl Gate {
    pub(super) fn witness(&self, action: &Action, decision: &Decision, answer: &Answer) {
        let endpoint = match action {
            Action::Connect(endpoint) => Some(endpoint),
            Action::Request(request) => Some(&request.endpoint),
            _ => None,
        };
        let is_request = endpoint.is_some() || matches!(action, Action::Fetch(_) | Action::Push(_));
        let is_decision = answer.by.is_some() || answer.refusal.is_some();
        if !is_request && !is_decision {
            return;
        }
        let witnessed = &mut *self.0.witnessed.lock();
        if let Some(endpoint) = endpoint
            && answer.refusal.is_none()
            && witnessed.hosts.len() < MOST_KEPT
        {
            witnessed.hosts.insert(endpoint.host.to_string());
        }
        let kept = if is_decision { &mut witnessed.decisions } else { &mut witnessed.requests };
        if kept.len() < MOST_KEPT {
            let outcome = if answer.refusal.is_some() { Outcome::Denied } else { Outcome::Success };
            let mut record = self.0.journal.describe(action, outcome);
            record.rule = Some(decision.rule().into());
            record.approver.clone_from(&answer.by);
            shorten_record(&mut record, Witnessed::LONGEST_COMMAND);
            kept.push(record.with(json!({ "reason": answer.refusal })));
        }
    }

    /// What it has seen since the last call. This is for backends.
    pub fn take_witnessed(&self) -> Witnessed {
        let witnessed = std::mem::take(&mut *self.0.witnessed.lock());
        Witnessed { last_record: self.0.journal.last_written(), ..witnessed }
    }

    /// A step that has no number and no files yet, and no secret. This is for backends.
    pub fn describe_step(&self, causes: Vec<Cause>, witnessed: Witnessed) -> Step {
        let journal = &self.0.journal;
        let mut step = Step::caused_by(causes);
        for cause in &mut step.causes {
            journal.redaction.clean(&mut cause.command);
            shorten(&mut cause.command, LONGEST_KEPT);
        }
        step.hosts = witnessed.hosts.into_iter().map(|host| self.redacted(host)).collect();
        step.records = [witnessed.requests, witnessed.decisions].concat();
        step.records.sort_by(|first, second| first.timestamp.cmp(&second.timestamp));
        for record in &mut step.records {
            journal.redaction.apply(record);
            shorten_record(record, LONGEST_KEPT);
        }
        let sandbox = self.identity().sandbox().to_string();
        step.audit =
            journal.has_sink().then_some(AuditPlace { sandbox, record: witnessed.last_record });
        step
    }
}
