//! The threads that serve all sandboxes, which do not survive `fork()`.

use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::call::{Call, Value};

const WORKERS: usize = 2;
const AFTER_FORK: &str = "cofferdam cannot be used in a process that was forked after its first use; \
    start workers with the \"spawn\" or \"forkserver\" method of multiprocessing";

/// The runtime, and the id of the process that has its threads.
static RUNTIME: OnceLock<(Runtime, u32)> = OnceLock::new();

pub(crate) fn runtime() -> PyResult<&'static Runtime> {
    match RUNTIME.get() {
        Some((runtime, owner)) if *owner == std::process::id() => Ok(runtime),
        Some(_) => Err(PyRuntimeError::new_err(AFTER_FORK)),
        None => {
            let mut builder = Builder::new_multi_thread();
            let built =
                builder.worker_threads(WORKERS).thread_name("cofferdam").enable_all().build()?;
            RUNTIME.get_or_init(|| (built, std::process::id()));
            runtime()
        }
    }
}

/// A value that belongs to the runtime. It is dropped inside that, and never in a forked process, where
/// dropping it would end the parent's sandbox.
pub(crate) struct Owned<T: ?Sized>(Option<Arc<T>>);

impl<T> Owned<T> {
    pub(crate) fn new(value: T) -> Self {
        Arc::new(value).into()
    }
}

impl<T: ?Sized> From<Arc<T>> for Owned<T> {
    fn from(value: Arc<T>) -> Self {
        Self(Some(value))
    }
}

impl<T: ?Sized> Owned<T> {
    pub(crate) fn get(&self) -> PyResult<&Arc<T>> {
        runtime()?;
        self.0.as_ref().ok_or_else(|| PyRuntimeError::new_err("the object is being dropped"))
    }

    /// Makes a call that works on the value.
    pub(crate) fn call<F, V>(&self, work: impl FnOnce(Arc<T>) -> F) -> PyResult<Call>
    where
        F: Future<Output = cofferdam::Result<V>> + Send + 'static,
        V: Value,
    {
        Ok(Call::new(work(self.get()?.clone())))
    }
}

impl<T: ?Sized> Drop for Owned<T> {
    fn drop(&mut self) {
        match runtime() {
            Ok(runtime) => {
                let _context = runtime.enter();
                self.0 = None;
            }
            Err(_) => std::mem::forget(self.0.take()),
        }
    }
}
