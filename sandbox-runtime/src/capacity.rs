//! A cap that many sandboxes share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Queue, watch};

use crate::{ByteSize, Error, Limits, Result};

/// A cap on the number of sandboxes, and on the sums of their CPU and memory limits.
///
/// Give clones of it to [`SandboxBuilder::capacity`](crate::SandboxBuilder::capacity), and `create`
/// waits for room. Agents take turns, and each one's sandboxes come in the order asked for, so neither
/// a large sandbox nor a quiet agent is starved. Room is given back on destroy or drop.
#[derive(Debug, Clone)]
pub struct Capacity {
    most: Amount,
    shared: Arc<CapacityState>,
}

#[derive(Debug, Default)]
struct CapacityState {
    used: watch::Sender<Amount>,
    /// Holds at most one request of each agent.
    front: Queue<()>,
    by_agent: Mutex<HashMap<String, Weak<Queue<()>>>>,
}

/// Sandboxes, thousandths of a CPU, and bytes. Wide enough that no sum overflows.
type Amount = [u128; 3];

/// One sandbox's part of the capacity.
pub(crate) struct Reservation {
    amount: Amount,
    shared: Arc<CapacityState>,
}

impl Capacity {
    /// Room for this many sandboxes, of any size.
    pub fn new(sandboxes: u32) -> Self {
        Self { most: [sandboxes.into(), u128::MAX, u128::MAX], shared: Arc::default() }
    }

    /// Caps the sum of their CPU limits.
    #[must_use]
    pub fn with_cpus(mut self, cpus: f64) -> Self {
        self.most[1] = thousandths(cpus);
        self
    }

    /// Caps the sum of their memory limits.
    #[must_use]
    pub fn with_memory(mut self, memory: ByteSize) -> Self {
        self.most[2] = memory.as_u64().into();
        self
    }

    /// How many sandboxes hold room now.
    pub fn in_use(&self) -> u32 {
        self.shared.used.borrow()[0] as u32
    }

    pub(crate) async fn reserve(&self, agent: &str, limits: &Limits) -> Result<Reservation> {
        let amount = [1, thousandths(limits.cpus()), limits.memory().as_u64().into()];
        let lacking =
            |used: &Amount| (0..3).find(|&kind| used[kind] + amount[kind] > self.most[kind]);
        if let Some(kind) = lacking(&Amount::default()) {
            let what = ["sandboxes", "CPUs", "memory"][kind];
            let reason = format!(
                "its cap on {what} is too low for even one such sandbox; raise it, or lower the limits"
            );
            return Err(Error::invalid("capacity", reason));
        }
        let own = self.queue_of(agent);
        let _first_of_agent = own.lock().await;
        let _first_of_all = self.shared.front.lock().await;
        // The sender lives in `self`, so this cannot fail.
        self.shared.used.subscribe().wait_for(|used| lacking(used).is_none()).await.ok();
        self.shared.used.send_modify(|used| {
            for kind in 0..3 {
                used[kind] += amount[kind];
            }
        });
        Ok(Reservation { amount, shared: self.shared.clone() })
    }

    fn queue_of(&self, agent: &str) -> Arc<Queue<()>> {
        let mut queues = self.shared.by_agent.lock();
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(agent).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(agent.into(), Arc::downgrade(&queue));
        queue
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shared.used.send_modify(|used| {
            for (used, own) in used.iter_mut().zip(self.amount) {
                *used -= own;
            }
        });
    }
}

fn thousandths(cpus: f64) -> u128 {
    ((cpus * 1000.0).round() as u64).into()
}
