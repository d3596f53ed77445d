//! What outlives a task: named volumes, and artifacts with a hashed manifest. It may use the core crate.
//!
//! ```
//! use cofferdam_core::{Access, ByteSize};
//! use cofferdam_storage::VolumeStore;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! let cache = VolumeStore::open(directory.path())?.create("cache", "builder", ByteSize::gib(5))?;
//! cache.grant("reviewer", Access::Read)?;
//! assert_eq!(cache.access("reviewer")?, Some(Access::Read));
//! # Ok::<(), cofferdam_core::Error>(())
//! ```
#![cfg(unix)]
#![forbid(unsafe_code)]

mod artifacts;
mod named_store;
mod volumes;

pub use artifacts::{Artifact, ArtifactStore, Manifest};
pub use volumes::{Volume, VolumeStore};
