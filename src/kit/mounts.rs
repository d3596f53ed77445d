//! What a backend has to mount.

use std::path::{Path, PathBuf};

use cofferdam_host::contained::empty_directories;
use cofferdam_host::wire::contained::CPU_DIRECTORY;
use cofferdam_image::etc::{Etc, name_files};
use cofferdam_workspace::placement::{Method, Placement};

use crate::ByteSize;
use crate::backend::Spec;

/// One thing to mount inside a sandbox.
///
/// Return an error for a kind that you do not know or cannot provide. Never pass over one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mount {
    /// An empty directory on disk, which the sandbox's user can write.
    #[non_exhaustive]
    Empty {
        /// The path inside.
        target: PathBuf,
    },
    /// An empty directory in memory, which the sandbox's user can write.
    #[non_exhaustive]
    Memory {
        /// The path inside.
        target: PathBuf,
        /// The most that it may hold.
        size: ByteSize,
    },
    /// A read-only file.
    #[non_exhaustive]
    File {
        /// The path inside.
        target: PathBuf,
        /// What the file holds.
        content: Vec<u8>,
    },
    /// A file or directory of the host's, read-only. Only a read-only workspace, a read-only volume or
    /// a readable path needs one.
    #[non_exhaustive]
    ReadOnly {
        /// The path on the host.
        source: PathBuf,
        /// The path inside.
        target: PathBuf,
    },
}

impl Mount {
    /// The path inside.
    pub fn target(&self) -> &Path {
        match self {
            Self::Empty { target }
            | Self::Memory { target, .. }
            | Self::File { target, .. }
            | Self::ReadOnly { target, .. } => target,
        }
    }
}

/// All mounts but those that cover secrets.
pub(super) fn plan(spec: &Spec, placement: &Placement) -> Vec<Mount> {
    let shared_memory = ByteSize::bytes(spec.limits().memory().as_u64() / 2);
    let mut mounts = vec![
        Mount::Memory { target: "/dev/shm".into(), size: shared_memory },
        // The guest writes there how many processors the sandbox has.
        Mount::Memory { target: CPU_DIRECTORY.into(), size: ByteSize::kib(16) },
    ];
    let account_files = Etc::default().own_account_files();
    for (target, content) in account_files.into_iter().chain(name_files(spec.traffic().is_some())) {
        mounts.push(Mount::File { target: target.into(), content: content.into() });
    }
    for target in empty_directories(placement) {
        mounts.push(Mount::Empty { target: target.into() });
    }
    for placed in placement.with_method(Method::ReadOnlyBind) {
        mounts
            .push(Mount::ReadOnly { source: placed.source.clone(), target: placed.target.clone() });
    }
    mounts
}
