//! Sandboxes in Kubernetes pods. It may use the core, host, workspace, image and leftovers crates.
//!
//! ```no_run
//! use cofferdam_runtime::{Command, SandboxBuilder};
//! use cofferdam_kubernetes::KubernetesBackend;
//!
//! # async fn example() -> cofferdam_runtime::Result<()> {
//! let backend = KubernetesBackend::new("python:3").guest_image("registry.example/cofferdam-guest:1");
//! let sandbox = SandboxBuilder::new(backend).create().await?;
//! assert!(sandbox.exec(Command::new("python3").arg("-V")).await?.success());
//! # Ok(()) }
//! ```
#![cfg(any(target_os = "linux", target_os = "macos"))]
#![forbid(unsafe_code)]

mod api;
mod attach;
mod backend;
mod checks;
mod create;
mod garbage;
mod guest_image;
mod manifest;
mod network_policy;
mod pod;
mod status;

pub use backend::KubernetesBackend;
pub use checks::{Check, manifests, server_manifests};
pub use guest_image::{guest_image_name, write_guest_image};
