//! A [`Sandbox`](cofferdam_core::Sandbox) over a channel to the guest: commands, files, and the
//! guest's side of changes. It may use the core, wire, guest and workspace crates and, with the
//! `egress` feature, the gateway and its brokers.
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
mod channel;
mod command;
pub mod container;
mod cover;
mod ending;
mod executable;
mod files;
mod forward;
mod launch;
#[cfg(feature = "egress")]
mod receipts;
mod sandbox;
mod store;
mod supply;
mod work;
mod write_back;

pub use channel::egress::names_addresses;
pub use channel::{Loss, Wall};
pub use cofferdam_wire as wire;
pub use cofferdam_workspace::{
    HostWorkspace, LINKED_GIT, LayerKind, LayerPlan, Recorder, Survey, WorkStore, blocking,
    clone_beneath, git_config, homes, is_likely_secret, leftovers, without_logins,
};
pub use cover::Covers;
pub use executable::{guest_command, with_length};
pub use files::upload::Observer;
pub use launch::{Launch, LaunchError, Role, connect};
#[cfg(feature = "egress")]
pub use receipts::revoke_abandoned;
pub use store::work_store;
pub use supply::{Load, Supply};

/// Opens a file that [`Snapshot::save`](cofferdam_core::Snapshot::save) wrote. It is unpacked into a
/// private temporary directory, which goes with the last use of the snapshot. A damaged one is refused
/// whole.
pub async fn open_snapshot(
    file: impl AsRef<std::path::Path>,
) -> cofferdam_core::Result<cofferdam_core::Snapshot> {
    cofferdam_workspace::open_snapshot(file).await
}

/// The guest, as a static executable for the target's architecture.
pub static GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// The guest's SHA-256, in hexadecimal.
pub static GUEST_DIGEST: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
    cofferdam_core::text::hex(&<sha2::Sha256 as sha2::Digest>::digest(GUEST))
});
