//! Saved work: what a sandbox has done, kept in a store however the sandbox ended.
//!
//! A piece of work is one directory. While the sandbox runs, that holds the record and what is known of
//! the base. *Securing* the work moves the sandbox's layer there, or leaves the last checkpoint. *Sealing*
//! it compares the layer with the base once, and stores the result, after which the base is not needed.

mod applied_copy;
mod directory;
mod layer;
mod prune;
mod record;
mod recorder;
mod seal;
mod store;
mod work;

pub(crate) use directory::WorkDirectory;
pub use record::{LayerKind, LayerPlan};
pub use recorder::Recorder;
pub use store::WorkStore;
pub use work::{SavedWork, WorkState};
#[cfg(test)]
pub(crate) use {
    directory::RECORD_FILE,
    layer::{Layer, LayerFiles},
    record::{FreshCopy, Record, Summary},
};
