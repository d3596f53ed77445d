//! Sandboxes in hardened containers, on Docker or Podman. It may use the core, host,
//! workspace, image and leftovers crates.
//!
//! ```no_run
//! use cofferdam_runtime::{Command, SandboxBuilder};
//! use cofferdam_docker::DockerBackend;
//!
//! # async fn example() -> cofferdam_runtime::Result<()> {
//! let sandbox = SandboxBuilder::new(DockerBackend::new("python:3")).create().await?;
//! assert!(sandbox.exec(Command::new("python3").arg("-V")).await?.success());
//! # Ok(()) }
//! ```
#![cfg(any(target_os = "linux", target_os = "macos"))]
#![forbid(unsafe_code)]

mod backend;
mod container;
mod create;
mod engine;
mod garbage;
mod image;
mod mounts;
mod options;
mod root;

pub use backend::DockerBackend;
pub use cofferdam_image::{Progress, Pull};
