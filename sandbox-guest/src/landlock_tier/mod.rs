//! Isolation with no namespace. The guest is not PID 1 here, so tags tell which processes are the sandbox's.

pub(crate) mod attributes;
pub(crate) mod rules;
pub(crate) mod targets;
pub(crate) mod terminals;
pub(crate) mod writable;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, chown, symlink};

use cofferdam_wire::landlock_tier::{LandlockPlan, tags};
use cofferdam_wire::namespaces::{Item, Node};
use rustix::fs::CWD;
use rustix::process::{self, DumpableBehavior, Resource, Signal};
use rustix::thread;

use crate::child::Child;
use crate::error::{Context, Result};
use crate::files::directory::open_path;
use crate::files::remove::remove_tree;
use crate::kept::{self, KeptDirectory};
use crate::monitor::{self, Area, Sources};
use crate::namespaces::identity;
use crate::server::{self, Sealer, ServerResources};
use crate::sys::process::Children;
use crate::{channel, limits, seccomp, sys};

/// The supervisor. Whatever the guest leaves falls to it.
pub(crate) fn supervise() -> Result<()> {
    let plan: LandlockPlan = channel::greet()?;
    // Without this range of tags, killing everything would kill the host's processes.
    let top = *tags(plan.sandbox).end();
    monitor::own_only_tags_below(top);
    let scratch = plan.scratch.as_path();
    DirBuilder::new()
        .mode(0o700)
        .create(scratch)
        .cannot(format_args!("create {}", scratch.display()))?;

    let mut kept = Vec::new();
    let result = prepare(&plan, top).and_then(|()| {
        for (path, keep) in &plan.keep {
            let marked = KeptDirectory::mark(path.as_path().into(), keep.clone());
            kept.push(marked.cannot("mark the workspace as kept")?);
        }
        let Some(guest) = sys::process::fork().bare()? else {
            // Exiting runs no destructors: clearing away is the supervisor's job.
            std::process::exit(serve(&plan).map_err(channel::report_fatal).is_err().into())
        };
        Child(guest).wait_for_the_end()
    });
    loop {
        monitor::signal_everything(libc::SIGKILL);
        match sys::process::peek_children() {
            Children::None => break,
            Children::Ended(pid) => _ = sys::process::reap(pid),
            Children::Running => std::thread::sleep(std::time::Duration::from_millis(1)),
        }
    }
    if kept::secure_all(scratch, &kept) || remove_tree(CWD, scratch).is_ok() {
        // If the host is gone, nobody waits for this byte.
        rustix::io::write(rustix::stdio::stdout(), &[0]).ok();
    }
    result
}

fn prepare(plan: &LandlockPlan, top: u64) -> Result<()> {
    if let Some(id) = plan.host_id {
        chown(plan.scratch.as_path(), Some(id), Some(id))
            .cannot("give the scratch directory away")?;
        thread::set_thread_groups(&[]).cannot("drop root's groups")?;
        identity::limit_bounding_set(rustix::thread::CapabilitySet::empty())
            .cannot("empty the capability bounding set")?;
        identity::become_user(id)?;
    }
    thread::clear_ambient_capability_set().bare()?;
    let none = thread::CapabilitySet::empty();
    thread::set_capabilities(
        None,
        thread::CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
    .cannot("drop capabilities")?;
    process::set_child_subreaper(Some(process::getpid())).bare()?;

    limits::set(*sys::exempt::TAG, top)
        .cannot("tag commands; raise the limit on file locks (ulimit -x)")?;

    let place = |Item { path, node }: &Item| {
        fs::create_dir_all(path.as_path().parent().unwrap_or(path.as_path()))?;
        match node {
            Node::File(content) => fs::write(path.as_path(), content),
            Node::Symlink(target) => symlink(target.as_path(), path.as_path()),
            _ => fs::create_dir_all(path.as_path()),
        }
    };
    plan.content.iter().try_for_each(place).cannot("fill the scratch directory")
}

fn serve(plan: &LandlockPlan) -> Result<()> {
    rustix::stdio::dup2_stdout(rustix::stdio::stderr()).bare()?;
    process::setsid().bare()?;
    process::set_parent_process_death_signal(Some(Signal::KILL)).bare()?;
    process::set_child_subreaper(Some(process::getpid())).bare()?;
    process::set_dumpable_behavior(DumpableBehavior::Dumpable).bare()?;
    let oom_score = limits::open_oom_score();
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .cannot("hide the guest's memory")?;

    let cpus = Some(limits::pin_to(&plan.cpus).bare()?);
    // The kernel counts all of the user's threads, so this only stops a runaway between two samples.
    let everybodys = monitor::read_small("/proc/loadavg")
        .and_then(|text| text.split(['/', ' ']).nth(4)?.parse::<u64>().ok());
    // This is only a backstop, since the monitor counts threads too.
    limits::set(Resource::Nproc, 2 * (everybodys.unwrap_or(0) + plan.threads)).ok();
    limits::forbid_core_dumps()?;
    thread::set_no_new_privs(true).cannot("set no_new_privs")?;

    let rules = rules::Rules::restrict_the_guest(plan)?;
    let options = seccomp::Options {
        watch_execs: plan.watch_execs,
        follow_shells: plan.follow_shells,
        keep_inspectable: true,
        refuse_set_id: true,
        has_no_namespaces: true,
        confine_sockets: true,
        ..Default::default()
    };
    let mut areas = Vec::new();
    for directory in &plan.counted {
        areas.push(Area::new(open_path(directory.as_path()).bare()?, None));
    }
    let resources = ServerResources {
        sources: Sources { areas, threads: plan.threads, cpus, ..Default::default() },
        listener: seccomp::install(options)?,
        oom_score,
        watch_execs: plan.watch_execs,
        follow_shells: plan.follow_shells,
        sealer: plan.has_read_only_copies.then(|| Sealer::Landlock(rules.clone())),
        socket_places: Some(rules.writable.clone()),
        rules: Some(rules),
        ..Default::default()
    };
    server::serve(resources, server::handshake()?)
}
