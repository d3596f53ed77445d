//! Why a sandbox has ended, and how to wait for that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// What ended a sandbox. It displays as the audit log records it, under `ended_by`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// The sandbox's lifetime ran out. Its workspace can still be read.
    Lifetime,
    /// The sandbox was unused for its idle time-out. Its workspace can still be read.
    Idle,
    /// The application stopped it. Its workspace can still be read.
    Stopped,
    /// The application destroyed it.
    Destroyed,
    /// The sandbox was killed from outside, was evicted, or broke the protocol.
    Lost,
}

cofferdam_core::display_as_stored!(Ending);

/// Announces an end that nobody asked for. Clones share one state. This is for backends.
#[derive(Debug, Clone, Default)]
pub struct EndSignal(Arc<watch::Sender<Option<Ending>>>);

impl EndSignal {
    /// Says that the sandbox has ended. Only the first call counts.
    pub fn announce(&self, ending: Ending) {
        self.0.send_modify(|announced| *announced = announced.or(Some(ending)));
    }

    pub(crate) fn get(&self) -> Option<Ending> {
        *self.0.borrow()
    }

    pub(crate) async fn wait(&self) -> Ending {
        // Waiting fails only when the sender is gone, and `self` holds the sender.
        self.0.subscribe().wait_for(Option::is_some).await.ok();
        self.get().unwrap_or(Ending::Lost)
    }
}
