//! Serves a sandbox over any byte stream, and is an ordinary `Sandbox` at the other end. It may use the
//! core and workspace crates.
//!
//! The policy, the approver and the audit log stay with the [`Server`], so no client can skip them.
//! Clients come and go. The sandbox and its background processes stay for as long as the server does.
//!
//! ```
//! use cofferdam_runtime::{Command, Result, Sandbox};
//! use cofferdam_remote::{Registry, Server};
//!
//! async fn in_one_process(sandbox: Box<dyn Sandbox>, registry: &Registry) -> Result<()> {
//!     Server::new(sandbox).serve_all(&registry.listen("dev").await?).await
//! }
//!
//! async fn in_another(registry: &Registry) -> Result<()> {
//!     let sandbox = registry.connect("dev").await?;
//!     println!("{}", sandbox.exec(Command::new("ls")).await?.stdout());
//!     Ok(())
//! }
//! ```
#![cfg(any(target_os = "linux", target_os = "macos"))]
#![forbid(unsafe_code)]

mod amendment;
mod approvals;
mod client;
mod protocol;
mod registry;
mod server;
mod transport;

pub use amendment::{Amender, Amendment};
pub use approvals::{ApprovalQueue, WaitingApproval};
pub use client::RemoteSandbox;
pub use protocol::BackgroundProcess;
pub use registry::{Listener, Registry};
pub use server::Server;

/// A way in to the private parser, for `scripts/fuzz`.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    let mut buffer = bytes.into();
    while let Ok(Some(_)) = transport::decode::<protocol::Call>(&mut buffer) {}
}
