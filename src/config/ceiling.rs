//! Keeps a running sandbox beneath the machine's ceiling when that changes.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;

use super::Machine;
use crate::network::Network;
use crate::{Action, Decision, Error, Narrowed, Policy, Result, Rules, Sandbox, Verdict};

const INTERVAL: Duration = Duration::from_secs(2);
/// A file that is being written may be wrong for a moment.
const MOST_FAILURES: u32 = 3;

/// The machine's ceiling as it was first read, beneath the one that it has been changed to since. So what is
/// tightened holds at once, and what is loosened from the next start on. Clones share the newer one.
#[derive(Debug, Clone)]
pub(super) struct MachineCeiling {
    first: Rules,
    newer: Arc<RwLock<Option<Rules>>>,
}

impl MachineCeiling {
    pub(super) fn new(first: Rules) -> Self {
        Self { first, newer: Arc::default() }
    }

    pub(super) fn first_fingerprint(&self) -> Option<String> {
        self.first.fingerprint()
    }

    fn ask<T>(&self, question: impl FnOnce(&dyn Policy) -> T) -> T {
        match self.newer.read().clone() {
            Some(newer) => question(&Narrowed::new(newer, self.first.clone())),
            None => question(&self.first),
        }
    }

    /// Whether a sandbox already keeps to all of a newer ceiling that is settled when a sandbox is built.
    fn is_built_for(&self, newer: &Rules, sandbox: &dyn Sandbox) -> bool {
        let first = &self.first;
        let limits = *sandbox.limits();
        let traffic = |rules: &Rules| rules.network().unwrap_or_default().limits;
        limits.min(newer.limits()) == limits
            && traffic(first).min(traffic(newer)) == traffic(first)
            && newer.hidden().iter().all(|pattern| first.hidden().contains(pattern))
            && first.readable().iter().all(|path| newer.readable().contains(path))
            && !(sandbox.has_root() && newer.root() == Verdict::Deny)
    }
}

impl Policy for MachineCeiling {
    fn decide(&self, action: &Action) -> Decision {
        self.ask(|rules| rules.decide(action))
    }

    fn base(&self) -> Option<&dyn Policy> {
        Some(&self.first)
    }

    fn network(&self) -> Option<Network> {
        self.ask(|rules| rules.network())
    }

    fn apply_rules(&self) -> Option<Vec<String>> {
        self.ask(|rules| rules.apply_rules())
    }

    fn fingerprint(&self) -> Option<String> {
        self.ask(|rules| rules.fingerprint())
    }
}

impl Machine {
    /// From now on, keeps a sandbox that was made under this value beneath the ceiling as the file has it.
    /// Where that takes a new start, the sandbox is stopped, and `note` hears why. Call it within a runtime.
    pub fn follow(&self, sandbox: &Arc<dyn Sandbox>, note: impl FnOnce(String) + Send + 'static) {
        let Some(file) = self.file.clone() else { return };
        let mut follower = Follower {
            seen: self.rules.as_ref().and_then(MachineCeiling::first_fingerprint),
            ceiling: self.rules.clone(),
            sandbox: Arc::downgrade(sandbox),
        };
        tokio::spawn(async move {
            let Some((sandbox, error)) = follower.until_it_cannot(&file).await else { return };
            note(format!(
                "the sandbox is stopped, because this machine's ceiling has changed: {error}"
            ));
            // Whoever destroys the sandbox learns what has kept it from stopping.
            sandbox.stop().await.ok();
        });
    }
}

struct Follower {
    ceiling: Option<MachineCeiling>,
    /// The fingerprint of the ceiling that the sandbox has last been put beneath.
    seen: Option<String>,
    sandbox: Weak<dyn Sandbox>,
}

impl Follower {
    /// Returns `None` once the sandbox has ended.
    async fn until_it_cannot(&mut self, file: &Path) -> Option<(Arc<dyn Sandbox>, Error)> {
        let mut failures = 0;
        loop {
            tokio::time::sleep(INTERVAL).await;
            let sandbox = self.sandbox.upgrade().filter(|sandbox| sandbox.ending().is_none())?;
            match self.renew(file, &*sandbox).await {
                Ok(()) => failures = 0,
                Err(error) if failures + 1 == MOST_FAILURES => return Some((sandbox, error)),
                Err(_) => failures += 1,
            }
        }
    }

    async fn renew(&mut self, file: &Path, sandbox: &dyn Sandbox) -> Result<()> {
        let Some(MachineCeiling { first: newest, .. }) = Machine::from_file(file)?.rules else {
            return Ok(());
        };
        let fingerprint = newest.fingerprint();
        if fingerprint == self.seen {
            return Ok(());
        }
        let Some(ceiling) =
            self.ceiling.as_ref().filter(|ceiling| ceiling.is_built_for(&newest, sandbox))
        else {
            return Err(Error::Other("it takes away what only a new start can".into()));
        };
        *ceiling.newer.write() = Some(newest);
        sandbox.gate().reconsider().await?;
        self.seen = fingerprint;
        Ok(())
    }
}
