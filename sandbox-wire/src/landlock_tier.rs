//! The plan of isolation by Landlock and seccomp alone, for a host that refuses namespaces.
//!
//! It precedes all frames on the channel, after its length. When nothing of the sandbox is left, the
//! guest's first process writes a byte to its output.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::OsBytes;
use crate::namespaces::Item;

/// The guest's only argument.
pub const ARGUMENT: &str = "landlock";

/// The tags of one sandbox on the host. Its supervisor and guest have the highest, and commands the rest.
pub fn tags(sandbox: u64) -> RangeInclusive<u64> {
    let lowest = (1 << 62) + (sandbox >> 34 << 32);
    lowest..=lowest + u64::from(u32::MAX)
}

/// The plan of a sandbox on the Landlock tier. Every path is the host's own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LandlockPlan {
    /// The sandbox's id, from which its [`tags`] follow.
    pub sandbox: u64,
    /// The user and group to become. Set when root starts the sandbox.
    pub host_id: Option<u32>,
    /// A directory to create, which commands can read, and to remove at the end.
    pub scratch: OsBytes,
    /// Directories, files and links to make in it.
    pub content: Vec<Item>,
    /// What can be read and run.
    pub readable: Vec<OsBytes>,
    /// The directories that commands can write.
    pub writable: Vec<OsBytes>,
    /// Those of them that count towards the sandbox's own disk limit.
    pub counted: Vec<OsBytes>,
    /// Whether the host fills other directories in the scratch directory, and then seals them.
    pub has_read_only_copies: bool,
    /// The processors to run on.
    pub cpus: Vec<u32>,
    /// The most threads.
    pub threads: u64,
    /// Whether each program that a command starts waits for the host's verdict.
    pub watch_execs: bool,
    /// Whether to report the shells that commands start, where the kernel can refer them to the guest.
    pub follow_shells: bool,
    /// The directories in the scratch directory to spare at the end, as [`Keep`](crate::namespaces::Keep) describes.
    pub keep: Vec<(OsBytes, crate::namespaces::Keep)>,
}
