//! The backend that needs only a Linux kernel: no root, no daemon and no helper program. It may use
//! the core, host, workspace, image and leftovers crates.
//!
//! This crate looks at the host and draws up a plan; the guest builds it, in a process of its own.
//!
//! ```
//! use cofferdam_runtime::{Command, SandboxBuilder};
//! use cofferdam_process::ProcessBackend;
//!
//! # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
//! let sandbox = SandboxBuilder::new(ProcessBackend::new()).create().await?;
//! let output = sandbox.exec(Command::new("whoami")).await?;
//! assert_eq!(output.stdout().bytes(), b"sandbox\n");
//! sandbox.destroy().await
//! # })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend;
mod cgroup;
mod enforcement;
mod etc;
#[cfg_attr(not(feature = "images"), path = "no_image.rs")]
mod image;
mod kept;
mod kernel;
mod landlock_tier;
mod layout;
mod mounts;
mod packaged;
mod plan;
mod scratch;
mod shell;
mod socket;
mod spare;
mod stragglers;
mod supervisor;
mod survey;
mod toolchains;

pub use backend::{ProcessBackend, Tier};
