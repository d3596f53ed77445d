//! Version 2: our own group if it is delegated to us, or else a scope from systemd.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cofferdam_host::wire::namespaces::Cgroup;
use cofferdam_host::wire::{Limit, OsBytes};
use cofferdam_runtime::Limits;

use super::{CONTROLLERS, Cgroups, PERIOD_MICROS, directory, has_swap, is_writable, systemd};

/// A group cannot both hold processes and limit its children, so its processes move in here.
const LEAF: &str = "cofferdam-host";

/// A group that can have children with limits, and the name of the child.
pub(crate) struct Location {
    parent: PathBuf,
    name: String,
    /// How we came by it, for the report of enforcement.
    place: &'static str,
    enabled: Vec<&'static str>,
}

impl Location {
    pub(super) fn group(&self) -> PathBuf {
        self.parent.join(&self.name)
    }

    /// The error says why there is no cgroup.
    pub(super) fn find(name: &str, supervisor: u32) -> Result<Self, String> {
        let mut own = group_of("self").ok_or("no cgroup file system is mounted")?;
        if own.ends_with(LEAF) {
            own.pop();
        }
        let (parent, place) = if is_delegated(&own) {
            (own, "cgroup v2, delegated")
        } else {
            let unit = format!("{name}.scope");
            let has_arrived =
                || group_of(&supervisor.to_string()).filter(|group| group.ends_with(&unit));
            let scope = systemd::start_scope(&unit, supervisor, has_arrived);
            (
                scope.map_err(|error| {
                    format!("ours is not delegated, and systemd gave no scope: {error}")
                })?,
                "cgroup v2, systemd scope",
            )
        };
        let enabled = enable(&parent).map_err(|error| {
            format!("cannot enable controllers in {}: {error}", parent.display())
        })?;
        Ok(Self { parent, name: name.into(), place, enabled })
    }
}

pub(super) fn plan(location: &Location, limits: &Limits) -> Cgroups {
    let mut cgroups = Cgroups::none("its controller is not delegated to us");
    let mut group = Cgroup {
        path: OsBytes::new(location.group()),
        unified: true,
        settings: Vec::new(),
        counters: Vec::new(),
    };
    for &controller in &location.enabled {
        let mut set =
            |file: &str, value: u64| group.settings.push((file.into(), value.to_string()));
        match controller {
            "memory" => {
                let counts_swap = counts_swap(&location.parent);
                if !counts_swap && has_swap() {
                    cgroups.lack = "the kernel does not account for swap".into();
                    continue;
                }
                set("memory.max", limits.memory().as_u64());
                if counts_swap {
                    set("memory.swap.max", 0);
                }
                group.counters.push((Limit::Memory, "memory.events".into(), "oom_kill".into()));
            }
            "cpu" => set("cpu.max", (limits.cpus() * PERIOD_MICROS) as u64),
            _ => {
                set("pids.max", limits.threads());
                group.counters.push((Limit::Processes, "pids.events".into(), "max".into()));
            }
        }
        cgroups.controllers.push((controller, location.place));
    }
    cgroups.groups.push(group);
    cgroups
}

fn group_of(process: &str) -> Option<PathBuf> {
    let group = directory(&fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?, "")?;
    group.join("cgroup.controllers").exists().then_some(group)
}

/// The root group has no memory files of its own, so a child has to tell.
fn counts_swap(parent: &Path) -> bool {
    let children = fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
    [parent.to_owned()]
        .into_iter()
        .chain(children)
        .any(|group| group.join("memory.swap.max").exists())
}

/// systemd undoes changes in groups that it has not delegated, even if they are writable.
fn is_delegated(group: &Path) -> bool {
    let is_marked = |mark| rustix::fs::getxattr(group, mark, &mut [0; 8]).is_ok();
    is_writable(&group.join("cgroup.subtree_control"))
        && (is_marked("user.delegate") || is_marked("trusted.delegate") || !systemd::is_running())
}

/// Returns the controllers that children of this group will have.
fn enable(parent: &Path) -> io::Result<Vec<&'static str>> {
    let listed = |file| -> io::Result<Vec<_>> {
        let names = fs::read_to_string(parent.join(file))?;
        Ok(CONTROLLERS
            .into_iter()
            .filter(|wanted| names.split_whitespace().any(|name| name == *wanted))
            .collect())
    };
    let available = listed("cgroup.controllers")?;
    if listed("cgroup.subtree_control")? == available {
        return Ok(available);
    }
    let request = available.iter().map(|name| format!("+{name} ")).collect::<String>();
    // Only the root group, which has no type, may keep its processes.
    let must_empty = parent.join("cgroup.type").exists();
    for _ in 0..20 {
        if must_empty {
            move_to_leaf(parent)?;
        }
        match fs::write(parent.join("cgroup.subtree_control"), &request) {
            // A process has forked meanwhile.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            other => return other.map(|()| available),
        }
    }
    Err(ErrorKind::ResourceBusy.into())
}

fn move_to_leaf(parent: &Path) -> io::Result<()> {
    fs::create_dir_all(parent.join(LEAF))?;
    for pid in fs::read_to_string(parent.join("cgroup.procs"))?.lines() {
        match fs::write(parent.join(LEAF).join("cgroup.procs"), pid) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            other => other?,
        }
    }
    Ok(())
}
