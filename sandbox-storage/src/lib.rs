//! What outlives a task: the user's store, named volumes, and artifacts with a hashed manifest. It may use
//! the runtime, workspace and leftovers crates.
//!
//! ```
//! use cofferdam_runtime::{Access, ByteSize};
//! use cofferdam_storage::VolumeStore;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! let cache = VolumeStore::open(directory.path())?.create("cache", "builder", ByteSize::gib(5))?;
//! cache.grant("reviewer", Access::Read)?;
//! assert_eq!(cache.access("reviewer")?, Some(Access::Read));
//! # Ok::<(), cofferdam_runtime::Error>(())
//! ```
#![cfg(any(target_os = "linux", target_os = "macos"))]
#![forbid(unsafe_code)]

mod artifacts;
mod named_store;
mod store;
mod volumes;

pub use artifacts::{Artifact, ArtifactStore, Manifest};
pub use store::{Shelf, Store};
pub use volumes::{Volume, VolumeStore};
