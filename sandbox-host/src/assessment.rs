//! Says how a container enforces each restriction, from what its guest found there.

use cofferdam_runtime::Level::{Absent, Kernel, Monitored};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Enforcement, Limits, Restriction, Safeguard};
use cofferdam_wire::contained::{Contained, Findings};

const CGROUP_FIX: &str = "use a runtime that shows the container its cgroup and, for a rootless engine, cgroup v2 with delegation";
const ENGINE_FIX: &str = "check the engine's configuration and its runtime";
const POLICY_FIX: &str = "apply what \"cofferdam kubernetes manifests\" prints, and use a network plugin that enforces NetworkPolicy";

/// The backend's claims overrule the guest's findings, except where the guest found nothing in place.
pub(crate) fn combine(
    found: &Findings,
    plan: &Contained,
    limits: &Limits,
    claimed: &Enforcement,
) -> Enforcement {
    let mut safeguards = Vec::new();
    for seen in assess(found, limits).iter() {
        // With root inside, the root is writable and the guest has capabilities by design.
        let is_by_design = plan.user_beside_root.is_some()
            && matches!(seen.restriction, Restriction::Filesystem | Restriction::Privileges);
        let claim = claimed.get(seen.restriction).filter(|_| seen.level != Absent || is_by_design);
        safeguards.push(claim.unwrap_or(seen).clone());
    }
    // A guest that was told to watch programs, and could not, has failed to start.
    if plan.watch_execs {
        safeguards.push(Safeguard::new(Restriction::Programs, Kernel, "seccomp notification"));
    } else {
        safeguards.extend(claimed.get(Restriction::Programs).cloned());
    }
    safeguards.into_iter().collect()
}

fn assess(found: &Findings, limits: &Limits) -> Enforcement {
    Restriction::all().filter_map(|restriction| safeguard(restriction, found, limits)).collect()
}

fn safeguard(restriction: Restriction, found: &Findings, limits: &Limits) -> Option<Safeguard> {
    let by = |level, mechanism: &str| Safeguard::new(restriction, level, printable(mechanism));
    let either = |holds, mechanism: &str, lack: &str| {
        if holds { by(Kernel, mechanism) } else { by(Absent, lack).with_fix(ENGINE_FIX) }
    };
    let without_cgroup = |level, mechanism: &str| {
        by(level, &format!("{mechanism}; the container shows no such limit in a cgroup"))
            .with_fix(CGROUP_FIX)
    };
    Some(match restriction {
        Restriction::Filesystem => {
            let label = found
                .security_label
                .as_ref()
                .map(|label| format!(", under {label}"))
                .unwrap_or_default();
            either(
                found.has_read_only_root,
                &format!("container with a read-only root{label}"),
                "the container's root is writable",
            )
        }
        Restriction::Network if found.probe.is_some() => match found.probe? {
            (server, true) => {
                by(Absent, &format!("the pod has reached {server}")).with_fix(POLICY_FIX)
            }
            _ if found.reaches_node && !found.confines_sockets => {
                by(Absent, "the pod has reached its node, and the guest cannot intercept sockets")
                    .with_fix("use a runtime with seccomp notification, such as runc or Kata")
            }
            (server, false) => {
                let node = if found.reaches_node {
                    "; the guest keeps commands from the node"
                } else {
                    ""
                };
                by(Kernel, &format!("a NetworkPolicy, which kept the pod from {server}{node}"))
            }
        },
        Restriction::Network => either(
            found.interfaces.is_empty(),
            "only loopback",
            &format!("the container has {}", found.interfaces.join(", ")),
        ),
        Restriction::Isolation => either(
            found.is_init,
            "the container's own PID and IPC namespaces",
            "the container shares a PID namespace",
        ),
        Restriction::Privileges => either(
            found.uid != 0 && found.capabilities == 0,
            &format!("uid {}, no capabilities, no_new_privs", found.uid),
            &format!(
                "the container runs as uid {} with capabilities {:x}",
                found.uid, found.capabilities
            ),
        ),
        Restriction::Syscalls => {
            let mechanism = if found.has_engine_filter {
                "the engine's seccomp filter, and ours"
            } else {
                "our seccomp filter"
            };
            either(
                found.filter_error.is_none(),
                mechanism,
                found.filter_error.as_deref().unwrap_or_default(),
            )
        }
        // The kernel rounds a quota to microseconds.
        Restriction::Cpu if found.cpus.is_some_and(|cpus| cpus <= limits.cpus() + 0.001) => {
            by(Kernel, "cgroup quota")
        }
        Restriction::Cpu if found.cpus.is_none() && f64::from(found.pinned) <= limits.cpus() => {
            without_cgroup(Monitored, "processor affinity")
        }
        Restriction::Cpu => without_cgroup(Absent, "affinity cannot hold this limit"),
        Restriction::Memory => match found.memory {
            Some(bytes) if bytes <= limits.memory().as_u64() => {
                by(Kernel, "cgroup limit, with no swap")
            }
            Some(bytes) => {
                by(Absent, &format!("the container's limit is {bytes} bytes")).with_fix(ENGINE_FIX)
            }
            None => without_cgroup(Monitored, "sampled from /proc"),
        },
        Restriction::Threads
            if found.threads.is_some_and(|threads| threads <= limits.threads()) =>
        {
            by(Kernel, "cgroup limit")
        }
        Restriction::Threads if found.has_thread_rlimit => {
            by(Kernel, "RLIMIT_NPROC, for a user of its own")
        }
        Restriction::Threads => without_cgroup(Absent, "nothing caps them"),
        Restriction::Processes => by(Monitored, "counted in /proc"),
        Restriction::Disk => {
            by(Monitored, "measured as free space falls; RLIMIT_FSIZE caps each file")
        }
        Restriction::Time => by(Monitored, "timers in the guest, and on the host for the lifetime"),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_the_engine_has_dropped_is_not_reported_as_enforced() {
        let memory = Some(4 << 30);
        let cpus = Some(2.0);
        let threads = Some(1000);
        let sound = Findings {
            uid: 1000,
            is_init: true,
            has_read_only_root: true,
            memory,
            cpus,
            threads,
            pinned: 4,
            ..Findings::default()
        };
        let weakened = |change: &dyn Fn(&mut Findings)| {
            let mut found = sound.clone();
            change(&mut found);
            let all = assess(&sound, &Limits::new());
            let now = assess(&found, &Limits::new());
            assert!(all.iter().all(|safeguard| safeguard.level > Absent));
            now.iter()
                .filter(|it| it.level < all.level(it.restriction))
                .map(|it| format!("{} {}", it.restriction, it.level))
                .collect::<Vec<_>>()
                .join(", ")
        };
        assert_eq!(weakened(&|found| found.uid = 0), "privileges absent");
        assert_eq!(weakened(&|found| found.capabilities = 1), "privileges absent");
        assert_eq!(weakened(&|found| found.is_init = false), "isolation absent");
        assert_eq!(weakened(&|found| found.has_read_only_root = false), "filesystem absent");
        assert_eq!(weakened(&|found| found.interfaces.push("eth0".into())), "network absent");
        assert_eq!(weakened(&|found| found.filter_error = Some("no".into())), "syscalls absent");
        assert_eq!(weakened(&|found| found.memory = Some(8 << 30)), "memory absent");
        assert_eq!(
            weakened(&|found| (found.memory, found.cpus, found.threads) = (None, None, None)),
            "cpu absent, memory monitored, threads absent"
        );
    }
}
