//! The child's way from a bare user namespace to a confined PID 1.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use cofferdam_wire::namespaces::{Item, NamespacePlan, Node, ShellPlan};
use cofferdam_wire::root::Ids;
use cofferdam_wire::{Fault, Limit, decode};
use rustix::fs::CWD;
use rustix::process::{self, Resource, Signal};
use rustix::thread::{CapabilitySet, CpuSet};
use rustix::time::{ClockId, clock_gettime};

use super::handover::Handover;
use super::scratch::Slot;
use super::{cgroup, host_tree, identity, image, landlock, mounts, network};
use crate::error::{Context, Result, bad_frame, with_fault};
use crate::files::changes::Tracker;
use crate::files::directory::open_child;
use crate::monitor::{Area, Sources};
use crate::server::{self, ServerResources};
use crate::users::{ROOT_RIGHTS, Users};
use crate::{limits, seccomp, sys};

pub(super) fn run(
    shell: &ShellPlan,
    supervisor: Handover,
    supervisor_is_privileged: bool,
) -> Result<()> {
    isolate(shell).cannot("create namespaces").map_err(with_fault(Fault::Namespaces))?;
    // Once our memory is hidden, these files are no longer ours to open.
    let oom_score = limits::open_oom_score();
    let own = |path| sys::process::own_namespace(path).bare();
    supervisor.send(&[own(c"/proc/self/ns/user")?, own(c"/proc/self/ns/mnt")?])?;
    let has_real_ids = matches!(shell.root, Some(Ids::Range(_)));
    identity::limit_bounding_set(if has_real_ids { ROOT_RIGHTS } else { CapabilitySet::empty() })
        .cannot("limit the capability bounding set")?;

    let (Request { plan, items, received }, scratch) =
        build_file_system(shell, &supervisor, supervisor_is_privileged)?;
    // A change of identity clears this. If the supervisor died before it, sending fails.
    process::set_parent_process_death_signal(Some(Signal::KILL)).bare()?;
    supervisor.send(&[])?;
    let counters = cgroup::join(&plan, supervisor.receive()?)?;
    network::join(&plan, supervisor.receive()?.pop())?;
    drop(supervisor);
    limits::forbid_core_dumps()?;
    let cpus = limit(&plan).cannot("set resource limits")?;
    sys::process::unshare(libc::CLONE_NEWCGROUP).cannot("create a cgroup namespace")?;
    let root = image::open_for_root(shell, &items, &scratch).cannot("prepare for root inside")?;
    let users = root.as_ref().map(|(users, _)| users);
    let workspace = Workspace::find(&items, &scratch, received)?;
    identity::drop_privileges(plan.has_gateway, users)?;
    if plan.landlock {
        landlock::apply(&items, &scratch)?;
    }
    let has_overlay = matches!(workspace.tracker, Some(Tracker::Layer(_)));
    let listener = seccomp::install(seccomp::Options {
        assist_renames: has_overlay || root.is_some(),
        watch_execs: plan.watch_execs,
        follow_shells: plan.follow_shells,
        refuse_set_id: items.iter().any(writes_to_the_host),

        watch_connects: plan.watch_connects,

        has_root_on_a_single_id: matches!(users, Some(Users::SingleId(_))),
        ..Default::default()
    });
    // A process can have one listener, and an ancestor may hold it. A copied workspace needs none.
    let listener =
        if has_overlay { listener.map_err(with_fault(Fault::Layering)) } else { listener }?;

    let areas = [Some(Area::new(scratch, None)), workspace.on_host].into_iter().flatten().collect();
    let sources =
        Sources { counters, areas, threads: plan.threads, cpus, kills_all_at_once: false };
    let has_sudo = image::find(&items).is_some();
    drop(items);
    let resources = ServerResources {
        tracker: workspace.tracker,
        other_trackers: workspace.other_layers,
        sources,
        listener,
        oom_score,
        watch_execs: plan.watch_execs,
        follow_shells: plan.follow_shells,

        has_sudo,
        root,
        ..Default::default()
    };
    server::serve(resources, server::handshake()?)
}

/// The sandbox that the shell is to become.
struct Request {
    plan: NamespacePlan,
    items: Vec<Item>,
    /// Writes to a host directory are the sandbox's from this time on.
    received: Duration,
}

impl Request {
    fn receive(supervisor: &Handover) -> Result<Self> {
        let (plan, items) = decode(&supervisor.receive_bytes()?).map_err(bad_frame)?;
        let received = clock_gettime(ClockId::Realtime).try_into().unwrap_or_default();
        Ok(Self { plan, items, received })
    }
}

/// Also returns the scratch directory.
fn build_file_system(
    shell: &ShellPlan,
    supervisor: &Handover,
    supervisor_is_privileged: bool,
) -> Result<(Request, OwnedFd)> {
    // Our user and group are mapped.
    supervisor.receive()?;
    let begin = || identity::assume().and_then(|()| mounts::begin(shell));
    let open_trees = |request: &Request| {
        let opened = supervisor.receive()?;
        if supervisor_is_privileged {
            Ok(opened)
        } else {
            host_tree::open_unprivileged(shell, &request.plan, &request.items)
        }
    };
    let (scratch, request) = if shell.host_id.is_some() && !supervisor_is_privileged {
        // Only we can open the trees, and only while we are still root to their permissions.
        let request = Request::receive(supervisor)?;
        let opened = open_trees(&request)?;
        begin()?;
        (mounts::finish(shell, &request.plan, &request.items, || Ok(opened))?, request)
    } else {
        begin()?;
        let request = Request::receive(supervisor)?;
        (mounts::finish(shell, &request.plan, &request.items, || open_trees(&request))?, request)
    };
    Ok((request, open_child(scratch, c".").bare()?))
}

fn isolate(shell: &ShellPlan) -> rustix::io::Result<()> {
    // Leaves behind the supervisor's own line to the host, and the host's terminal.
    rustix::stdio::dup2_stdout(rustix::stdio::stderr())?;
    process::setsid()?;
    sys::process::unshare(libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS)?;
    rustix::system::sethostname(shell.hostname.as_bytes())
}

/// Returns the processors that the monitor must hold commands to, if that is its job.
fn limit(plan: &NamespacePlan) -> rustix::io::Result<Option<CpuSet>> {
    // A cgroup counts what it refuses, so its limit must be the one that is reached.
    let has_cgroup = plan
        .cgroups
        .iter()
        .flat_map(|group| &group.counters)
        .any(|counter| counter.0 == Limit::Processes);
    let threads = if has_cgroup { 2 * plan.threads } else { plan.threads };
    let hard = process::getrlimit(Resource::Nproc).maximum;
    limits::set(Resource::Nproc, hard.map_or(threads, |hard| hard.min(threads)))?;
    if plan.cpus.is_empty() {
        return Ok(None);
    }
    let cpus = limits::pin_to(&plan.cpus)?;
    Ok(plan.watch_cpus.then_some(cpus))
}

fn writes_to_the_host(item: &Item) -> bool {
    matches!(&item.node, Node::Tree(tree) if tree.writable && tree.overlay.is_none())
}

#[derive(Default)]
struct Workspace {
    tracker: Option<Tracker>,
    other_layers: Vec<(PathBuf, Tracker)>,
    /// This is set if writes go straight to a host directory.
    on_host: Option<Area>,
}

impl Workspace {
    fn find(items: &[Item], scratch: &OwnedFd, started: Duration) -> Result<Self> {
        let mut found = Self::default();
        for (index, item) in items.iter().enumerate() {
            let Node::Tree(tree) = &item.node else { continue };
            if !tree.writable || image::is_image(item) {
                continue;
            }
            if tree.overlay.is_some() {
                let tracker = Tracker::Layer(open_child(scratch, Slot(index).data()).bare()?);
                if tree.workspace {
                    found.tracker = Some(tracker)
                } else {
                    found.other_layers.push((item.path.as_path().into(), tracker))
                }
            } else if tree.workspace {
                let directory = open_child(CWD, item.path.as_path()).bare()?;
                found.tracker = Some(Tracker::since(started));
                found.on_host = Some(Area::new(directory, Some(started)));
            }
        }
        Ok(found)
    }
}
