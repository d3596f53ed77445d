//! A sandbox, and the small handles that it gives out.

use std::path::PathBuf;
use std::sync::Arc;

use cofferdam::config::Machine;
use cofferdam::storage::Store;
use cofferdam::{Copying, EventStream, ForwardedPort, SyncOptions, WorkspaceSource};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde_json::json;
use tokio::sync::Mutex;

use crate::call::{Call, json, uncancellable};
use crate::errors::raise;
use crate::options::{Options, Policy, seconds};
use crate::process::{Command, Process, plain_output};
use crate::runtime::{Owned, runtime};
use crate::work::Changes;

#[pyclass(frozen, weakref)]
pub(crate) struct Sandbox(pub(crate) Owned<dyn cofferdam::Sandbox>);

impl From<Box<dyn cofferdam::Sandbox>> for Sandbox {
    fn from(sandbox: Box<dyn cofferdam::Sandbox>) -> Self {
        Self(Arc::<dyn cofferdam::Sandbox>::from(sandbox).into())
    }
}

#[pymethods]
impl Sandbox {
    #[staticmethod]
    fn create(options: &Bound<'_, PyAny>) -> PyResult<Call> {
        let _context = runtime()?.enter();
        let machine = Machine::read().map_err(raise)?;
        let builder = options.extract::<Options<'_>>()?.builder(machine.clone())?;
        Ok(Call::new(async move {
            let sandbox: Arc<dyn cofferdam::Sandbox> = builder.create().await?.into();
            machine.follow(&sandbox, |note| eprintln!("cofferdam: {note}"));
            Ok(Self(sandbox.into()))
        }))
    }

    #[staticmethod]
    fn connect(name: String) -> Call {
        Call::new(async move {
            let sandbox: Box<dyn cofferdam::Sandbox> =
                Box::new(crate::named::open(&name)?.connect().await?);
            Ok(Self::from(sandbox))
        })
    }

    fn facts(&self) -> PyResult<String> {
        let sandbox = self.0.get()?;
        let hidden: Vec<_> = sandbox.hidden().iter().map(|path| path.to_string_lossy()).collect();
        let facts = json!({
            "id": sandbox.id(),
            "work_id": sandbox.work_id(),
            "backend": sandbox.backend(),
            "hidden": hidden,
            "notes": sandbox.notes(),
            "enforcement": sandbox.enforcement(),
        });
        Ok(facts.to_string())
    }

    fn directories(&self) -> PyResult<(PathBuf, Option<PathBuf>)> {
        let sandbox = self.0.get()?;
        Ok((sandbox.workspace().into(), sandbox.host_directory().map(Into::into)))
    }

    fn ending(&self) -> PyResult<Option<String>> {
        Ok(self.0.get()?.ending().map(|ending| ending.to_string()))
    }

    fn run(&self, command: &Command) -> PyResult<Call> {
        let command = command.0.clone();
        self.0.call(|sandbox| async move { Ok(plain_output(&sandbox.exec(command).await?)) })
    }

    fn spawn(&self, command: &Command) -> PyResult<Call> {
        let command = command.0.clone();
        self.0.call(|sandbox| async move { sandbox.spawn(command).await.map(Process::new) })
    }

    fn read(&self, path: PathBuf) -> PyResult<Call> {
        self.0.call(|sandbox| async move { sandbox.read(path).await })
    }

    fn read_range(&self, path: PathBuf, offset: u64, length: u64) -> PyResult<Call> {
        self.0.call(|sandbox| async move { sandbox.read_range(path, offset, length).await })
    }

    fn write(&self, path: PathBuf, data: PyBackedBytes) -> PyResult<Call> {
        let data = data.to_vec();
        self.0.call(|sandbox| async move { sandbox.write(path, data).await })
    }

    fn append(&self, path: PathBuf, data: PyBackedBytes) -> PyResult<Call> {
        let data = data.to_vec();
        self.0.call(|sandbox| async move { sandbox.append(path, data).await })
    }

    fn stat(&self, path: PathBuf, follow_symlinks: bool) -> PyResult<Call> {
        self.0.call(|sandbox| async move {
            match follow_symlinks {
                true => json(sandbox.stat_target(path).await?),
                false => json(sandbox.stat(path).await?),
            }
        })
    }

    fn list(&self, path: PathBuf) -> PyResult<Call> {
        self.0.call(|sandbox| async move { json(sandbox.list(path).await?) })
    }

    fn remove(&self, path: PathBuf) -> PyResult<Call> {
        self.0.call(|sandbox| async move { sandbox.remove(path).await })
    }

    fn create_dir(&self, path: PathBuf) -> PyResult<Call> {
        self.0.call(|sandbox| async move { sandbox.create_dir(path).await })
    }

    fn rename(&self, source: PathBuf, destination: PathBuf) -> PyResult<Call> {
        self.0.call(|sandbox| async move { sandbox.rename(source, destination).await })
    }

    fn set_mode(&self, path: PathBuf, mode: u32) -> PyResult<Call> {
        self.0.call(|sandbox| async move { sandbox.set_mode(path, mode).await })
    }

    fn real_path(&self, path: PathBuf) -> PyResult<Call> {
        self.0.call(|sandbox| async move { Ok(sandbox.real_path(path).await?.into_os_string()) })
    }

    fn copy_in(&self, host: PathBuf, path: PathBuf) -> PyResult<Call> {
        self.0.call(|sandbox| async move { json(sandbox.copy_in(host, path).await?) })
    }

    fn copy_out(&self, path: PathBuf, host: PathBuf) -> PyResult<Call> {
        self.0.call(|sandbox| async move { json(sandbox.copy_out(path, host).await?) })
    }

    fn changes(&self) -> PyResult<Call> {
        self.0.call(|sandbox| async move {
            let directory = sandbox.host_directory().map(Into::into);
            Ok(Changes::new(sandbox.changes().await?, directory))
        })
    }

    fn sync(&self, ignored: bool) -> PyResult<Call> {
        let options = SyncOptions::new().include_ignored(ignored);
        self.0.call(|sandbox| uncancellable(async move { json(sandbox.sync(&options).await?) }))
    }

    fn needs_sync(&self) -> PyResult<Call> {
        self.0.call(|sandbox| async move { sandbox.needs_sync().await })
    }

    fn resume_work(&self, work: &Changes) -> PyResult<Call> {
        let work = work.changes.get()?.clone();
        self.0.call(|sandbox| async move { sandbox.resume_work(&work).await })
    }

    fn history(&self) -> PyResult<Call> {
        self.0.call(|sandbox| async move { json(sandbox.history().await?) })
    }

    fn changes_in(&self, step: u64) -> PyResult<Call> {
        self.0
            .call(|sandbox| async move { Ok(Changes::new(sandbox.changes_in(step).await?, None)) })
    }

    fn rewind(&self, step: u64) -> PyResult<Call> {
        self.0.call(|sandbox| uncancellable(async move { json(sandbox.rewind(step).await?) }))
    }

    fn revert(&self, step: u64) -> PyResult<Call> {
        self.0.call(|sandbox| uncancellable(async move { json(sandbox.revert(step).await?) }))
    }

    fn snapshot(&self, environment: bool, step: Option<u64>) -> PyResult<Call> {
        self.0.call(|sandbox| async move {
            Ok(Snapshot(Owned::new(copy(sandbox.snapshot(), environment, step).await?)))
        })
    }

    fn restore(&self, snapshot: &Snapshot) -> PyResult<Call> {
        let snapshot = snapshot.0.get()?.clone();
        self.0.call(|sandbox| async move { sandbox.restore(&snapshot).await })
    }

    fn fork(&self, environment: bool, step: Option<u64>) -> PyResult<Call> {
        self.0.call(|sandbox| async move {
            copy(sandbox.fork(), environment, step).await.map(Self::from)
        })
    }

    fn replace_policy(&self, policy: &Policy) -> PyResult<Call> {
        let rules = policy.rules();
        self.0.call(|sandbox| async move { sandbox.gate().replace_policy(rules).await })
    }

    fn extend_lifetime(&self, by: f64) -> PyResult<Call> {
        let by = seconds("extension", by).map_err(raise)?;
        self.0.call(|sandbox| async move { sandbox.extend_lifetime(by).await })
    }

    fn forward_port(&self, port: u16, host_port: u16) -> PyResult<Call> {
        self.0.call(|sandbox| async move {
            let forwarded = sandbox.forward_port(port, host_port).await?;
            let port = forwarded.address().port();
            Ok(Port { port, forwarded: Owned::new(Some(forwarded).into()) })
        })
    }

    fn usage(&self) -> PyResult<Call> {
        self.0.call(|sandbox| async move {
            let current = sandbox.current_usage().await?;
            Ok((current.memory.as_u64(), current.disk.as_u64(), current.processes))
        })
    }

    fn events(&self) -> PyResult<Call> {
        self.0.call(|sandbox| async move { Ok(Events(Owned::new(sandbox.events().await?.into()))) })
    }

    /// Sees to it that the work outlives the sandbox, and returns its id if there is any.
    fn keep_work(&self) -> PyResult<Call> {
        self.0.call(|sandbox| {
            uncancellable(async move {
                let source = sandbox.info().spec().workspace().source();
                let is_in_place =
                    matches!(source, WorkspaceSource::ReadOnly(_) | WorkspaceSource::ReadWrite(_));
                if is_in_place || sandbox.changed_files().await?.is_empty() {
                    return Ok(None);
                }
                if let Some(id) = sandbox.work_id() {
                    return Ok(Some(id.to_owned()));
                }
                Store::of_user()?.work().save(&*sandbox).await?;
                Ok(Some(sandbox.id().to_string()))
            })
        })
    }

    fn stop(&self) -> PyResult<Call> {
        self.0.call(|sandbox| uncancellable(async move { sandbox.stop().await.map(drop) }))
    }

    fn destroy(&self) -> PyResult<Call> {
        self.0.call(|sandbox| uncancellable(async move { sandbox.destroy().await.map(drop) }))
    }
}

fn copy<T>(copying: Copying<'_, T>, environment: bool, step: Option<u64>) -> Copying<'_, T> {
    let copying = copying.include_environment(environment);
    match step {
        Some(step) => copying.at_step(step),
        None => copying,
    }
}

#[pyclass(frozen)]
pub(crate) struct Snapshot(pub(crate) Owned<cofferdam::Snapshot>);

#[pymethods]
impl Snapshot {
    #[staticmethod]
    fn open(file: PathBuf) -> Call {
        Call::new(async { Ok(Self(Owned::new(cofferdam::storage::open_snapshot(file).await?))) })
    }

    fn save(&self, file: PathBuf) -> PyResult<Call> {
        self.0.call(|snapshot| async move { snapshot.save(file).await })
    }
}

#[pyclass(frozen)]
pub(crate) struct Events(Owned<Mutex<EventStream>>);

#[pymethods]
impl Events {
    fn next(&self) -> PyResult<Call> {
        self.0.call(|events| async move {
            events.lock().await.next().await.transpose()?.map(json).transpose()
        })
    }
}

/// A port of a sandbox, on the host's loopback. It stays open for as long as this object lives.
#[pyclass(frozen, module = "cofferdam")]
pub(crate) struct Port {
    /// Its number on 127.0.0.1.
    #[pyo3(get)]
    port: u16,
    forwarded: Owned<parking_lot::Mutex<Option<ForwardedPort>>>,
}

#[pymethods]
impl Port {
    /// Closes it, with all of its connections.
    fn close(&self) -> PyResult<()> {
        let _context = runtime()?.enter();
        *self.forwarded.get()?.lock() = None;
        Ok(())
    }
}
