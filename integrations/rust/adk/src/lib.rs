//! cofferdam sandboxes behind the sandbox traits of adk-rust.
//!
//! [`CofferdamClient`] gives an agent a workspace for a whole run, through `SandboxRunner`.
//! [`CofferdamBackend`] runs single snippets, through `SandboxTool`.
//!
//! ```no_run
//! # use {adk_sandbox::workspace::*, std::sync::Arc};
//! use cofferdam::{ProcessBackend, SandboxBuilder, Workspace};
//!
//! let builder = SandboxBuilder::new(ProcessBackend::new())
//!     .workspace(Workspace::copy_on_write("."))
//!     .save_work_in("/var/lib/my-agent/work");
//! let client = Arc::new(cofferdam_adk::CofferdamClient::new(builder));
//! let config = SandboxConfig::new(client, Manifest::new(vec![]), [Capability::Shell].into());
//! ```

mod backend;
mod client;
mod session;

use adk_sandbox::SandboxError;
pub use backend::CofferdamBackend;
pub use client::CofferdamClient;
use cofferdam::{Error, Output};

fn convert(error: Error) -> SandboxError {
    let message = error.to_string();
    match error {
        Error::Denied(_) => SandboxError::PolicyViolation(message),
        Error::Invalid { .. } => SandboxError::InvalidRequest(message),
        Error::Unavailable { .. } | Error::Unenforceable { .. } | Error::ProgramNotFound { .. } => {
            SandboxError::BackendUnavailable(message)
        }
        _ => SandboxError::ExecutionFailed(message),
    }
}

/// The status that a shell would report.
fn status_of(output: &Output) -> i32 {
    output.code().or(output.signal().map(|signal| 128 + signal)).unwrap_or(-1)
}

/// Standard error, and then what the model cannot tell from it: denials and limits.
fn stderr_of(output: &Output) -> String {
    let mut text = output.stderr().to_string();
    for denial in output.denials() {
        text += &format!("[{denial}]\n");
    }
    if let Some(limit) = output.limit() {
        text += &format!("[the sandbox's {limit} limit was reached]\n");
    }
    text
}
