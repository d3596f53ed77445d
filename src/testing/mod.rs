//! A scripted fake, for testing an application where no real sandbox can run.
//!
//! **It runs no program and confines nothing.** Its backend is named `fake`, and its notes and its
//! enforcement say so too. The policy, the approver and the audit sink are the real ones.
//!
//! ```
//! use cofferdam::testing::{FakeBackend, Response};
//! use cofferdam::{Command, SandboxBuilder};
//!
//! # #[tokio::main] async fn main() -> cofferdam::Result<()> {
//! let fake = FakeBackend::new()
//!     .file("src/lib.rs", "fn old() {}")
//!     .on("cargo test", Response::new().stdout("1 failed").exit_code(101));
//! let sandbox = SandboxBuilder::new(fake.clone()).create().await?;
//! assert_eq!(sandbox.exec(Command::shell("cargo test")).await?.code(), Some(101));
//! assert_eq!(fake.commands(), ["cargo test"]);
//! # Ok(()) }
//! ```

mod files;
mod sandbox;
mod script;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
pub use script::Response;
use script::Script;

use crate::backend::Spec;
use crate::{Backend, Result, Sandbox, async_trait};

/// Makes fake sandboxes. Clones share one script, so keep a clone to ask what was run.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct FakeBackend {
    files: Vec<(PathBuf, Vec<u8>)>,
    script: Arc<Mutex<Script>>,
}

impl FakeBackend {
    /// A fake with an empty workspace, which refuses every command. It never reads a host directory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts a file in the workspace of each sandbox, as part of what it starts from.
    pub fn file(mut self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Self {
        self.files.push((path.as_ref().into(), content.as_ref().into()));
        self
    }

    /// Answers the command with exactly this text: a shell's script, or else the command line.
    ///
    /// Several responses to one command are given in order, and the last one then repeats. A command
    /// that has none fails with an error that names it.
    pub fn on(self, command: impl Into<String>, response: Response) -> Self {
        self.script().add(command.into(), response);
        self
    }

    /// The text of each command that has reached the fake, in order.
    pub fn commands(&self) -> Vec<String> {
        self.script().asked.clone()
    }

    fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock()
    }
}

#[async_trait]
impl Backend for FakeBackend {
    fn name(&self) -> &str {
        "fake"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        Ok(Box::new(sandbox::FakeSandbox::new(self.clone(), spec)?))
    }
}
