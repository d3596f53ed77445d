//! Changes, and the store that work is saved in.

use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use cofferdam::config::Machine;
use cofferdam::storage::{self, SavedWork, WorkStore};
use cofferdam::{ApplyOptions, Error, Result};
use pyo3::prelude::*;

use crate::call::{Call, json, uncancellable};
use crate::errors::raise;
use crate::runtime::Owned;
use crate::sandbox::Snapshot;

#[pyclass(frozen)]
pub(crate) struct Changes {
    pub(crate) changes: Owned<cofferdam::Changes>,
    /// The host directory that the work started on.
    #[pyo3(get)]
    directory: Option<PathBuf>,
}

impl Changes {
    pub(crate) fn new(changes: cofferdam::Changes, directory: Option<PathBuf>) -> Self {
        Self { changes: Owned::new(changes), directory }
    }
}

#[pymethods]
impl Changes {
    fn describe(&self) -> PyResult<String> {
        let changes = self.changes.get()?;
        let all: Vec<_> = changes.iter().chain(changes.withheld()).collect();
        json((all, changes.notes())).map_err(raise)
    }

    fn patch(&self, ignored: bool) -> PyResult<Call> {
        let options = ApplyOptions::new().include_ignored(ignored);
        self.changes.call(|changes| async move { changes.select(&options).patch().await })
    }

    fn apply(
        &self,
        directory: PathBuf,
        paths: Option<Vec<PathBuf>>,
        merge: bool,
        ignored: bool,
        branch: Option<String>,
        approved_by: Option<String>,
    ) -> PyResult<Call> {
        let mut options = ApplyOptions::new().merge(merge).include_ignored(ignored);
        if let Some(paths) = paths {
            options = options.only(paths);
        }
        if let Some(branch) = branch {
            options = options.branch(branch);
        }
        if let Some(person) = approved_by {
            options = options.approved_by(person);
        }
        self.changes.call(|changes| {
            uncancellable(async move { json(changes.apply(directory, &options).await?) })
        })
    }
}

#[pyclass(frozen)]
pub(crate) struct Store(Owned<WorkStore>);

#[pymethods]
impl Store {
    #[new]
    fn new(directory: Option<PathBuf>) -> PyResult<Self> {
        let store = directory.map_or_else(storage::Store::of_user, storage::Store::open);
        Ok(Self(Owned::new(store.map_err(raise)?.work().clone())))
    }

    fn list(&self) -> PyResult<Call> {
        self.0.call(|store| async move {
            Ok(store.list().await?.iter().map(describe).collect::<Vec<_>>())
        })
    }

    fn contains(&self, id: String) -> PyResult<bool> {
        Ok(self.0.get()?.contains(id))
    }

    fn changes(&self, id: String) -> PyResult<Call> {
        self.0.call(|store| async move {
            let work = Machine::read()?.govern(find(&store, &id).await?)?;
            Ok(Changes::new(work.changes().await?, work.directory().map(Into::into)))
        })
    }

    fn history(&self, id: String) -> PyResult<Call> {
        self.0.call(|store| async move { json(find(&store, &id).await?.history().await?) })
    }

    fn changes_in(&self, id: String, step: u64) -> PyResult<Call> {
        self.0.call(|store| async move {
            Ok(Changes::new(find(&store, &id).await?.changes_in(step).await?, None))
        })
    }

    fn report(&self, id: String) -> PyResult<Call> {
        self.0.call(|store| async move { Ok(find(&store, &id).await?.report().await?.to_string()) })
    }

    fn rewind(&self, id: String, step: u64) -> PyResult<Call> {
        self.0.call(|store| {
            uncancellable(async move { json(find(&store, &id).await?.rewind(step).await?) })
        })
    }

    fn revert(&self, id: String, step: u64) -> PyResult<Call> {
        self.0.call(|store| {
            uncancellable(async move { json(find(&store, &id).await?.revert(step).await?) })
        })
    }

    fn fork(&self, id: String, step: Option<u64>) -> PyResult<Call> {
        self.0.call(|store| uncancellable(async move { find(&store, &id).await?.fork(step).await }))
    }

    fn workspace(&self, id: String) -> PyResult<Call> {
        self.0.call(|store| async move {
            let workspace = find(&store, &id).await?.workspace();
            Ok(workspace.snapshot().cloned().map(|snapshot| Snapshot(Owned::new(snapshot))))
        })
    }

    fn undo(&self, id: String, directory: Option<PathBuf>) -> PyResult<Call> {
        self.0.call(|store| {
            uncancellable(async move {
                let work = find(&store, &id).await?;
                let directory = directory.as_deref().or(work.directory());
                let none = || Error::invalid("directory", "the work has none, so name one");
                json(work.undo(directory.ok_or_else(none)?, &ApplyOptions::new()).await?)
            })
        })
    }

    fn remove(&self, id: String) -> PyResult<Call> {
        self.0.call(|store| async move { find(&store, &id).await?.remove().await })
    }
}

async fn find(store: &WorkStore, id: &str) -> Result<SavedWork> {
    let missing = || Error::invalid("id", format!("the store has no work \"{id}\""));
    store.find(id).await?.ok_or_else(missing)
}

/// These are the fields of Python's `SavedWork`, in order.
fn describe(work: &SavedWork) -> (String, String, Option<PathBuf>, String, String, f64, u64) {
    let saved_at = work.saved_at().duration_since(UNIX_EPOCH).unwrap_or_default();
    (
        work.id().into(),
        work.state().to_string(),
        work.directory().map(Into::into),
        work.agent().into(),
        work.task().into(),
        saved_at.as_secs_f64(),
        work.file_count(),
    )
}
