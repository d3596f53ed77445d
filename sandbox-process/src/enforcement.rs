//! Says how the plan enforces each restriction. The guest builds all of a plan, or fails.

use cofferdam_host::wire::root::Ids;
use cofferdam_runtime::Level::{Absent, Kernel, Monitored};
use cofferdam_runtime::{Enforcement, Limits, Restriction, Safeguard};

use crate::cgroup::Cgroups;

const CGROUP_FIX: &str = "run in a login session with a systemd user manager (\"loginctl enable-linger\"), \
                          or as a service with Delegate=yes";
const CPU_FIX: &str = "ask for a whole number of CPUs, or have systemd delegate the cpu controller (Delegate=cpu memory pids)";

pub(crate) const WATCHING: &str = "seccomp notification, if there is a policy or an audit trail";

pub(crate) struct Mechanisms<'a> {
    pub(crate) limits: &'a Limits,
    pub(crate) cgroups: &'a Cgroups,
    pub(crate) landlock: Option<i64>,
    pub(crate) host_id: Option<u32>,
    /// How many processors the sandbox runs on.
    pub(crate) pinned: usize,
    /// How users are told apart, if there is root inside.
    pub(crate) root: Option<&'a Ids>,
}

impl Mechanisms<'_> {
    pub(crate) fn enforcement(&self) -> Enforcement {
        Restriction::all().filter_map(|restriction| self.safeguard(restriction)).collect()
    }

    fn safeguard(&self, restriction: Restriction) -> Option<Safeguard> {
        let by = |level, mechanism: &str| Safeguard::new(restriction, level, mechanism);
        let in_cgroup =
            |controller| self.cgroups.mechanism(controller).map(|mechanism| by(Kernel, &mechanism));
        let without_cgroup =
            |level, mechanism| by(level, &format!("{mechanism}; no cgroup: {}", self.cgroups.lack));
        Some(match restriction {
            Restriction::Filesystem if self.root.is_some() => {
                by(Kernel, "mount namespace on an image, with a system layer for root inside")
            }
            Restriction::Filesystem => by(Kernel, "mount namespace with a read-only root"),
            Restriction::Network => by(Kernel, "network namespace with only loopback"),
            Restriction::Isolation => by(Kernel, "PID, IPC, UTS and cgroup namespaces"),
            Restriction::Privileges => {
                let uid = self.host_id.unwrap_or_else(|| rustix::process::geteuid().as_raw());
                let mechanism = match self.root {
                    None => {
                        format!("user namespace on host uid {uid}, no capabilities, no_new_privs")
                    }
                    Some(Ids::Single) => format!(
                        "a single id, host uid {uid}, with a user namespace for each user inside; no_new_privs"
                    ),
                    Some(Ids::Range(range)) => format!(
                        "a range of ids, with root inside on host uid {}; no_new_privs",
                        range.first_uid
                    ),
                };
                by(Kernel, &mechanism)
            }
            Restriction::Syscalls => by(Kernel, "seccomp filter"),
            Restriction::Landlock => match self.landlock {
                Some(version) => by(Kernel, &format!("Landlock ABI {version}")),
                None => by(Absent, "the kernel has no Landlock enabled")
                    .with_fix("add landlock to the kernel's lsm= boot parameter"),
            },
            Restriction::Cpu => in_cgroup("cpu").unwrap_or_else(|| {
                if self.pinned as f64 <= self.limits.cpus() {
                    without_cgroup(Monitored, "processor affinity").with_fix(CGROUP_FIX)
                } else {
                    without_cgroup(Absent, "affinity cannot limit to a fraction of a CPU")
                        .with_fix(CPU_FIX)
                }
            }),
            Restriction::Memory => in_cgroup("memory").unwrap_or_else(|| {
                without_cgroup(Monitored, "sampled from /proc").with_fix(CGROUP_FIX)
            }),
            Restriction::Processes => {
                by(Monitored, "counted in /proc, under the kernel's cap on threads")
            }
            // The kernel counts the threads of each user apart.
            Restriction::Threads if matches!(self.root, Some(Ids::Range(_))) => in_cgroup("pids")
                .unwrap_or_else(|| {
                    without_cgroup(Monitored, "counted in /proc, under RLIMIT_NPROC for each user")
                        .with_fix(CGROUP_FIX)
                }),
            Restriction::Threads => in_cgroup("pids").unwrap_or_else(|| by(Kernel, "RLIMIT_NPROC")),
            Restriction::Disk => {
                by(Monitored, "measured as free space falls; RLIMIT_FSIZE caps each file")
            }
            Restriction::Time => {
                by(Monitored, "timers in the guest, and on the host for the lifetime")
            }
            Restriction::Programs => by(Kernel, WATCHING),
            _ => return None,
        })
    }
}
