//! The first backend that works here.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;

use crate::backend::Spec;
use crate::{Backend, Error, Result, Sandbox};

/// Tries backends in turn, and takes the first that can enforce all that is asked on this host.
///
/// A sandbox's [`backend`](trait.Sandbox.html#method.backend) says which that was, and its first
/// note says why. Any other error, such as a missing workspace, is not a reason to try the next.
#[derive(Clone)]
#[must_use]
pub struct AutoBackend(Vec<Arc<dyn Backend>>);

impl AutoBackend {
    /// Starts from the first choice.
    pub fn new(first: impl Backend + 'static) -> Self {
        Self(vec![Arc::new(first)])
    }

    /// Adds one to fall back on.
    pub fn or(mut self, next: impl Backend + 'static) -> Self {
        self.0.push(Arc::new(next));
        self
    }
}

#[async_trait]
impl Backend for AutoBackend {
    fn name(&self) -> &str {
        "auto"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        let mut reasons = Vec::new();
        for backend in &self.0 {
            // An earlier attempt may have moved the workspace, as the Landlock tier does.
            spec.gate.move_directories(
                &spec.asked.workspace,
                spec.asked.workspace.path(),
                Vec::new(),
            );
            let why = if reasons.is_empty() {
                "it is the first choice".into()
            } else {
                reasons.join("; and ")
            };
            let choice = Some(format!("the {} backend was picked, because {why}", backend.name()));
            match crate::gate::create_checked(
                &**backend,
                &Spec { backend: backend.name().into(), choice, ..spec.clone() },
            )
            .await
            {
                Err(error @ (Error::Unavailable { .. } | Error::Unenforceable { .. })) => {
                    reasons.push(format!("{} does not work here ({error})", backend.name()));
                }
                other => return other,
            }
        }
        Err(Error::Unavailable { reason: reasons.join("; and "), fix: "fix one of these".into() })
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        for backend in &self.0 {
            match backend.collect_garbage().await {
                Err(Error::Unavailable { .. }) => {}
                other => removed.extend(other?),
            }
        }
        Ok(removed)
    }
}

impl fmt::Debug for AutoBackend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.0.iter().map(|backend| backend.name())).finish()
    }
}
