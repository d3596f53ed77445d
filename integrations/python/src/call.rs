//! One operation, which Python can block on or await.

use std::io::{PipeReader, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::time::Duration;

use cofferdam::{Error, Result};
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use serde::Serialize;
use tokio::task::JoinHandle;

use crate::errors::raise;
use crate::runtime::{Owned, runtime};

/// How long Ctrl-C may go unnoticed.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// What a call can return.
pub(crate) trait Value: for<'py> IntoPyObject<'py> + Send + 'static {}

impl<T: for<'py> IntoPyObject<'py> + Send + 'static> Value for T {}

type Conversion = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Work = Pin<Box<dyn Future<Output = Result<Conversion>> + Send>>;

enum State {
    Unstarted(Work),
    Running { task: JoinHandle<Result<Conversion>>, _done: PipeReader },
    Over,
}

/// Nothing happens until it is waited for or started. Cancelling it drops the operation's future.
#[pyclass(frozen)]
pub(crate) struct Call(Owned<Mutex<State>>);

impl Call {
    pub(crate) fn new<V: Value>(work: impl Future<Output = Result<V>> + Send + 'static) -> Self {
        let guarded = async {
            let value = AssertUnwindSafe(work).catch_unwind().await.map_err(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                Error::Other(format!("cofferdam has a bug: {text}").into())
            })??;
            let conversion: Conversion = Box::new(move |python| value.into_py_any(python));
            Ok(conversion)
        };
        Self(Owned::new(Mutex::new(State::Unstarted(Box::pin(guarded)))))
    }

    fn state(&self) -> PyResult<MutexGuard<'_, State>> {
        Ok(self.0.get()?.lock())
    }

    fn take(&self) -> PyResult<State> {
        Ok(std::mem::replace(&mut *self.state()?, State::Over))
    }
}

#[pymethods]
impl Call {
    /// Blocks without the GIL. An exception from a signal's handler cancels the call.
    /// A daemon thread must not call this; `wait_for` in the package says why.
    fn wait(&self, python: Python<'_>) -> PyResult<Py<PyAny>> {
        let runtime = runtime()?;
        let _context = runtime.enter();
        let State::Unstarted(mut work) = self.take()? else { return Err(used_twice()) };
        loop {
            let slice = tokio::time::timeout(SIGNAL_INTERVAL, &mut work);
            match python.detach(|| runtime.block_on(slice)) {
                Ok(result) => return result.map_err(raise)?(python),
                Err(_) => python.check_signals()?,
            }
        }
    }

    /// Runs it in the background. The descriptor becomes readable when `result` can be called.
    fn start(&self) -> PyResult<RawFd> {
        let (done, mut notifier) = std::io::pipe()?;
        let descriptor = done.as_raw_fd();
        let State::Unstarted(work) = self.take()? else { return Err(used_twice()) };
        let task = runtime()?.spawn(async move {
            let result = work.await;
            // Closing would not do, since a forked process may hold this end too. If the write fails,
            // nobody is waiting.
            notifier.write_all(b"!").ok();
            result
        });
        *self.state()? = State::Running { task, _done: done };
        Ok(descriptor)
    }

    /// Keeps the GIL, since the task has only to return by now.
    fn result(&self, python: Python<'_>) -> PyResult<Py<PyAny>> {
        let State::Running { task, .. } = self.take()? else { return Err(used_twice()) };
        let runtime = runtime()?;
        let _context = runtime.enter();
        runtime.block_on(joined(task)).map_err(raise)?(python)
    }

    fn cancel(&self) -> PyResult<()> {
        let _context = runtime()?.enter();
        if let State::Running { task, .. } = self.take()? {
            task.abort();
        }
        Ok(())
    }
}

fn used_twice() -> PyErr {
    PyRuntimeError::new_err("the call has been made already")
}

async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(Error::other)?
}

/// Finishes the work even if the call is cancelled, as saving and applying must.
pub(crate) async fn uncancellable<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    joined(tokio::spawn(work)).await
}

/// Plain values cross as JSON.
pub(crate) fn json(value: impl Serialize) -> Result<String> {
    serde_json::to_string(&value).map_err(Error::other)
}
