//! The builder, the gate and the pool, and the [`Sandbox`] that they hand out. It may use the core crate,
//! which it re-exports for our other crates, and has no code for any one system.
//!
//! A backend supplies a sandbox, and [`SandboxBuilder`] wraps it so that every [`Action`] passes the
//! [`Gate`]. Applications get all this through the `cofferdam` crate.
//!
//! ```
//! use cofferdam_runtime::{Backend, Command, Result, SandboxBuilder};
//!
//! async fn greet(backend: impl Backend + 'static) -> Result<String> {
//!     let sandbox = SandboxBuilder::new(backend).create().await?;
//!     Ok(sandbox.exec(Command::shell("echo hello")).await?.stdout().to_string())
//! }
//! ```
#![forbid(unsafe_code)]

mod apart;
mod auto;
pub mod backend;
mod builder;
mod capacity;
mod changes;
mod child;
mod command;
mod demands;
pub mod directories;
mod ending;
mod events;
mod file_streams;
mod forward;
mod gate;
pub mod leaves;
mod output;
mod pool;
mod progress;
pub mod remote;
mod remotes;
mod sandbox;
pub mod secrets;
mod snapshot;
mod spec;
mod sync;
mod volume;
mod workspace;

pub use apart::passes_through;
pub use auto::AutoBackend;
pub use backend::Backend;
pub use builder::SandboxBuilder;
pub use bytes::Bytes;
pub use capacity::Capacity;
pub use changes::Changes;
pub use child::{Child, ChildHandle, Event};
pub use cofferdam_core::*;
pub use command::{Command, Signal, TerminalSize};
pub use ending::Ending;
pub use events::EventStream;
pub use file_streams::{FileReader, FileWriter};
pub use forward::ForwardedPort;
pub use gate::{Gate, Governance, Permit, StoredRules};
pub use output::{Captured, Output};
pub use pool::Pool;
pub use progress::{WorkProgress, WorkStage};
pub use sandbox::{Copying, Sandbox};
pub use snapshot::Snapshot;
pub use sync::{SyncOptions, Synced};
pub use workspace::{GitSource, HOME, WORKSPACE, Workspace, WorkspaceSource, normalize};
