//! The plan of isolation by namespaces: drawn up by the process backend, built by the guest.
//!
//! It precedes all frames on the channel, in three parts, each after its length as a little-endian
//! `u32`: the [`ShellPlan`], the [`NamespacePlan`], and then the file system as a list of [`Item`]s, in the
//! order to build it. The guest starts on each while the host is still working out the next.
//!
//! When nothing of the sandbox is left, the guest's first process writes a byte to its output.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::root::Ids;
use crate::{Limit, OsBytes};

/// The largest part. The items can hold a git index.
pub const MAX_PLAN: usize = 512 << 20;

/// The user and group id of everything inside.
pub const SANDBOX_ID: u32 = 1000;

/// The plan of the namespaces themselves, which says nothing of a workspace or of limits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShellPlan {
    /// The host user and group to become. Set when root starts the sandbox.
    pub host_id: Option<u32>,
    /// The sandbox's host name.
    pub hostname: String,
    /// How users are told apart, if there is root inside.
    pub root: Option<Ids>,
    /// The version 2 control group to create, and to start the sandbox in.
    pub unified_cgroup: Option<OsBytes>,
    /// Set if no sandbox has been asked for yet.
    pub spare: Option<SparePlan>,
}

/// What a shell builds while it waits to be used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SparePlan {
    /// The shell ends if the rest of the plan has not come after this long.
    pub patience: Duration,
    /// Version 1 control groups to create.
    pub cgroups: Vec<OsBytes>,
    /// The read-only system directories and files that every sandbox on this host has.
    pub items: Vec<Item>,
}

/// The plan of a sandbox in a shell, apart from its file system.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamespacePlan {
    /// A directory to create for all that the sandbox writes, and to remove at the end.
    pub scratch: OsBytes,
    /// Control groups to create, join and remove.
    pub cgroups: Vec<Cgroup>,
    /// The processors to run on; all of them if empty.
    pub cpus: Vec<u32>,
    /// Whether `cpus` is the only limit on processor time, so that it must be watched.
    pub watch_cpus: bool,
    /// The most threads, counting each process as one.
    pub threads: u64,
    /// The size of `/dev/shm`, in bytes.
    pub shared_memory: u64,
    /// Whether to apply Landlock.
    pub landlock: bool,
    /// Whether each program that a command starts waits for the host's verdict.
    pub watch_execs: bool,
    /// Whether to report the shells that commands start, where the kernel can refer them to the guest.
    pub follow_shells: bool,
    /// Whether the sandbox has a gateway, so that the guest must listen on low ports.
    pub has_gateway: bool,
    /// Whether connections to an address go to the gateway, and not only those to a name.
    pub watch_connects: bool,
    /// Set if removal is deferred. The scratch directory then gets this path, and the end is reported,
    /// before that directory and the cgroups are removed.
    pub set_aside_as: Option<OsBytes>,
}

/// One control group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroup {
    /// The directory to create.
    pub path: OsBytes,
    /// Whether it is on the version 2 hierarchy.
    pub unified: bool,
    /// Files to write, and their values, in order.
    pub settings: Vec<(String, String)>,
    /// Files that count how often a limit was hit: the limit, the file and the key in it.
    pub counters: Vec<(Limit, String, String)>,
}

/// One path of the sandbox's file system.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    /// The absolute path inside.
    pub path: OsBytes,
    /// What stands there.
    pub node: Node,
}

/// What an [`Item`] is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    /// An empty directory.
    Directory,
    /// A file with this content.
    File(Vec<u8>),
    /// A link to this target.
    Symlink(OsBytes),
    /// A host directory that every user can reach, read-only.
    SystemDirectory(OsBytes),
    /// A host file that every user can reach, read-only.
    SystemFile(OsBytes),
    /// An empty, writable directory on the scratch disk.
    Scratch,
    /// A second path for the home, which is at this one. Items beneath it are mounted over the home.
    Home(OsBytes),
    /// A host directory that is reached with the caller's rights. At `/` it is an image, which shows
    /// beneath all other items.
    Tree(Tree),
    /// Covers a file or directory, which an earlier item showed, with an unreadable one.
    Mask,
    /// Covers a file, which an earlier item showed, with a read-only one of this content.
    Cover(Vec<u8>),
    /// The same, for a file that must take writes. Those end with the sandbox.
    WritableCover(Vec<u8>),
    /// Keeps a path, which an earlier item showed, from being renamed or removed.
    Pin {
        /// Whether it also becomes read-only.
        read_only: bool,
    },
    /// Spares what the sandbox writes to an earlier item of this path, when all else is removed.
    Keep(Keep),
    /// Works like `Mask` on a file, and gives the unreadable one this size, time and executable bit.
    Lookalike {
        /// The size in bytes.
        size: u64,
        /// The time of modification, in seconds since 1970.
        modified: u64,
        /// Whether its owner may run it.
        is_executable: bool,
    },
}

/// What becomes of a directory that holds the sandbox's work.
///
/// While the directory is in the scratch directory, a link beside it, with its name and
/// [`KEEP_SUFFIX`], leads to `record`. That tells anybody who clears away leftovers to spare it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keep {
    /// The host file that describes the work. If it does not exist, nothing is kept.
    pub record: OsBytes,
    /// Where to move the directory. It stays where it is if this is absent or on another file system.
    pub destination: Option<OsBytes>,
}

/// See [`Keep`].
pub const KEEP_SUFFIX: &str = ".keep";

/// A host directory shown inside.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree {
    /// The directory on the host.
    pub source: OsBytes,
    /// The user and group whose files become the sandbox's. Only root can ask for this.
    pub owner: Option<(u32, u32)>,
    /// Whether it can be written. With an overlay, writes go to the scratch disk.
    pub writable: bool,
    /// Whether this is the workspace.
    pub workspace: bool,
    /// This is present if an overlay shows it, so that no host directory is ever written. It lists the
    /// layers beneath `source`, the topmost first.
    pub overlay: Option<Vec<OsBytes>>,
}

impl Tree {
    /// A directory or a file that is shown as it is, read-only.
    pub fn read_only(source: impl AsRef<std::ffi::OsStr>) -> Self {
        Self { source: OsBytes::new(source), ..Self::default() }
    }

    /// Each of its host directories, the topmost first.
    pub fn directories(&self) -> impl Iterator<Item = &OsBytes> {
        std::iter::once(&self.source).chain(self.overlay.iter().flatten())
    }
}
