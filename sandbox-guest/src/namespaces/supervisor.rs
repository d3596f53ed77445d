//! The process that stays outside. It owns all that must be cleared away, so that nothing is left
//! even if the host is killed.

use std::os::fd::AsFd;

use cofferdam_wire::namespaces::{Item, NamespacePlan};
use cofferdam_wire::{Event, Fault, VERSION, decode};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{Pid, umask};
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use super::cgroup::Cgroups;
use super::handover::{self, Handover};
use super::scratch::Scratch;
use super::{enter, host_tree, identity, network};
use crate::channel;
use crate::child::Child;
use crate::error::{Context, Result, bad_frame, with_fault};
use crate::sys::{process, signals};

pub(crate) fn supervise() -> Result<()> {
    process::close_inherited().cannot("close inherited descriptors (Linux 5.14 is needed)")?;
    signals::reset_and_block();
    umask(Mode::WGRP | Mode::WOTH);
    let started = clock_gettime(ClockId::Realtime).try_into().unwrap_or_default();
    channel::send_now(&Event::Hello(VERSION))?;
    let plan: NamespacePlan = decode(&channel::read_part()?).map_err(bad_frame)?;

    let (ours, theirs) = handover::pair()?;
    let mut scratch = Scratch::new(&plan);
    let mut cgroups = Cgroups::default();
    let unified = cgroups.create_unified(&plan)?;
    identity::prepare(&plan)?;
    let is_privileged = host_tree::is_privileged()?;
    let forked = process::fork_isolated(unified.as_ref().map(AsFd::as_fd))
        .cannot("create a user namespace")
        .map_err(with_fault(Fault::Namespaces))?;
    let Some(pid) = forked else {
        drop((ours, unified));
        let result =
            enter::run(&plan, theirs, is_privileged, started).map_err(channel::report_fatal);
        // Exiting runs no destructors: clearing away is the supervisor's job.
        std::process::exit(result.is_err().into());
    };
    // Dropped before the others: once PID 1 has been reaped, every process inside is gone.
    let guest = Child(pid);
    drop(theirs);
    start_elsewhere(pid);

    identity::map(&plan, pid)?;
    ours.send(&[])?;
    scratch.create_root(&plan)?;
    let cgroup_files = cgroups.create_rest(&plan)?;
    supply_file_system(&plan, &ours, &mut scratch, is_privileged)?;
    ours.send(&cgroup_files)?;
    // While we hold its mount namespace, nobody waits for the kernel to take that apart.
    let namespaces = ours.receive()?;
    ours.send(&[network::create(&plan, namespaces.first().ok_or(Errno::BADF).bare()?)?])?;
    guest.wait_for_the_end()?;

    drop(guest);
    if cgroups.remove() & scratch.remove() {
        // If the host is gone, nobody waits for this byte.
        rustix::io::write(rustix::stdio::stdout(), &[0]).ok();
    }
    Ok(())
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

fn supply_file_system(
    plan: &NamespacePlan,
    child: &Handover,
    scratch: &mut Scratch,
    is_privileged: bool,
) -> Result<()> {
    let encoded = channel::read_part()?;
    child.send_bytes(&encoded)?;
    let items: Vec<Item> = decode(&encoded).map_err(bad_frame)?;
    scratch.fill(plan, &items)?;
    child.send(&if is_privileged { host_tree::open_all(plan, &items)? } else { Vec::new() })
}
