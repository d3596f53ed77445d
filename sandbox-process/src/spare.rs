//! Keeps one shell ready for a backend's next sandbox.
//!
//! A spare is made before anybody has asked for it, so it knows no workspace, policy or secret. It has
//! inherited from this process and copied this host's mounts, though. If either has changed since, it is
//! dropped, and the sandbox is made as the first one was.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cofferdam_host::wire::namespaces::{Item, Node, SparePlan};
use cofferdam_runtime::{Error, Result};
use cofferdam_workspace::blocking::run_blocking;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::runtime::{self, Handle};
use tokio_util::task::AbortOnDropHandle;

use crate::etc;
use crate::layout::Layout;
use crate::shell::{Shell, ShellOptions};

/// A spare keeps the host's file systems busy, so an unused one does not stay long.
const LIFETIME: Duration = Duration::from_secs(30);
/// The shell ends by itself this much later, in case nobody drives the runtime. So it never ends just as
/// it is taken.
const GRACE: Duration = Duration::from_secs(10);

/// If the last spare had to wait this long, the next one is in no hurry.
const LONG_WAIT: Duration = Duration::from_millis(20);
/// It then starts this much later, so that it takes no processor from the new sandbox's first command.
const DELAY: Duration = Duration::from_millis(5);

/// The lines of a process's status that say who it is and what it may do.
const INHERITED: [&str; 7] = ["Pid:", "Uid:", "Gid:", "Groups:", "Cap", "NoNewPrivs:", "Seccomp"];

static SPARES_STARTED: AtomicU64 = AtomicU64::new(0);

/// The place for one spare, which the clones of a backend share. The spare ends with the last of them.
#[derive(Default)]
pub(crate) struct SpareSlot {
    has_been_used: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    spare: Option<Spare>,
    /// How long to wait before starting the next spare.
    delay: Duration,
    /// The task that makes the spare, and drops it when its time is up.
    keeper: Option<AbortOnDropHandle<()>>,
}

impl SpareSlot {
    pub(crate) fn is_filled(&self) -> bool {
        self.state.lock().spare.is_some()
    }

    /// The spare, if there is one and a new shell would be just like it.
    pub(crate) fn take(&self, uses_cgroups: bool) -> Option<Shell> {
        let mut state = self.state.lock();
        let spare = state.spare.take()?;
        let delay = if spare.started.elapsed() > LONG_WAIT { DELAY } else { Duration::ZERO };
        *state = State { spare: None, delay, keeper: None };
        drop(state);
        (spare.uses_cgroups == uses_cgroups && spare.is_fresh()).then_some(spare.shell)
    }

    /// Call this after each creation. Many backends make only one sandbox, so the first call starts nothing.
    pub(crate) fn refill(self: &Arc<Self>, uses_cgroups: bool) {
        if !self.has_been_used.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut state = self.state.lock();
        if state.keeper.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            let keeper = tokio::spawn(keep(Arc::downgrade(self), uses_cgroups, state.delay));
            state.keeper = Some(AbortOnDropHandle::new(keeper));
        }
    }
}

cofferdam_runtime::debug_shows!(SpareSlot);

async fn keep(slot: Weak<SpareSlot>, uses_cgroups: bool, delay: Duration) {
    let for_thread = slot.clone();
    // The thread fills the slot itself, since an application may not drive its runtime between sandboxes.
    let filled = run_blocking(move || {
        std::thread::sleep(delay);
        let spare = Spare::start(uses_cgroups)?;
        if let Some(slot) = for_thread.upgrade() {
            slot.state.lock().spare = Some(spare);
        }
        Ok(())
    });
    if let Err(error) = filled.await {
        return tracing::debug!(%error, "cannot start a spare");
    }
    tokio::time::sleep(LIFETIME).await;
    if let Some(slot) = slot.upgrade() {
        slot.state.lock().spare = None;
    }
}

struct Spare {
    shell: Shell,
    uses_cgroups: bool,
    started: Instant,
    /// Only this runtime is told when the supervisor has something to say.
    runtime: runtime::Id,
    inherited: String,
    /// The kernel marks this open file when anything is mounted or unmounted.
    mounts: File,
    /// The device and inode behind each of its items. An upgrade replaces files, and a mount keeps the old one.
    sources: Vec<Option<(u64, u64)>>,
}

impl Spare {
    fn start(uses_cgroups: bool) -> Result<Self> {
        let started = Instant::now();
        let path = "/proc/self/mounts";
        let mounts = File::open(path).map_err(|error| Error::io("open", path, error))?;
        let inherited = inherited();
        let plan = plan(LIFETIME + GRACE);
        let sources = sources(&plan.items);
        // A cgroup cannot be renamed, so this one never has its sandbox's id.
        let number = SPARES_STARTED.fetch_add(1, Ordering::Relaxed);
        let name = format!("cofferdam-spare{number}-{}", cofferdam_leftovers::owner());
        let shell = Shell::start(ShellOptions {
            cgroup_name: uses_cgroups.then_some(name),
            root: None,
            spare: Some(plan),
        })?;
        let runtime = Handle::current().id();
        Ok(Self { shell, uses_cgroups, started, runtime, inherited, mounts, sources })
    }

    fn is_fresh(&self) -> bool {
        let items = self.shell.plan.spare.as_ref().map_or(&[][..], |spare| &spare.items);
        self.started.elapsed() < LIFETIME
            && self.runtime == Handle::current().id()
            && !has_event(self.shell.supervisor.channel(), PollFlags::RDHUP)
            && !has_event(&self.mounts, PollFlags::PRI)
            && self.inherited == inherited()
            && self.sources == sources(items)
    }
}

/// Has a shell make the read-only mounts that every sandbox without an image has, and then wait this long.
pub(crate) fn plan(patience: Duration) -> SparePlan {
    let mut layout = Layout::new(false);
    etc::add(&mut layout, false, None);
    let mut items = layout.items();
    items.retain(|item| matches!(item.node, Node::SystemDirectory(_) | Node::SystemFile(_)));
    SparePlan { patience, cgroups: Vec::new(), items }
}

fn sources(items: &[Item]) -> Vec<Option<(u64, u64)>> {
    let identify = |item: &Item| {
        let metadata = item.path.as_path().symlink_metadata().ok()?;
        Some((metadata.dev(), metadata.ino()))
    };
    items.iter().map(identify).collect()
}

/// What a shell takes over from this process. An application that gives up a right must not get it back
/// through its spare.
fn inherited() -> String {
    let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    let status = read("status");
    let rights = status.lines().filter(|line| INHERITED.iter().any(|it| line.starts_with(it)));
    rights.collect::<String>() + &read("limits") + &read("cgroup")
}

/// A failure to ask counts as an event.
fn has_event(file: impl AsFd, event: PollFlags) -> bool {
    poll(&mut [PollFd::new(&file, event)], Some(&Timespec::default())) != Ok(0)
}
