//! The gate, for what a gateway does on a sandbox's behalf.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use serde_json::Value;

use super::{Admission, Gate, Permit};
use crate::network::Network;
use crate::{Action, Decision, Denial, Error, Outcome, Result, SecretString};

/// A sandbox's gate, as its gateway uses it. A denial here is listed in the result of every command
/// that is running. This is for backends.
#[derive(Debug, Clone)]
pub struct Traffic(pub(crate) Gate);

/// Proof that somebody said yes to what a rule asked. This is for backends.
#[derive(Debug, Clone)]
pub struct Approved {
    rule: String,
    by: String,
}

/// Gets a live sandbox ready for the network of another policy. This is for backends.
#[async_trait]
pub trait Adapter: Send + Sync {
    /// Is called before that policy takes effect. After an error it does not.
    async fn adapt_to(&self, network: Arc<Network>) -> Result<()>;
}

impl Traffic {
    /// The gate itself.
    pub fn gate(&self) -> &Gate {
        &self.0
    }

    /// What the policy in force says about the network.
    pub fn network(&self) -> Arc<Network> {
        self.0.in_force().network.unwrap_or_default()
    }

    /// Reports each replacement of the policy from now on.
    pub fn replacements(&self) -> tokio::sync::watch::Receiver<()> {
        self.0.0.replacements.subscribe()
    }

    /// Names who gets the sandbox ready for each replacement.
    pub fn adapt_with(&self, adapter: Weak<dyn Adapter>) {
        *self.0.0.adapter.write() = Some(adapter);
    }

    /// Whether there is an audit trail.
    pub fn is_recorded(&self) -> bool {
        self.0.0.journal.is_kept()
    }

    /// Lets an action through. An earlier approval by the same rule covers it.
    pub async fn admit(
        &self,
        action: &Action,
        earlier: Option<&Approved>,
    ) -> Result<(Permit, Option<Approved>)> {
        let decision = self.0.decide(action);
        let rule = decision.rule().to_owned();
        let earlier = earlier.filter(|earlier| earlier.rule == rule);
        let admission =
            Admission { approved_by: earlier.map(|it| it.by.clone()), ..Admission::default() };
        let passed = self.0.carry_out(decision, action, admission).await;
        let admitted = passed.inspect_err(|error| self.tell(error))?;
        let permit = Permit::open(&self.0.0.journal, admitted.record).await?;
        Ok((permit, admitted.approver.map(|by| Approved { rule, by })))
    }

    /// Records that the gateway itself refuses an action, and returns the error for that.
    pub async fn refuse(&self, action: &Action, rule: &str, reason: impl Into<String>) -> Error {
        let rule = rule.to_owned();
        let reason = reason.into();
        let decision = Decision::deny(&*rule).because(&*reason);
        let refused = self.0.carry_out(decision, action, Admission::default()).await.err();
        let denial = || Error::Denied(Box::new(Denial::new(action.clone(), rule, reason)));
        let error = refused.unwrap_or_else(denial);
        self.tell(&error);
        error
    }

    /// Records something that needs no decision, with the keys of a JSON object.
    pub async fn note(
        &self,
        event: &str,
        resource: &str,
        outcome: Outcome,
        details: Value,
    ) -> Result<()> {
        let journal = &self.0.0.journal;
        let mut record = journal.record(event, outcome);
        record.resource = Some(resource.into());
        journal.write(record.with(details)).await.map(drop)
    }

    /// Records how an action went, with the keys of a JSON object.
    pub async fn finish(&self, permit: Permit, outcome: Outcome, details: Value) -> Result<()> {
        permit.finish_with(outcome, details).await
    }

    /// Keeps a secret out of the records from now on.
    pub fn redact(&self, secret: &SecretString) {
        self.0.0.journal.redaction.add(secret);
        self.0.0.leased.add(secret);
    }

    fn tell(&self, error: &Error) {
        if let Error::Denied(denial) = error {
            self.0.0.running.tell(denial);
        }
    }
}
