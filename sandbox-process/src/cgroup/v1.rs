//! Version 1: a hierarchy for each controller. Usually only root can write to them.

use std::path::Path;

use cofferdam_host::wire::namespaces::Cgroup;
use cofferdam_host::wire::{Limit, OsBytes};
use cofferdam_runtime::Limits;

use super::{CONTROLLERS, Cgroups, PERIOD_MICROS, directory, has_swap, is_writable};

pub(super) fn plan(memberships: &str, name: &str, limits: &Limits) -> Cgroups {
    let mut cgroups = Cgroups::none("this host has cgroup v1, and our own group is not writable");
    for controller in CONTROLLERS {
        let Some(own) = directory(memberships, controller).filter(|own| is_writable(own)) else {
            continue;
        };
        let path = OsBytes::new(own.join(name));
        // Controllers can share a hierarchy.
        let shared = cgroups.groups.iter().position(|group| group.path == path);
        let empty = Cgroup { path, unified: false, settings: Vec::new(), counters: Vec::new() };
        let mut group = shared.map_or(empty, |index| cgroups.groups.remove(index));
        if configure(&mut group, controller, &own, limits) {
            cgroups.controllers.push((controller, "cgroup v1"));
        } else {
            cgroups.lack =
                format!("the kernel's {controller} controller lacks a feature that we need");
        }
        cgroups.groups.extend((!group.settings.is_empty()).then_some(group));
    }
    cgroups
}

fn configure(group: &mut Cgroup, controller: &str, own: &Path, limits: &Limits) -> bool {
    let mut set = |file: &str, value: u64| group.settings.push((file.into(), value.to_string()));
    match controller {
        "memory" => {
            let counts_swap = own.join("memory.memsw.limit_in_bytes").exists();
            if !counts_swap && has_swap() {
                return false;
            }
            set("memory.limit_in_bytes", limits.memory().as_u64());
            if counts_swap {
                set("memory.memsw.limit_in_bytes", limits.memory().as_u64());
            }
            group.counters.push((Limit::Memory, "memory.oom_control".into(), "oom_kill".into()));
        }
        "cpu" => {
            let Some(share) = share(own) else { return false };
            // Version 1 refuses a quota above that of any ancestor.
            let inherited = own.ancestors().skip(1).map_while(self::share).fold(share, f64::min);
            set("cpu.cfs_quota_us", (limits.cpus().min(inherited) * PERIOD_MICROS) as u64);
        }
        _ => {
            set("pids.max", limits.threads());
            group.counters.push((Limit::Processes, "pids.events".into(), "max".into()));
        }
    }
    true
}

/// How many CPUs a group may use.
fn share(group: &Path) -> Option<f64> {
    let number = |file| std::fs::read_to_string(group.join(file)).ok()?.trim().parse::<f64>().ok();
    let quota = number("cpu.cfs_quota_us")?;
    Some(if quota < 0.0 { f64::INFINITY } else { quota / number("cpu.cfs_period_us")? })
}
