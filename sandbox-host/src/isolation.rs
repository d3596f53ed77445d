//! What the host needs of the isolation that a backend has built around a guest.

use std::any::Any;

use cofferdam_runtime::{PlatformProblem, Result, async_trait};
use cofferdam_workspace::blocking::run_blocking;

/// What you have built around the guest. Dropping it must end the sandbox too.
///
/// The guest exits when its input closes, and that ends every process in its PID namespace.
#[async_trait]
pub trait Isolation: Send {
    /// Ends the sandbox, and waits until nothing of it is left. The guest's input is closed by then.
    async fn tear_down(&mut self) -> Result<()>;

    /// Says why the guest's output has closed unasked, if you know.
    async fn explain_loss(&mut self) -> Option<String> {
        None
    }

    /// Says which problem of the platform was behind the loss just explained, if any.
    fn platform_problem(&self) -> Option<PlatformProblem> {
        None
    }
}

/// Tears the isolation down, and then lets go of what it has used. That may remove host directories.
pub(crate) async fn tear_down(
    isolation: &mut dyn Isolation,
    held: Vec<Box<dyn Any + Send + Sync>>,
) -> Result<()> {
    let ended = isolation.tear_down().await;
    if held.is_empty() {
        return ended;
    }
    let release = || {
        drop(held);
        Ok(())
    };
    ended.and(run_blocking(release).await)
}
