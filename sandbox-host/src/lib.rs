//! A [`Sandbox`](cofferdam_runtime::Sandbox) over a byte stream to the guest: commands, files, and the
//! guest's side of changes. It may use the core, wire, workspace, image and leftovers crates and, with
//! the `egress` feature, the gateway and its brokers.
//!
//! This crate serves cofferdam's own backends, and changes with them. Others use `cofferdam::kit`. A
//! backend sets up its isolation, starts the guest inside it, and hands the byte stream to
//! [`connect`], with a [`Launch`] that describes what it has built. Nothing that the guest sends is trusted.
//!
//! ```
//! use cofferdam_host::{Launch, Role};
//!
//! let mut launch = Launch::default();
//! launch.set([("HOME", "/home/sandbox")]);
//! assert_eq!(launch.role, Role::Sandbox);
//! ```
#![forbid(unsafe_code)]

mod assessment;
mod channel;
mod command;
mod connect;
pub mod contained;
mod ending;
mod files;
mod forward;
mod git_settings;
mod home_settings;
mod image_clients;
mod isolation;
mod launch;
mod layers;
mod sandbox;
mod steps;
mod supply;
mod user_settings;
mod work;
mod write_back;

pub use channel::egress::names_addresses;
pub use cofferdam_wire as wire;
pub use connect::{LaunchError, connect};
pub use isolation::Isolation;
pub use launch::{Launch, Role};
pub use layers::{SystemChange, SystemChanges, SystemLayer};

/// Opens a file that [`Snapshot::save`](cofferdam_runtime::Snapshot::save) wrote. It is unpacked into a
/// private temporary directory, which goes with the last use of the snapshot. A damaged one is refused
/// whole.
pub async fn open_snapshot(
    file: impl AsRef<std::path::Path>,
) -> cofferdam_runtime::Result<cofferdam_runtime::Snapshot> {
    cofferdam_workspace::open_snapshot(file).await
}

/// Revokes the leases that this user's dead processes left, and never a live one's.
///
/// `brokers` are those that the builder was given, by name. Others are set up from the environment,
/// as for a policy. Each lease gets a description or an error; one that fails stays, for another try.
#[cfg(feature = "egress")]
pub async fn revoke_abandoned(
    brokers: &[(&str, std::sync::Arc<dyn cofferdam_runtime::CredentialBroker>)],
) -> Vec<cofferdam_runtime::Result<String>> {
    cofferdam_credentials::receipts::revoke_abandoned(brokers).await
}
