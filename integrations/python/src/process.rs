//! Commands, finished and running.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use cofferdam::{ByteSize, Child, ChildHandle, Error, Event, Exit, Output, Signal, TerminalSize};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tokio::sync::Mutex;

use crate::call::Call;
use crate::errors::raise;
use crate::options::seconds;
use crate::runtime::{Owned, runtime};

#[pyclass(frozen)]
pub(crate) struct Command(pub(crate) cofferdam::Command);

#[pymethods]
impl Command {
    #[new]
    #[allow(clippy::too_many_arguments, reason = "these are the keywords of run and spawn")]
    fn new(
        command: Vec<OsString>,
        cwd: Option<PathBuf>,
        env: Option<BTreeMap<OsString, OsString>>,
        timeout: Option<f64>,
        user: Option<String>,
        input: Option<PyBackedBytes>,
        stdin: bool,
        terminal: Option<(u16, u16)>,
        capture_limit: Option<u64>,
    ) -> PyResult<Self> {
        let (program, arguments) =
            command.split_first().ok_or_else(|| PyValueError::new_err("the command is empty"))?;
        let mut command = cofferdam::Command::new(program).args(arguments);
        if let Some(cwd) = cwd {
            command = command.current_dir(cwd);
        }
        if let Some(user) = user {
            command = command.user(user);
        }
        for (name, value) in env.unwrap_or_default() {
            command = command.env(name, value);
        }
        if let Some(timeout) = timeout {
            command = command.timeout(seconds("timeout", timeout).map_err(raise)?);
        }
        if stdin {
            command = command.stdin_piped();
        }
        if let Some(input) = input {
            command = command.stdin(input.to_vec());
        }
        if let Some((rows, columns)) = terminal {
            command = command.terminal(TerminalSize::new(rows, columns));
        }
        if let Some(limit) = capture_limit {
            command = command.capture_limit(ByteSize::bytes(limit));
        }
        Ok(Self(command))
    }
}

/// The code, which is negative for a signal, the limit, the duration, and each denial.
type PlainExit = (i32, Option<String>, f64, Vec<String>);

fn plain_exit(exit: &Exit) -> PlainExit {
    let code = exit.code().or(exit.signal().map(|signal| -signal)).unwrap_or_default();
    let limit = exit.limit().map(|limit| limit.to_string());
    let denials = exit.denials().iter().map(ToString::to_string).collect();
    (code, limit, exit.usage().duration.as_secs_f64(), denials)
}

/// The exit, both outputs, and whether either has a gap. A line marks the gap.
pub(crate) fn plain_output(output: &Output) -> (PlainExit, Vec<u8>, Vec<u8>, bool) {
    let [stdout, stderr] = [output.stdout(), output.stderr()].map(|part| part.bytes().to_vec());
    (plain_exit(output), stdout, stderr, output.truncated())
}

#[pyclass(frozen)]
pub(crate) struct Process {
    /// Waiting for the output takes the child, and so does detaching.
    child: Owned<Mutex<Option<Child>>>,
    handle: Owned<ChildHandle>,
}

impl Process {
    pub(crate) fn new(child: Child) -> Self {
        Self { handle: Owned::new(child.handle()), child: Owned::new(Some(child).into()) }
    }

    /// Some backends start a task for a signal.
    fn control(&self, act: impl FnOnce(&ChildHandle)) -> PyResult<()> {
        let _context = runtime()?.enter();
        act(self.handle.get()?);
        Ok(())
    }
}

#[pymethods]
impl Process {
    /// Whether it is standard error, and the data. `None` follows the last piece.
    fn read(&self) -> PyResult<Call> {
        self.child.call(|child| async move {
            let mut child = child.lock().await;
            let Some(child) = child.as_mut() else { return Ok(None) };
            Ok(match child.next_event().await? {
                Event::Stdout(data) => Some((false, data.to_vec())),
                Event::Stderr(data) => Some((true, data.to_vec())),
                _ => None,
            })
        })
    }

    fn wait(&self) -> PyResult<Call> {
        let handle = self.handle.get()?.clone();
        self.child.call(|child| async move {
            let child = child.lock().await.take();
            match child {
                Some(child) => Ok(plain_output(&child.wait_with_output().await?)),
                None => Ok((plain_exit(&handle.wait().await?), Vec::new(), Vec::new(), false)),
            }
        })
    }

    fn write(&self, data: PyBackedBytes) -> PyResult<Call> {
        let data = data.to_vec();
        self.handle.call(|handle| async move { handle.write(data).await })
    }

    fn detach(&self) -> PyResult<()> {
        let _context = runtime()?.enter();
        let busy = |_| raise(Error::invalid("call", "its output is being read"));
        if let Some(child) = self.child.get()?.try_lock().map_err(busy)?.take() {
            child.detach();
        }
        Ok(())
    }

    fn returncode(&self) -> PyResult<Option<i32>> {
        Ok(self.handle.get()?.exit().map(|exit| plain_exit(&exit).0))
    }

    fn recent_output(&self) -> PyResult<Vec<u8>> {
        Ok(self.handle.get()?.recent_output())
    }

    fn close_stdin(&self) -> PyResult<()> {
        self.control(ChildHandle::close_stdin)
    }

    fn signal(&self, number: i32) -> PyResult<()> {
        let unknown = || PyValueError::new_err("a signal's number must be from 1 to 64");
        let signal = Signal::from_number(number).ok_or_else(unknown)?;
        self.control(|handle| handle.signal(signal))
    }

    fn resize(&self, rows: u16, columns: u16) -> PyResult<()> {
        self.control(|handle| handle.resize(TerminalSize::new(rows, columns)))
    }
}
