//! Root inside: the ids that it has on the host, and the helper that hands files over to those.

use serde::{Deserialize, Serialize};

use crate::OsBytes;
use crate::namespaces::SANDBOX_ID;

/// With this argument, the guest carries out one [`Handover`] on the host, which it reads from its
/// standard input after its length. It prints why it failed, if it did.
pub const OWNERS_ARGUMENT: &str = "owners";

/// How many ids a range has.
pub const RANGE_LENGTH: u32 = 65536;

/// How the users of a sandbox in namespaces are told apart.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ids {
    /// To the kernel they are one user, and each has a user namespace of its own.
    Single,
    /// Each has an id of its own on the host.
    Range(IdRange),
}

/// The host's ids behind those of a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRange {
    /// The host's user behind root inside.
    pub first_uid: u32,
    /// The host's group behind root's group inside.
    pub first_gid: u32,
    /// The paths of `newuidmap` and `newgidmap`, unless the caller is root. With these, the
    /// sandbox's own user is the caller.
    pub mappers: Option<[OsBytes; 2]>,
}

impl IdRange {
    /// The lines of an id map that starts at `first` on the host: the id inside, the id outside and
    /// the count. `own` is the caller's id.
    pub fn extents(&self, first: u32, own: u32) -> Vec<[u32; 3]> {
        if self.mappers.is_none() {
            return vec![[0, first, RANGE_LENGTH]];
        }
        let above = SANDBOX_ID + 1;
        vec![
            [0, first, SANDBOX_ID],
            [SANDBOX_ID, own, 1],
            [above, first + above, RANGE_LENGTH - above],
        ]
    }
}

/// A change of the owners in a host directory that nothing else is using.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    /// The ids to use.
    pub range: IdRange,
    /// The directory. With an empty path, it is only tried whether the ids can be had.
    pub tree: OsBytes,
    /// With a list, all goes to root inside but what the list names. Without one, all goes back to
    /// the caller.
    pub owners: Option<Vec<Ownership>>,
    /// The files that the directory lacks, and gets from one that was handed over before.
    pub shared: Option<Shared>,
}

/// Files that two trees have in common.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shared {
    /// The directory that has them.
    pub tree: OsBytes,
    /// Their paths, in both trees.
    pub paths: Vec<OsBytes>,
}

/// The owner and the mode that an image gives a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    /// The path, relative to the image's root.
    pub path: OsBytes,
    /// The user and the group.
    pub owner: (u32, u32),
    /// The mode, with its set-id bits. A link has none.
    pub mode: Option<u32>,
}
