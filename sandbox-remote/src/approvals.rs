//! Requests that wait until some client answers them.

use std::collections::BTreeMap;
use std::sync::Arc;

use cofferdam_runtime::{
    Approval, ApprovalRequest, Approver, BoxError, Error, Result, async_trait,
};
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};

/// An approver that keeps each request until a client answers it, or its time is up.
///
/// Give it to the sandbox's builder, and a clone to [`Server::allow_approvals`](crate::Server::allow_approvals).
#[derive(Debug, Clone, Default)]
pub struct ApprovalQueue(Arc<watch::Sender<Queue>>);

#[derive(Debug, Default)]
pub(crate) struct Queue {
    last_id: u64,
    /// How many clients have a person at hand.
    attendants: usize,
    waiting: BTreeMap<u64, (ApprovalRequest, oneshot::Sender<Approval>)>,
}

/// A request that nobody has answered yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaitingApproval {
    /// The number by which to answer it.
    pub id: u64,
    /// What is asked.
    pub request: ApprovalRequest,
}

impl Queue {
    pub(crate) fn list(&self) -> Vec<WaitingApproval> {
        let waiting = self.waiting.iter();
        waiting
            .map(|(id, (request, _))| WaitingApproval { id: *id, request: request.clone() })
            .collect()
    }
}

impl ApprovalQueue {
    /// A queue with nothing waiting.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a client has said that a person is there to answer.
    pub fn is_attended(&self) -> bool {
        self.0.borrow().attendants > 0
    }

    /// Counts a person for as long as the result is held.
    pub(crate) fn attend(&self) -> impl Sized + use<> {
        self.0.send_modify(|queue| queue.attendants += 1);
        scopeguard::guard(self.clone(), |own| own.0.send_modify(|queue| queue.attendants -= 1))
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Queue> {
        self.0.subscribe()
    }

    pub(crate) fn answer(&self, id: u64, approval: Approval) -> Result<()> {
        match self.take(id).map(|reply| reply.send(approval)) {
            Some(Ok(())) => Ok(()),
            _ => Err(Error::invalid("answer", "that request has been answered or withdrawn")),
        }
    }

    fn take(&self, id: u64) -> Option<oneshot::Sender<Approval>> {
        let mut taken = None;
        self.0.send_if_modified(|queue| {
            taken = queue.waiting.remove(&id);
            taken.is_some()
        });
        taken.map(|(_, reply)| reply)
    }
}

#[async_trait]
impl Approver for ApprovalQueue {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        let (reply, answer) = oneshot::channel();
        let mut id = 0;
        self.0.send_modify(|queue| {
            queue.last_id += 1;
            id = queue.last_id;
            queue.waiting.insert(id, (request.clone(), reply));
        });
        // The request leaves the queue when nobody waits for its answer any more.
        scopeguard::defer!(drop(self.take(id)));
        Ok(answer.await?)
    }
}
