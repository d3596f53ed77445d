//! Sandboxes that are made before they are needed.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::gate::Governed;
use crate::{Error, Identity, Result, Sandbox, SandboxBuilder};

const MOST_SANDBOXES: usize = 1024;
/// After this, a waiting sandbox is replaced, so that its view of the workspace is never older.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Keeps sandboxes ready, on any backend, and refills itself in the background.
///
/// Each is handed out once, and never comes back. Its workspace is as it was when it was made, at
/// most five minutes before. Dropping the pool ends those that wait.
pub struct Pool {
    shared: Arc<PoolState>,
    supervisors: JoinSet<()>,
}

struct PoolState {
    builder: SandboxBuilder,
    slots: Vec<Slot>,
    waiting: AtomicUsize,
    filled: Notify,
}

#[derive(Default)]
struct Slot {
    sandbox: Mutex<Option<Governed>>,
    emptied: Notify,
}

impl Pool {
    /// Starts making `size` sandboxes, from 1 to 1,024. It needs a Tokio runtime.
    pub fn new(builder: SandboxBuilder, size: usize) -> Result<Self> {
        if !(1..=MOST_SANDBOXES).contains(&size) {
            return Err(Error::invalid(
                "pool size",
                format!("{size} is not between 1 and {MOST_SANDBOXES}"),
            ));
        }
        let runtime = tokio::runtime::Handle::try_current().map_err(Error::other)?;
        let slots = std::iter::repeat_with(Slot::default).take(size).collect();
        let shared =
            Arc::new(PoolState { builder, slots, waiting: 0.into(), filled: Notify::new() });
        let mut supervisors = JoinSet::new();
        for index in 0..size {
            supervisors.spawn_on(keep_filled(shared.clone(), index), &runtime);
        }
        Ok(Self { shared, supervisors })
    }

    /// How many are ready now.
    pub fn ready(&self) -> usize {
        self.shared.waiting.load(Relaxed)
    }

    /// A sandbox for this task, with its whole lifetime before it. If none is ready, one is made,
    /// so this is also where an error in making them shows.
    pub async fn take(&self, task: impl Into<String>) -> Result<Box<dyn Sandbox>> {
        let task = task.into();
        Identity::new("check", &task)?;
        if let Some(sandbox) = self.take_ready(&task).await {
            return Ok(sandbox);
        }
        // Under a capacity, the pool's own refill may hold the room that this sandbox waits for.
        let builder = self.shared.builder.clone().task(&task);
        let has_room = AtomicBool::new(false);
        let mut creating = pin!(builder.create_after(|| has_room.store(true, Relaxed)));
        loop {
            let filled = self.shared.filled.notified();
            if self.ready() == 0 || has_room.load(Relaxed) {
                tokio::select! {
                    biased;
                    created = &mut creating => return Ok(created?.hand_over()),
                    () = filled => {}
                }
            }
            if !has_room.load(Relaxed)
                && let Some(sandbox) = self.take_ready(&task).await
            {
                return Ok(sandbox);
            }
        }
    }

    async fn take_ready(&self, task: &str) -> Option<Box<dyn Sandbox>> {
        for slot in &self.shared.slots {
            let Some(sandbox) = self.shared.empty(slot).await else { continue };
            slot.emptied.notify_one();
            // A sandbox that has died meanwhile is passed over.
            if sandbox.assign(task).await.is_ok() {
                return Some(sandbox.hand_over());
            }
        }
        None
    }

    /// Ends the sandboxes that wait, and returns when they are gone.
    pub async fn close(mut self) -> Result<()> {
        self.supervisors.shutdown().await;
        let mut ending = JoinSet::new();
        for slot in &self.shared.slots {
            if let Some(sandbox) = self.shared.empty(slot).await {
                ending.spawn(async move { sandbox.destroy().await.map(drop) });
            }
        }
        ending.join_all().await.into_iter().collect()
    }
}

impl PoolState {
    async fn empty(&self, slot: &Slot) -> Option<Governed> {
        slot.sandbox.lock().await.take().inspect(|_| _ = self.waiting.fetch_sub(1, Relaxed))
    }
}

async fn keep_filled(shared: Arc<PoolState>, index: usize) {
    let slot = &shared.slots[index];
    let mut pause = FIRST_PAUSE;
    loop {
        let sandbox = match shared.builder.create_governed().await {
            Ok(sandbox) => sandbox,
            Err(error) => {
                tracing::warn!(%error, "cannot fill the pool");
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
                continue;
            }
        };
        pause = FIRST_PAUSE;
        let lifetime = (&sandbox as &dyn Sandbox).limits().lifetime().unwrap_or(Duration::MAX);
        let stale = Instant::now() + (lifetime / 2).clamp(FIRST_PAUSE, LONGEST_WAIT);
        {
            let mut empty = slot.sandbox.lock().await;
            shared.waiting.fetch_add(1, Relaxed);
            *empty = Some(sandbox);
        }
        shared.filled.notify_waiters();
        // A notice may be left over from the sandbox before.
        while slot.sandbox.lock().await.is_some() && Instant::now() < stale {
            // The slot is refilled whether its sandbox was taken or has gone stale.
            tokio::time::timeout_at(stale, slot.emptied.notified()).await.ok();
        }
        if let Some(old) = shared.empty(slot).await {
            // Nobody has used this sandbox, so a failure to end it loses nothing.
            old.destroy().await.ok();
        }
    }
}

cofferdam_core::debug_shows!(Pool, ready());
