//! Saved work: what a sandbox has done, kept in a store however the sandbox ended.
//!
//! A piece of work is one directory, whose state names its layers. While a sandbox runs on it, it also
//! has a *run*, which says where that sandbox writes. *Settling* the run makes a layer of those writes.

mod directory;
mod prune;
mod record;
mod recorder;
mod rules;
pub(crate) mod run;
mod store;
pub(crate) mod work;

pub(crate) use directory::{WorkDirectory, collect_layers, gone_is_fine, layers_in};
pub(crate) use record::{RECORD, Record};
pub use recorder::Recorder;
pub use rules::{AUDIT_LABELS, open_log};
pub use run::{LayerKind, LayerPlan};
pub use store::WorkStore;
pub use work::{SavedWork, WorkState};
