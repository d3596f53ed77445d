//! Names directories, cgroups and containers after the process that owns them, so that what a dead
//! process left behind can be told from what a live one uses. It may use only the core crate.
//!
//! This crate serves cofferdam's other crates, and changes with them.
//!
//! ```
//! use cofferdam_leftovers::{OwnedDirectory, abandoned_in};
//!
//! let parent = tempfile::tempdir()?;
//! let directory = OwnedDirectory::new(parent.path(), "example")?;
//! assert!(directory.path().is_dir());
//! assert!(abandoned_in(parent.path()).is_empty(), "its owner is alive");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![cfg(any(target_os = "linux", target_os = "macos"))]
#![forbid(unsafe_code)]

mod directory;
mod janitor;
mod locations;
mod lock;
mod owner;
mod sys;
mod whole;

pub use directory::{
    LEASE, OwnedDirectory, abandoned_in, has_label, is_own, make_private, remove_tree,
};
pub use janitor::Janitor;
pub use locations::{runtime_directories, temporary_directory};
pub use lock::Lock;
pub use owner::{is_alive, name, owner};
pub use whole::{Readers, write_whole};
