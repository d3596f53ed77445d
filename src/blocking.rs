//! A sandbox for programs that have no async runtime.
//!
//! ```no_run
//! use cofferdam::{Command, ProcessBackend, SandboxBuilder, blocking};
//!
//! let sandbox = blocking::Sandbox::create(&SandboxBuilder::new(ProcessBackend::new()))?;
//! sandbox.write("hello.sh", "echo hello")?;
//! println!("{}", sandbox.exec(Command::shell("sh hello.sh"))?.stdout());
//!
//! // Every other call works through `wait`.
//! blocking::wait(sandbox.as_async().set_mode("hello.sh", 0o755))?;
//! # Ok::<(), cofferdam::Error>(())
//! ```

use std::path::Path;
use std::sync::OnceLock;

use tokio::runtime::{Builder, Runtime};

use crate::{Changes, Command, Error, Metadata, Output, Report, Result, SandboxBuilder};

/// One thread serves all sandboxes between calls. It is never stopped, since a sandbox that has been
/// dropped may still be saving its work.
fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let mut builder = Builder::new_multi_thread();
    let built = builder.worker_threads(1).thread_name("cofferdam").enable_all().build();
    let built = built.map_err(Error::other)?;
    if let Err(spare) = RUNTIME.set(built) {
        spare.shutdown_background();
    }
    runtime()
}

/// Blocks this thread until any call of this library has finished, such as one on [`Changes`].
pub fn wait<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let _context = runtime()?.enter();
    // Tokio's own `block_on` would panic on a thread that belongs to another runtime.
    futures_executor::block_on(tokio::task::unconstrained(call))
}

/// A [`Sandbox`](crate::Sandbox) whose calls block. Dropping it ends it.
#[derive(Debug)]
pub struct Sandbox {
    /// A sandbox must be dropped inside its runtime, so `drop` takes it out of this list of one.
    inner: Vec<Box<dyn crate::Sandbox>>,
}

impl Sandbox {
    /// Creates a sandbox as [`SandboxBuilder::create`] does.
    pub fn create(builder: &SandboxBuilder) -> Result<Self> {
        Ok(Self { inner: vec![wait(builder.create())?] })
    }

    /// The sandbox itself, for its facts and for the calls that you give to [`wait`].
    pub fn as_async(&self) -> &dyn crate::Sandbox {
        &*self.inner[0]
    }

    /// Runs a command to its end, and captures its output.
    pub fn exec(&self, command: Command) -> Result<Output> {
        wait(self.as_async().exec(command))
    }

    /// Reads a file of up to 256 MiB.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        wait(self.as_async().read(path))
    }

    /// Creates or replaces a file, making its parent directories.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        wait(self.as_async().write(path, content))
    }

    /// Describes the entries of a directory, sorted by name.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<Metadata>> {
        wait(self.as_async().list(path))
    }

    /// Copies out what has changed in the workspace.
    pub fn changes(&self) -> Result<Changes> {
        wait(self.as_async().changes())
    }

    /// Ends every process and removes every trace, but for work that is to be saved.
    pub fn destroy(&self) -> Result<Report> {
        wait(self.as_async().destroy())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _context = runtime().map(Runtime::enter);
        self.inner.clear();
    }
}
