//! For a virtual machine, in which the guest is init, and for the confinement of its monitor.
//!
//! Once its channel is up, init writes one byte. The host answers with the [`Machine`], after its length
//! as a little-endian `u32`. From there on, the guest is a [contained](crate::contained) one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::OsBytes;

/// Init's only argument.
pub const ARGUMENT: &str = "machine";

/// Where the initial file system has the kernel's modules.
pub const MODULES: &str = "/modules";

/// What is to be read-only is loaded beneath this, under its own path, until `Seal`.
pub const STAGING: &str = "/dev/.staging";

/// With this argument, the guest confines and runs a monitor on the host. Its standard input is the
/// channel, which begins with the [`Confinement`], after its length. Its output is the scratch disk.
pub const MONITOR_ARGUMENT: &str = "monitor";

/// Where the monitor finds the channel.
pub const CHANNEL_DESCRIPTOR: i32 = 40;

/// Where the monitor finds the scratch disk.
pub const SCRATCH_DESCRIPTOR: i32 = 41;

/// What init builds. The first disk is the root, and the second the scratch disk.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The time since 1970. The machine's own clock has only seconds.
    pub now: Duration,
    /// Writable directories, on the scratch disk.
    pub scratch: Vec<OsBytes>,
    /// Paths that will be loaded and sealed, and whether each is a directory.
    pub sealed: Vec<(OsBytes, bool)>,
    /// Files of the root, each with what to put in it, and whether its own content follows that.
    pub files: Vec<(OsBytes, String, bool)>,
    /// Files of the cgroup, and their values.
    pub limits: Vec<(String, String)>,
    /// The size of `/dev/shm`, in bytes.
    pub shared_memory: u64,
    /// Whether there is root inside. The root file system then stays writable, on the scratch disk.
    pub has_root: bool,
    /// Where to put a copy of the guest, and the link to it that is named `sudo`.
    pub sudo: [OsBytes; 2],
    /// A link to make in the root, and where it leads.
    pub link: Option<[OsBytes; 2]>,
}

/// A monitor, and all that it may touch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    /// The program's absolute path, then its arguments.
    pub argv: Vec<OsBytes>,
    /// What it may read and run. What is missing is passed over.
    pub readable: Vec<OsBytes>,
    /// Devices that it may use.
    pub devices: Vec<OsBytes>,
    /// The user to become, if root starts it.
    pub user: u32,
}
