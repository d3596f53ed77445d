//! Answers the requests that wait in the server's queue.

use std::collections::BTreeSet;

use cofferdam_runtime::{Approval, Approver, Error, Result};

use super::RemoteSandbox;
use super::link::OpenCall;
use crate::WaitingApproval;
use crate::protocol::{GateRequest, Request};

impl RemoteSandbox {
    /// The requests that wait for an answer, from the oldest. It fails unless the server lets clients
    /// approve.
    pub async fn waiting_approvals(&self) -> Result<Vec<WaitingApproval>> {
        self.link.call(Request::Gate(GateRequest::WatchApprovals)).await
    }

    /// Answers one request. It fails if that has been answered or withdrawn meanwhile.
    pub async fn answer(&self, id: u64, approval: Approval) -> Result<()> {
        self.link.call(Request::Gate(GateRequest::Answer(id, approval))).await
    }

    /// Says that a person is there to answer, for as long as the result is held. A named sandbox then asks
    /// about a host that no rule names, and does not just deny it.
    pub async fn attend(&self) -> Result<impl Sized + Send + use<>> {
        let ((), call) = self.link.open(Request::Gate(GateRequest::Attend)).await?;
        Ok(call)
    }

    /// Puts each waiting request, and each later one, to an approver, until the future is dropped. A
    /// request on which the approver fails is left for another client.
    pub async fn answer_with(&self, approver: &dyn Approver) -> Result<()> {
        let watch = Request::Gate(GateRequest::WatchApprovals);
        let (mut waiting, mut updates): (Vec<WaitingApproval>, _) = self.link.open(watch).await?;
        let mut asked = BTreeSet::new();
        loop {
            asked.retain(|id| waiting.iter().any(|other| other.id == *id));
            let Some(next) = waiting.iter().find(|next| !asked.contains(&next.id)).cloned() else {
                waiting = updates.next().await?;
                continue;
            };
            asked.insert(next.id);
            let answer = tokio::select! {
                answer = approver.review(&next.request) => answer,
                withdrawn = until_withdrawn(next.id, &mut waiting, &mut updates) => {
                    withdrawn?;
                    continue;
                }
            };
            let Ok(approval) = answer else { continue };
            match self.answer(next.id, approval).await {
                // Another client was quicker.
                Ok(()) | Err(Error::Invalid { .. }) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

async fn until_withdrawn(
    id: u64,
    waiting: &mut Vec<WaitingApproval>,
    updates: &mut OpenCall,
) -> Result<()> {
    while waiting.iter().any(|other| other.id == id) {
        *waiting = updates.next().await?;
    }
    Ok(())
}
