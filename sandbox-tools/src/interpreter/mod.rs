//! A Python session that keeps its variables from one cell to the next.

mod cell;
mod printed;
mod process;
mod tool;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use cell::{Cell, Exception, Image, Table};
use cofferdam_runtime::{Action, Error, Outcome, Result, Sandbox};
use printed::Listener;
pub use printed::Printed;
use process::{Process, Request};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
pub(crate) use tool::RunPython;

use crate::tool::Tool;

const LARGEST_OUTPUT: usize = 8 << 20;

/// A Python session in a sandbox, which needs only `python3` there. Clones share it.
///
/// The session starts with the first cell, and again after a crash. Each cell passes the gate as the
/// tool `run_python`, with its code.
#[derive(Clone)]
pub struct Interpreter {
    sandbox: Arc<dyn Sandbox>,
    session: Arc<PythonSession>,
}

impl Interpreter {
    /// A session in this sandbox, which may be boxed or shared.
    pub fn new(sandbox: impl Into<Arc<dyn Sandbox>>) -> Self {
        Self { sandbox: sandbox.into(), session: Arc::default() }
    }

    /// Works like [`new`](Self::new), for a session that starts in this directory, with these variables.
    pub fn in_directory(
        sandbox: impl Into<Arc<dyn Sandbox>>,
        directory: impl AsRef<Path>,
        env: BTreeMap<String, String>,
    ) -> Self {
        let directory = Some(directory.as_ref().into());
        let session = Arc::new(PythonSession { directory, env, ..PythonSession::default() });
        Self { sandbox: sandbox.into(), session }
    }

    /// Runs a cell, after those that are waiting. An exception is part of the result, and no error.
    ///
    /// The cell is interrupted after `timeout`, or the sandbox's time-out for commands if that is
    /// shorter, or when the future is dropped.
    pub async fn run(&self, code: &str, timeout: Duration) -> Result<Cell> {
        self.pass_and_run(Request::plain(code), timeout).await
    }

    /// Works like [`run`](Self::run), with variables for this cell alone. Its lines also go to `printed` as they
    /// come, up to 8 MiB. What it writes to `sys.stderr` goes only there.
    pub async fn run_streaming(
        &self,
        code: &str,
        timeout: Duration,
        env: BTreeMap<String, String>,
        printed: mpsc::UnboundedSender<Printed>,
    ) -> Result<Cell> {
        let listener = Some(Listener::new(printed, LARGEST_OUTPUT));
        self.pass_and_run(Request { code: code.into(), env, listener }, timeout).await
    }

    async fn pass_and_run(&self, request: Request, timeout: Duration) -> Result<Cell> {
        let action = Action::tool(RunPython::NAME).with_input(&request.code);
        let permit = crate::toolbox::admit(self.sandbox.gate(), action).await?;
        let cell = self.session.run(&*self.sandbox, request, timeout, LARGEST_OUTPUT).await;
        let is_success = cell.as_ref().is_ok_and(Cell::success);
        permit.finish(if is_success { Outcome::Success } else { Outcome::Failure }).await?;
        cell
    }

    /// Raises `KeyboardInterrupt` in the cell that is running. The variables stay, unless the cell
    /// ignores that for five seconds and is killed.
    pub fn interrupt(&self) {
        self.session.interrupts.send_replace(());
    }

    /// Ends the session once its cell has ended, so that the next cell starts afresh.
    pub async fn restart(&self) {
        self.session.restart().await;
    }
}

cofferdam_runtime::debug_shows!(Interpreter, sandbox);

#[derive(Default)]
pub(crate) struct PythonSession {
    state: Arc<Mutex<SessionState>>,
    interrupts: watch::Sender<()>,
    directory: Option<PathBuf>,
    env: BTreeMap<String, String>,
}

#[derive(Default)]
struct SessionState {
    process: Option<Process>,
    /// What ended the last process, until a caller has been told.
    unreported_crash: Option<String>,
}

impl PythonSession {
    async fn restart(&self) {
        *self.state.lock().await = SessionState::default();
    }

    async fn run(
        &self,
        sandbox: &dyn Sandbox,
        request: Request,
        timeout: Duration,
        budget: usize,
    ) -> Result<Cell> {
        let timeout = sandbox.limits().command_timeout().map_or(timeout, |most| most.min(timeout));
        let in_use = cofferdam_runtime::remote::begin_use(sandbox)?;
        let mut state = self.state.clone().lock_owned().await;
        let mut interrupts = self.interrupts.subscribe();
        if let Some(process) = &mut state.process
            && let Some(crash) = process.catch_up().await?
        {
            *state = SessionState { process: None, unreported_crash: Some(crash) };
        }
        let mut process = match state.process.take() {
            Some(process) => process,
            None => Process::start(sandbox, self, budget).await?,
        };

        // The cell runs on a task of its own, so that dropping this future leaves the session in order.
        let (mut reply, result) = oneshot::channel();
        tokio::spawn(async move {
            let _in_use = in_use;
            let interrupted = async {
                tokio::select! {
                    _ = interrupts.changed() => {}
                    () = reply.closed() => {}
                }
            };
            let mut cell = process.run(request, timeout, interrupted).await;
            if let Ok(cell) = &mut cell {
                cell.earlier_crash = state.unreported_crash.take();
                state.process = cell.crash.is_none().then_some(process);
            }
            if let Err(Ok(unseen)) = reply.send(cell) {
                state.unreported_crash = unseen.crash.or(unseen.earlier_crash);
            }
        });
        result.await.map_err(Error::other)?
    }
}
