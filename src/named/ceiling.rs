//! Keeps a running sandbox beneath the machine's ceiling when that changes.

use std::time::Duration;

use super::amend::Live;
use crate::config::Machine;
use crate::{Error, Policy, Result, Rules, Verdict};

const INTERVAL: Duration = Duration::from_secs(2);
/// A file that is being written may be wrong for a moment.
const MOST_FAILURES: u32 = 3;

impl Live {
    /// Returns only if the sandbox cannot be kept beneath the ceiling, and so must be stopped.
    pub(super) async fn follow_ceiling(&self, machine: &Machine) -> Error {
        let mut failures = 0;
        loop {
            tokio::time::sleep(INTERVAL).await;
            match self.renew_ceiling(machine).await {
                Ok(()) => failures = 0,
                Err(error) if failures + 1 == MOST_FAILURES => return error,
                Err(_) => failures += 1,
            }
        }
    }

    async fn renew_ceiling(&self, machine: &Machine) -> Result<()> {
        // A ceiling that is taken away holds until the next start, as one that is loosened does.
        let Some(newest) = machine.newest_ceiling()? else { return Ok(()) };
        let mut state = self.state.lock().await;
        let earlier = state.policy.of_machine.as_ref();
        if earlier.and_then(Policy::fingerprint) == newest.fingerprint() {
            return Ok(());
        }
        if !self.has_what_is_built_in(earlier, &newest) {
            return Err(Error::Other("it takes away what only a new start can".into()));
        }
        let mut policy = state.policy.clone();
        policy.of_machine = Some(newest);
        self.sandbox.gate().replace_policy(policy.replacement()).await?;
        state.policy = policy;
        Ok(())
    }

    /// Whether the sandbox already keeps to all of a ceiling that is settled when a sandbox is built.
    fn has_what_is_built_in(&self, earlier: Option<&Rules>, newest: &Rules) -> bool {
        let Some(earlier) = earlier else { return false };
        let limits = *self.sandbox.limits();
        let traffic = |rules: &Rules| rules.network().unwrap_or_default().limits;
        limits.min(newest.limits()) == limits
            && traffic(earlier).min(traffic(newest)) == traffic(earlier)
            && newest.hidden().iter().all(|pattern| earlier.hidden().contains(pattern))
            && earlier.readable().iter().all(|path| newest.readable().contains(path))
            && !(self.sandbox.has_root() && newest.root() == Verdict::Deny)
    }
}
