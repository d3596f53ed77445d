//! A [`Sandbox`](cofferdam_core::Sandbox) over a channel to the guest: commands, files, the
//! workspace's secrets, changes and apply. It may use the core, wire and guest crates and,
//! with the `egress` feature, the gateway and its brokers.
//!
//! This crate serves cofferdam's own backends, and changes with them. A backend builds a wall,
//! starts [`GUEST`] inside it, and hands the byte stream to [`connect`]. Nothing that the guest
//! sends is trusted.
//!
//! ```
//! assert!(cofferdam_host::GUEST.starts_with(b"\x7fELF"));
//! ```
#![forbid(unsafe_code)]

mod assessment;
pub mod blocking;
mod changes;
mod channel;
mod command;
pub mod container;
mod executable;
mod files;
mod forward;
mod git;
mod host_dir;
mod launch;
pub mod leftovers;
#[cfg(feature = "egress")]
mod receipts;
mod sandbox;
mod snapshot;
mod supply;
mod workspace;

pub use channel::egress::names_addresses;
pub use channel::{Loss, Wall};
pub use cofferdam_wire as wire;
pub use executable::{guest_command, with_length};
pub use files::upload::Observer;
pub use git::config::{system_config as git_config, without_logins};
pub use git::fetch::clone_beneath;
pub use git::link::LINKED_GIT;
pub use launch::{Launch, LaunchError, Role, connect};
#[cfg(feature = "egress")]
pub use receipts::revoke_abandoned;
pub use snapshot::open_snapshot;
pub use supply::{Load, Supply};
pub use workspace::{Covers, Origin, Survey, homes, is_likely_secret};

/// The guest, as a static executable for the target's architecture.
pub static GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// The guest's SHA-256, in hexadecimal.
pub static GUEST_DIGEST: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
    cofferdam_core::text::hex(&<sha2::Sha256 as sha2::Digest>::digest(GUEST))
});
