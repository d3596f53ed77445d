//! Directories that never change, and stacks of them. It may use the core and leftovers crates, and
//! knows neither git nor sandboxes.
//!
//! A *layer* is a directory of plain files, with an index of its paths and removals. A [`Snapshot`] is a
//! stack of layers, and shows one tree. To change that tree, edit a copy of it in memory, write any new
//! content to a [`Draft`], and publish the draft. The differences then become one more layer.
//!
//! This crate serves cofferdam's other crates, and changes with them.
//!
//! ```
//! use cofferdam_layers::{LayerStore, Node, Snapshot};
//!
//! let directory = tempfile::tempdir()?;
//! let draft = LayerStore::open(directory.path())?.draft();
//! let mut tree = Snapshot::default().tree().clone();
//! let notes = draft.add("docs/notes".as_ref(), 0o644, &b"done"[..])?;
//! tree.put("docs/notes".as_ref(), Some(Node::File(notes)));
//!
//! let snapshot = draft.publish(&Snapshot::default(), &tree)?;
//! assert_eq!(snapshot.tree().read("docs/notes".as_ref())?, Some(b"done".into()));
//! # Ok::<(), std::io::Error>(())
//! ```
#![forbid(unsafe_code)]

mod adopt;
mod copy;
mod delta;
mod draft;
pub mod format;
mod host_dir;
mod index;
mod layer;
mod node;
pub mod paths;
mod series;
mod snapshot;
mod store;
pub mod sys;
#[cfg(test)]
mod tests;
mod time;
mod tree;

pub use adopt::read_in_place;
pub use copy::{SparseWriter, copy_content};
pub use draft::{Draft, NewFile};
pub use host_dir::{HostDir, Status, file_type, is_missing};
pub use node::{Content, Kept, Node, RegularFile, Stamp};
pub use series::Series;
pub use snapshot::Snapshot;
pub use store::{LayerStore, TEMPORARY_LABEL};
pub use time::Timestamp;
pub use tree::{Directory, Unequal};
