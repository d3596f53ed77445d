//! Who decides, who is asked and who is told.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Gate;
use crate::{Approver, AuditSink, Changes, Identity, Policy, Result, SecretString, WORKSPACE};

/// What a gate is made of.
#[derive(Clone)]
pub struct Governance {
    /// The sandbox's own rules.
    pub policy: Option<Arc<dyn Policy>>,
    /// The rules that those can only narrow.
    pub ceiling: Option<Arc<dyn Policy>>,
    /// Where the records go.
    pub sink: Option<Arc<dyn AuditSink>>,
    pub(crate) best_effort: bool,
    pub(crate) secrets: Vec<SecretString>,
    pub(crate) approver: Option<Arc<dyn Approver>>,
    pub(crate) approval_timeout: Duration,
}

impl Default for Governance {
    fn default() -> Self {
        Self {
            policy: None,
            ceiling: None,
            sink: None,
            best_effort: false,
            secrets: Vec::new(),
            approver: None,
            approval_timeout: Duration::from_secs(600),
        }
    }
}

impl Governance {
    /// Puts the apply of changes that have no live sandbox behind a gate of their own.
    pub fn govern(self, identity: Identity, mut changes: Changes) -> Changes {
        changes.gate = Some(Gate::new(identity, WORKSPACE.into(), self));
        changes
    }
}

cofferdam_core::debug_shows!(Governance);

/// The rules on applying that saved work carries, as [`Policy::apply_rules`] gives them. An empty list
/// stands for no rules, and `None` for rules that exist only in a program's code.
#[derive(Debug, Serialize, Deserialize)]
pub struct StoredRules {
    /// Those of the sandbox's own policy.
    pub policy: Option<Vec<String>>,
    /// Those of its ceiling.
    pub ceiling: Option<Vec<String>>,
}

impl StoredRules {
    /// The label under which work has them.
    pub const LABEL: &str = "rules";

    pub(super) fn of(policy: Option<&dyn Policy>, ceiling: Option<&dyn Policy>) -> Self {
        let texts = |policy: Option<&dyn Policy>| match policy {
            Some(policy) => policy.apply_rules(),
            None => Some(Vec::new()),
        };
        Self { policy: texts(policy), ceiling: texts(ceiling) }
    }

    pub(crate) fn to_label(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Reads the value of that label.
    pub fn from_label(label: &str) -> Result<Self> {
        serde_json::from_str(label)
            .map_err(|error| crate::Error::invalid("stored rules", error.to_string()))
    }
}
