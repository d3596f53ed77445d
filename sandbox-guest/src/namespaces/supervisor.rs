//! The process that stays outside. It owns all that must be cleared away, so that nothing is left
//! even if the host is killed.

use std::os::fd::{AsFd, OwnedFd};

use cofferdam_wire::namespaces::{Item, NamespacePlan, ShellPlan};
use cofferdam_wire::{Fault, decode};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::cgroup::Cgroups;
use super::handover::{self, Handover};
use super::host_tree::OwnerMap;
use super::scratch::Scratch;
use super::{enter, host_tree, identity, network};
use crate::channel;
use crate::child::Child;
use crate::error::{Context, Result, bad_frame, with_fault};
use crate::sys::process;

pub(crate) fn supervise() -> Result<()> {
    let shell: ShellPlan = channel::greet()?;

    let (ours, theirs) = handover::pair()?;
    // It is declared this early to be dropped last.
    let mut scratch;
    let mut cgroups = Cgroups::default();
    let unified = cgroups.create_unified(&shell)?;
    identity::prepare(&shell)?;
    let is_privileged = host_tree::is_privileged()?;
    let forked = process::fork_isolated(unified.as_ref().map(AsFd::as_fd))
        .cannot("create a user namespace")
        .map_err(with_fault(Fault::Namespaces))?;
    let Some(pid) = forked else {
        drop((ours, unified));
        let result = enter::run(&shell, theirs, is_privileged).map_err(channel::report_fatal);
        // Exiting runs no destructors: clearing away is the supervisor's job.
        std::process::exit(result.is_err().into());
    };
    // Dropped before the others: once PID 1 has been reaped, every process inside is gone.
    let guest = Child(pid);
    drop(theirs);
    start_elsewhere(pid);
    identity::map(&shell, pid)?;
    ours.send(&[])?;

    let mut made_ahead = None;
    let mut owner_map = None;
    if let Some(spare) = &shell.spare {
        cgroups.create_ahead(spare)?;
        // Root's workspaces are mostly root's own. If this fails, it does so again when it is needed.
        owner_map = shell.host_id.and_then(|host_id| OwnerMap::new((0, 0), host_id).ok());
        made_ahead = Some(Namespaces::complete(&shell, &ours)?);
        if !guest.wait_for_input(spare.patience)? {
            return Ok(());
        }
    }

    let encoded_plan = channel::read_part()?;
    let plan: NamespacePlan = decode(&encoded_plan).map_err(bad_frame)?;
    scratch = Scratch::new(&shell, &plan);
    scratch.create_root()?;
    let cgroup_files = cgroups.configure(&plan)?;
    let items = forward_plan(encoded_plan, &ours)?;
    scratch.fill(&items)?;
    let trees = if is_privileged {
        host_tree::open_all(&shell, &plan, &items, owner_map)?
    } else {
        Vec::new()
    };
    ours.send(&trees)?;
    drop((trees, items));
    ours.send(&cgroup_files)?;
    let namespaces = made_ahead.map_or_else(|| Namespaces::complete(&shell, &ours), Ok)?;
    ours.send(std::slice::from_ref(&namespaces.network))?;
    guest.wait_for_the_end()?;

    drop(guest);
    let is_deferred = plan.set_aside_as.is_some_and(|path| scratch.set_aside(path.as_path()));
    if is_deferred {
        report_the_end();
    }
    let is_all_gone = cgroups.remove() & scratch.remove();
    if is_all_gone && !is_deferred {
        report_the_end();
    }
    Ok(())
}

/// While the supervisor holds these, nobody waits for the kernel to take them apart.
struct Namespaces {
    _of_the_child: Vec<OwnedFd>,
    network: OwnedFd,
}

impl Namespaces {
    /// Takes those that the child has made, and adds the network's.
    fn complete(shell: &ShellPlan, child: &Handover) -> Result<Self> {
        let of_the_child = child.receive()?;
        let users = of_the_child.first().ok_or(Errno::BADF).bare()?;
        Ok(Self { network: network::create(shell, users)?, _of_the_child: of_the_child })
    }
}

fn report_the_end() {
    // If the host is gone, nobody waits for this byte.
    rustix::io::write(rustix::stdio::stdout(), &[0]).ok();
}

/// The scheduler often queues a child behind its parent, though another processor is idle.
fn start_elsewhere(child: i32) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(sched_getcpu());
    for cpus in [others, allowed] {
        // This only speeds the start up.
        sched_setaffinity(Pid::from_raw(child), &cpus).ok();
    }
}

/// Reads the items, and gives the child the plan and the items as one pair.
fn forward_plan(mut encoded_plan: Vec<u8>, child: &Handover) -> Result<Vec<Item>> {
    let encoded_items = channel::read_part()?;
    encoded_plan.extend(&encoded_items);
    child.send_bytes(&encoded_plan)?;
    decode(&encoded_items).map_err(bad_frame)
}
