//! Tells when a sandbox has been unused for too long.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::{Error, Result};

#[derive(Clone, Default)]
pub(super) struct Activity(Arc<watch::Sender<ActivityState>>);

#[derive(Debug, Default)]
struct ActivityState {
    uses: usize,
    /// The time-out, once it has passed.
    ended: Option<Duration>,
}

/// One use of a sandbox. While it is held, the idle time-out does not run.
#[derive(Debug)]
pub struct InUse(Arc<watch::Sender<ActivityState>>);

impl Activity {
    pub(super) fn begin(&self) -> Result<InUse> {
        let mut ended = None;
        self.0.send_modify(|state| {
            state.uses += 1;
            ended = state.ended;
        });
        let in_use = InUse(self.0.clone());
        ended.map_or(Ok(in_use), |timeout| {
            Err(Error::Ended(format!("it was idle for {timeout:?}; create a new one")))
        })
    }

    /// Returns once it has been unused for this long. No use can begin after that.
    pub(super) async fn idle_for(&self, timeout: Duration) {
        let mut changes = self.0.subscribe();
        loop {
            // The sender lives as long as this value, so the wait cannot fail.
            changes.wait_for(|state| state.uses == 0).await.ok();
            let end = |state: &mut ActivityState| {
                state.ended = (state.uses == 0).then_some(timeout);
                state.ended.is_some()
            };
            if tokio::time::timeout(timeout, changes.changed()).await.is_err()
                && self.0.send_if_modified(end)
            {
                return;
            }
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.uses -= 1);
    }
}
