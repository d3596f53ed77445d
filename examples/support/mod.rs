//! What the examples use in place of a model, a person and hosted services.
#![allow(dead_code, reason = "each example uses a part")]

pub(crate) mod mock;
pub(crate) mod model;
pub(crate) mod scenes;

use std::path::Path;

use cofferdam::approval::from_fn;
use cofferdam::{Approval, Approver, BoxError};
use tempfile::TempDir;

pub(crate) type Result<T = ()> = std::result::Result<T, BoxError>;

/// A stand-in for a person, who says yes. Use a `TerminalApprover`, Slack or a webhook instead.
pub(crate) fn stand_in_approver() -> impl Approver {
    from_fn(|request| async move {
        println!("[stand-in approver] yes to: {}", request.action);
        Ok(Approval::once("the stand-in approver"))
    })
}

/// A temporary directory with these files.
pub(crate) fn directory(files: &[(&str, &str)]) -> Result<TempDir> {
    let directory = TempDir::new()?;
    for (name, content) in files {
        std::fs::write(directory.path().join(name), content)?;
    }
    Ok(directory)
}

/// Runs a script outside any sandbox, to set the scene or to check the outcome.
pub(crate) fn on_host(directory: &Path, script: &str) -> Result<String> {
    let output =
        std::process::Command::new("sh").args(["-ec", script]).current_dir(directory).output()?;
    if output.status.success() {
        Ok(String::from_utf8(output.stdout)?)
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}
