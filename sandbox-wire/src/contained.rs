//! For a guest whose isolation was built by somebody else, such as a container engine.
//!
//! Started with the argument [`ARGUMENT`], the guest is PID 1 at once, reads from its standard input
//! and writes to its standard output.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::OsBytes;

/// The guest's only argument.
pub const ARGUMENT: &str = "contained";

/// Where the guest says how many processors there are, if that is writable.
pub const CPU_DIRECTORY: &str = "/sys/devices/system/cpu";

/// Each file that the guest writes there, with a place that a link can lead it to. The engines' AppArmor
/// profiles forbid a write beneath `/sys`.
pub const CPU_FILES: [(&str, &str); 3] = [
    ("online", "/dev/shm/.cofferdam-online"),
    ("present", "/dev/shm/.cofferdam-present"),
    ("possible", "/dev/shm/.cofferdam-possible"),
];

/// What the guest adds to the isolation.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contained {
    /// How many processors to run on, and a number that spreads sandboxes over them.
    pub cpus: (u32, u64),
    /// The kernel's cap on threads.
    pub threads: u64,
    /// Directories whose whole content counts towards the disk limit.
    pub scratch: Vec<OsBytes>,
    /// Directories in which only what is written from now on counts.
    pub shared: Vec<OsBytes>,
    /// Whether the workspace is a host directory.
    pub is_direct: bool,
    /// Whether each program that a command starts waits for the host's verdict.
    pub watch_execs: bool,
    /// Whether to report the shells that commands start, where the kernel can refer them to the guest.
    pub follow_shells: bool,
    /// Whether connections to an address go to the gateway.
    pub watch_connects: bool,
    /// Whether to keep commands' sockets inside the pod, if its node can be reached.
    pub may_confine_sockets: bool,
    /// Whether no other process has the guest's user, so that a limit for that user can cap threads.
    pub has_own_user: bool,
    /// How long the host may be silent before it is taken for dead.
    pub silence_timeout: Option<Duration>,
    /// Whether the guest answers `sudo`.
    pub has_sudo: bool,
    /// If there is root inside, the user and the group of ordinary commands. The guest then starts
    /// as root, and becomes that user.
    pub user_beside_root: Option<(u32, u32)>,
}

/// What the guest finds around itself, before any command has run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// The guest's user id.
    pub uid: u32,
    /// The capabilities that it has, or that a program could gain.
    pub capabilities: u64,
    /// Whether it is PID 1.
    pub is_init: bool,
    /// Whether the root file system is read-only.
    pub has_read_only_root: bool,
    /// The network interfaces that have a route, beside loopback.
    pub interfaces: Vec<String>,
    /// Whether the engine had installed a seccomp filter.
    pub has_engine_filter: bool,
    /// Why its own filter is not installed, if it is not.
    pub filter_error: Option<String>,
    /// The guest's AppArmor profile or SELinux context.
    pub security_label: Option<String>,
    /// The cgroup's limit on memory and swap together, in bytes.
    pub memory: Option<u64>,
    /// The cgroup's quota, in CPUs.
    pub cpus: Option<f64>,
    /// The cgroup's limit on threads.
    pub threads: Option<u64>,
    /// How many processors it runs on.
    pub pinned: u32,
    /// Whether `RLIMIT_NPROC` caps its threads.
    pub has_thread_rlimit: bool,
    /// In a pod, the address of the API server's service, and whether that answered.
    pub probe: Option<(SocketAddr, bool)>,
    /// In a pod, whether its node answered. A NetworkPolicy never has to prevent that.
    pub reaches_node: bool,
    /// Whether the guest connects commands' sockets itself, and only within the sandbox.
    pub confines_sockets: bool,
    /// In a pod, the image's variables.
    pub env: Vec<(OsBytes, OsBytes)>,
}
