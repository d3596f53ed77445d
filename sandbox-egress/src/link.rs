//! What is known about one client connection, for all that happens on it.

use std::net::IpAddr;
use std::sync::Arc;

use cofferdam_runtime::backend::Approved;
use cofferdam_runtime::network::{Endpoint, Route};
use cofferdam_runtime::{Action, Decision, Permit, Verdict};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::Client;
use crate::meter::ByteCounts;
use crate::refusal::Refusal;
use crate::state::GatewayState;

pub(crate) struct Link {
    pub(crate) state: Arc<GatewayState>,
    pub(crate) endpoint: Endpoint,
    pub(crate) counts: Arc<ByteCounts>,
    /// The address that was dialled last.
    pub(crate) address: Mutex<Option<IpAddr>>,
    /// Ends the connection, and every task that serves it.
    pub(crate) stop: CancellationToken,
    pub(crate) client: Box<dyn Client>,
    waiting: Mutex<usize>,
    /// The admitted actions that last as long as the connection, each with the decision on it.
    grounds: Mutex<Vec<(Action, Decision)>>,
}

/// While one exists, the client's command does not run down its time-out.
pub(crate) struct Wait<'a>(&'a Link);

impl Link {
    pub(crate) fn new(
        state: Arc<GatewayState>,
        endpoint: Endpoint,
        client: Box<dyn Client>,
    ) -> Arc<Self> {
        let stop = state.stop.child_token();
        Arc::new(Self {
            state,
            endpoint,
            counts: Arc::default(),
            address: Mutex::default(),
            stop,
            client,
            waiting: Mutex::default(),
            grounds: Mutex::default(),
        })
    }

    /// Whether rules must see each request.
    pub(crate) fn is_inspected(&self) -> bool {
        self.endpoint.registry.is_some() || self.has_route(|route| route.is_inspected)
    }

    /// Whether rules must know what a request's GraphQL does.
    pub(crate) fn has_graphql(&self) -> bool {
        self.has_route(|route| route.has_graphql)
    }

    fn has_route(&self, is_wanted: impl Fn(&Route) -> bool) -> bool {
        let Endpoint { host, port, .. } = &self.endpoint;
        let network = self.state.traffic.network();
        network.routes.iter().any(|route| is_wanted(route) && route.to.matches(host, *port))
    }

    pub(crate) fn wait(&self) -> Wait<'_> {
        self.count_waiting(1);
        Wait(self)
    }

    pub(crate) fn wait_if_asked(&self, action: &Action) -> Option<Wait<'_>> {
        (self.state.traffic.gate().decide(action).verdict() == Verdict::Ask).then(|| self.wait())
    }

    fn count_waiting(&self, change: isize) {
        let mut waiting = self.waiting.lock();
        let before = std::mem::take(&mut *waiting);
        *waiting = before.saturating_add_signed(change);
        if (before == 0) != (*waiting == 0) {
            self.client.set_waiting(before == 0);
        }
    }

    pub(crate) async fn admit(
        &self,
        action: &Action,
        earlier: Option<&Approved>,
    ) -> Result<(Permit, Option<Approved>), Refusal> {
        let _wait = self.wait_if_asked(action);
        Ok(self.state.traffic.admit(action, earlier).await?)
    }

    /// Notes an admitted action that goes on for as long as the connection does.
    pub(crate) fn rest_on(&self, action: Action) {
        let decision = self.state.traffic.gate().decide(&action);
        self.grounds.lock().push((action, decision));
    }

    /// Returns once a new policy would not have let the connection through as it is.
    pub(crate) async fn outlawed(&self) -> Refusal {
        let mut replacements = self.state.traffic.replacements();
        let was_inspected = self.is_inspected();
        loop {
            // The gate, which holds the sender, outlives us.
            replacements.changed().await.ok();
            let objection = self.withdrawn_ground().or_else(|| {
                (self.is_inspected() && !was_inspected).then(|| "gateway.protocol".into())
            });
            if let Some(rule) = objection {
                return self
                    .refuse(&rule, "the policy was replaced, and no longer allows it")
                    .await;
            }
        }
    }

    /// The rule that now denies one of the grounds, or asks what nobody has been asked.
    fn withdrawn_ground(&self) -> Option<String> {
        let gate = self.state.traffic.gate();
        let mut dialled = self.endpoint.clone();
        dialled.address = *self.address.lock();
        let by_address = gate.decide(&Action::Connect(dialled));
        if by_address.verdict() == Verdict::Deny && !self.grounds.lock().is_empty() {
            return Some(by_address.rule().into());
        }
        self.grounds.lock().iter().find_map(|(action, before)| {
            let now = gate.decide(action);
            let is_same_question = before.verdict() == Verdict::Ask
                && now.verdict() == Verdict::Ask
                && now.rule() == before.rule();
            (now.verdict() != Verdict::Allow && !is_same_question).then(|| now.rule().into())
        })
    }

    /// Refuses the connection itself, whatever the policy has said of it.
    pub(crate) async fn refuse(&self, rule: &str, reason: impl Into<String>) -> Refusal {
        self.state
            .traffic
            .refuse(&Action::Connect(self.endpoint.clone()), rule, reason)
            .await
            .into()
    }

    pub(crate) fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.state.tasks.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.count_waiting(-1);
    }
}
