//! Sandboxes in microVMs, each with a kernel of its own. It may use the core, host, workspace,
//! image and leftovers crates.
//!
//! ```no_run
//! use cofferdam_runtime::{Command, SandboxBuilder};
//! use cofferdam_vm::VmBackend;
//!
//! # async fn example() -> cofferdam_runtime::Result<()> {
//! let sandbox = SandboxBuilder::new(VmBackend::new("python.tar")).create().await?;
//! assert!(sandbox.exec(Command::new("python3").arg("-V")).await?.success());
//! # Ok(()) }
//! ```
#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod backend;
mod create;
mod ext4;
mod kernel;
mod machine;
mod programs;
mod qemu;
mod root;

pub use backend::{Accelerator, VmBackend};
