//! What a sandbox's root file system is made of: the guest's executable, the files in `/etc`, and
//! OCI images. It may use the core, wire, guest and leftovers crates.
//!
//! This crate serves cofferdam's own backends, and changes with them.
//!
//! ```
//! assert!(cofferdam_image::GUEST.starts_with(b"\x7fELF"));
//! ```
#![cfg(any(target_os = "linux", target_os = "macos"))]
#![forbid(unsafe_code)]

#[cfg(feature = "names")]
pub mod cache;
pub mod etc;
#[cfg(fuzzing)]
pub mod fuzz;
mod guest;
mod guest_process;
pub mod ids;
#[cfg(feature = "names")]
pub mod login;
#[cfg(feature = "names")]
pub mod name;
#[cfg(feature = "oci")]
pub mod oci;
mod progress;
pub mod set_up;
#[cfg(feature = "store")]
pub mod store;

pub use guest::{ARCHITECTURE, GUEST, GUEST_PATH, Guest, SUDO_PATH};
pub use guest_process::guest_command;
pub use progress::{Observer, Progress, Pull};
