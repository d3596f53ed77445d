//! The way in for a guest whose isolation is a container. It has no capability there, unless there
//! is root inside.

mod cgroup;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use cofferdam_wire::contained::{CPU_DIRECTORY, CPU_FILES, Contained, Findings};
use cofferdam_wire::{Event, Fault, OsBytes, VERSION};
use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use rustix::process::{self, DumpableBehavior, Resource};
use rustix::thread::{
    CpuSet, sched_getaffinity, set_keep_capabilities, set_no_new_privs, set_thread_groups,
};
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Context, Result, failure};
use crate::files::changes::Tracker;
use crate::files::directory::open_path;
use crate::files::layer::System;
use crate::landlock_tier::writable::Writable;
use crate::monitor::{Area, Sources};
use crate::namespaces::identity;
use crate::server::{self, Sealer, ServerResources};
use crate::sys::signals;
use crate::users::{ROOT_RIGHTS, Users};
use crate::{channel, limits, seccomp};

/// An engine can lose an attachment without closing our input. Until the host speaks, no lifetime runs.
pub(crate) const GREETING_TIMEOUT: Duration = Duration::from_secs(120);

/// Whatever started the guest may have leaked descriptors of the host's, which no command must inherit.
pub(crate) fn start() -> Result<()> {
    // Not every runtime allows this call, so it is made only if there is something to close. The listing
    // has the three standard descriptors, and its own.
    if std::fs::read_dir("/proc/self/fd").map_or(true, |open| open.count() > 4) {
        crate::sys::process::close_inherited().cannot("close inherited descriptors")?;
    }
    run(Findings::default(), None, None)
}

/// `known` is what has been found already, and `upper` the system layer of a machine.
pub(crate) fn run(known: Findings, sealer: Option<Sealer>, upper: Option<OwnedFd>) -> Result<()> {
    channel::write_to_standard_output();
    signals::reset_and_block();
    process::umask(Mode::WGRP | Mode::WOTH);
    channel::send_now(&Event::Hello(VERSION))?;
    channel::wait_for_input(GREETING_TIMEOUT)?;
    let (decoder, config) = server::handshake()?;
    let plan =
        config.contained.clone().ok_or_else(|| failure(Fault::Other, "the host sent no plan"))?;

    let oom_score = limits::open_oom_score();
    let root = plan.user_beside_root.map(|user| step_down(user, upper)).transpose()?;
    let (mut findings, counters) = cgroup::read(look_around(known));
    // The process that holds a pod's namespaces has our user too.
    findings.has_thread_rlimit =
        plan.has_own_user && limits::set(Resource::Nproc, plan.threads + 1).is_ok();
    let cpus = pin(&plan);
    findings.pinned = cpus.count();
    let listener = confine(&plan, &mut findings)?;
    let started = clock_gettime(ClockId::Realtime).try_into().unwrap_or_default();
    let mut areas = areas(&plan, started)?;
    if let Some(upper) = root.as_ref().and_then(|(_, system)| system.upper.as_ref()) {
        areas.push(Area::new(upper.try_clone().bare()?, None));
    }
    let cpus = findings.cpus.is_none().then_some(cpus);
    let kills_all_at_once = cgroup::kills_all_at_once();
    let resources = ServerResources {
        tracker: plan.is_direct.then(|| Tracker::since(started)),
        sources: Sources { counters, areas, threads: plan.threads, cpus, kills_all_at_once },
        listener,
        oom_score,
        watch_execs: plan.watch_execs,
        follow_shells: plan.follow_shells,
        sealer,
        socket_places: findings.confines_sockets.then(Writable::everywhere),
        has_sudo: plan.has_sudo,
        root,
        ..Default::default()
    };
    channel::send_now(&Event::Found(findings))?;
    server::serve(resources, (decoder, config))
}

/// Turns from root into the sandbox's user, and keeps what it takes to start and to watch the others.
fn step_down((uid, gid): (u32, u32), upper: Option<OwnedFd>) -> Result<(Users, System)> {
    identity::limit_bounding_set(ROOT_RIGHTS)
        .and_then(|()| set_thread_groups(&[]))
        .and_then(|()| set_keep_capabilities(true))
        .cannot("prepare for root inside")?;
    identity::become_user_and_group(uid, gid)?;
    identity::drop_privileges(false, Some(&Users::RealIds))?;
    let root = open_path("/".as_ref()).bare()?;
    Ok((Users::RealIds, System { root, upper, has_real_ids: true }))
}

fn look_around(known: Findings) -> Findings {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    let field = |key: &str| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
    let set =
        |key| field(key).and_then(|bits| u64::from_str_radix(bits, 16).ok()).unwrap_or(u64::MAX);
    let ipv4 = read("/proc/net/route");
    let ipv6 = read("/proc/net/ipv6_route");
    let ipv4 = ipv4.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let interfaces = ipv4.chain(ipv6.lines().filter_map(|line| line.split_whitespace().last()));
    let label =
        ["/proc/self/attr/apparmor/current", "/proc/self/attr/current"].into_iter().map(read);
    let mut label = label.map(|label| label.trim_matches(['\n', '\0']).to_owned());
    Findings {
        uid: process::geteuid().as_raw(),
        capabilities: set("CapPrm:") | set("CapBnd:"),
        is_init: process::getpid().is_init(),
        has_read_only_root: statvfs("/")
            .is_ok_and(|root| root.f_flag.contains(StatVfsMountFlags::RDONLY))
            || read("/proc/self/mounts").lines().any(|line| {
                line.split(' ').nth(1) == Some("/") && line.split([' ', ',']).nth(3) == Some("ro")
            }),
        interfaces: interfaces.filter(|name| *name != "lo").map(Into::into).collect(),
        has_engine_filter: field("Seccomp:") == Some("2"),
        security_label: label.find(|label| !["", "unconfined", "kernel"].contains(&&**label)),
        ..known
    }
}

/// Pins the guest to as many processors as the limit, so that programs size their pools to it.
fn pin(plan: &Contained) -> CpuSet {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let all: Vec<_> =
        (0..CpuSet::MAX_CPU as u32).filter(|&cpu| allowed.is_set(cpu as usize)).collect();
    let count = all.len().min(plan.cpus.0 as usize);
    let spread = plan.cpus.1 as usize % all.len().max(1);
    let mut list: Vec<u32> = all.iter().copied().cycle().skip(spread).take(count).collect();
    list.sort_unstable();
    let Ok(chosen) = limits::pin_to(&list) else { return allowed };
    let online = list.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let possible = format!("0-{}", all.last().unwrap_or(&0));
    for ((name, _), content) in CPU_FILES.into_iter().zip([online.clone(), online, possible]) {
        // Not every runtime makes this directory writable.
        std::fs::write(Path::new(CPU_DIRECTORY).join(name), content + "\n").ok();
    }
    chosen
}

fn confine(
    plan: &Contained,
    findings: &mut Findings,
) -> Result<Option<crate::sys::seccomp::Listener>> {
    limits::forbid_core_dumps()?;
    set_no_new_privs(true).cannot("set no_new_privs")?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .cannot("hide the guest's memory")?;
    let options = seccomp::Options {
        refuse_set_id: plan.is_direct,
        watch_execs: plan.watch_execs,
        follow_shells: plan.follow_shells,
        watch_connects: plan.watch_connects,
        keep_inspectable: true,
        ..Default::default()
    };
    let is_policy_enforced = findings.probe.is_some_and(|(_, has_answered)| !has_answered);
    if plan.may_confine_sockets && is_policy_enforced && findings.reaches_node {
        // If this fails, the host learns that commands can reach the node.
        if let Ok(listener) =
            seccomp::install(seccomp::Options { confine_sockets: true, ..options })
        {
            findings.confines_sockets = true;
            return Ok(listener);
        }
    }
    match seccomp::install(options) {
        Err(error) if options.notifies() => Err(failure(Fault::Watching, error.message)),
        installed => Ok(installed.unwrap_or_else(|error| {
            findings.filter_error = Some(error.message);
            None
        })),
    }
}

fn areas(plan: &Contained, started: Duration) -> Result<Vec<Area>> {
    let open = |path: &OsBytes, since| {
        open_path(path.as_path()).map(|directory| Area::new(directory, since).within_its_mount())
    };
    let scratch =
        plan.scratch.iter().map(|path| open(path, None).cannot(format_args!("open {path:?}")));
    // Commands cannot write in one that we cannot even open.
    scratch
        .chain(plan.shared.iter().filter_map(|path| open(path, Some(started)).ok().map(Ok)))
        .collect()
}
