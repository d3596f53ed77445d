//! The user's directory behind a sandbox: freezing it without its secrets, the changes to it, applying
//! and syncing them, saved work and snapshots. It may use the runtime, layers, leftovers, policy and audit crates.
//!
//! It reaches a sandbox only through [`SandboxFiles`], and trusts nothing that comes from there.
//! Applications use [`WorkStore`] and [`SavedWork`] through the `cofferdam` crate. The rest serves
//! cofferdam's own backends, and changes with them.
//!
//! ```
//! use cofferdam_workspace::is_likely_secret;
//!
//! assert!(is_likely_secret("project/.env".as_ref()));
//! assert!(!is_likely_secret("project/README.md".as_ref()));
//! ```
#![forbid(unsafe_code)]

mod apply;
pub mod blocking;
mod changes;
mod entry;
mod freeze;
#[cfg(fuzzing)]
pub mod fuzz;
mod git;
mod ledger;
mod legacy;
mod live;
mod patch;
pub mod placement;
mod private;
mod sandbox_files;
mod saved;
mod scan;
mod snapshot;
mod source;
mod state;
mod sweep;
mod sync;
#[cfg(test)]
mod tests;
mod timeline;

pub use cofferdam_layers::{HostDir, Stamp, Timestamp};
pub use entry::{Entry, EntryKind, tar_header};
pub use git::config::without_logins;
pub use git::control::is_control_file;
pub use git::host_git;
pub use git::link::LINKED_GIT;
pub use git::remotes::{Remotes, remotes_of};
pub use git::settings::GitSettings;
pub use live::{Collector, CollectorOptions, WriteMode};
pub use sandbox_files::{EntrySink, Outgoing, SandboxFiles};
pub use saved::{
    AUDIT_LABELS, LayerKind, LayerPlan, Recorder, SavedWork, WorkState, WorkStore, open_log,
};
pub use scan::{Edits, HostWorkspace, Survey, homes, is_likely_secret};
pub use snapshot::{Environment, open_snapshot};
pub use source::{WorkspaceFiles, users_store};
pub use state::Part;
pub use sweep::{holds_kept_work, sweep};
pub use timeline::{Listing, StepKeeper, Travel};
