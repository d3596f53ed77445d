//! Different approvers for different rules.

use std::collections::HashMap;
use std::sync::Arc;

use cofferdam_core::{Approval, ApprovalRequest, Approver, BoxError, async_trait};

/// Sends each request to the approver of the rule that asks. With none, the answer is no.
#[derive(Clone, Default)]
#[must_use]
pub struct Router {
    routes: HashMap<String, Arc<dyn Approver>>,
    otherwise: Option<Arc<dyn Approver>>,
}

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the approver of a rule, named exactly as the policy writes it.
    pub fn route(mut self, rule: impl Into<String>, approver: impl Approver + 'static) -> Self {
        self.routes.insert(rule.into(), Arc::new(approver));
        self
    }

    /// Sets the approver of all other rules.
    pub fn otherwise(self, approver: impl Approver + 'static) -> Self {
        Self { otherwise: Some(Arc::new(approver)), ..self }
    }
}

#[async_trait]
impl Approver for Router {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        let approver = self.routes.get(request.decision.rule()).or(self.otherwise.as_ref());
        approver.ok_or("no approver is set for this rule")?.review(request).await
    }
}

cofferdam_core::debug_shows!(Router);
