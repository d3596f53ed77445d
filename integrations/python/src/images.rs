//! The cache of images.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cofferdam::config::Machine;
use cofferdam::images::{Image, ImageBuild, ImageStore};
use pyo3::prelude::*;

use crate::call::Call;
use crate::errors::raise;
use crate::options::Options;
use crate::runtime::{Owned, runtime};
use crate::sandbox::Sandbox;

#[pyclass(frozen)]
pub(crate) struct Images(Owned<ImageStore>);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Build {
    directory: PathBuf,
    name: String,
    file: Option<PathBuf>,
    target: Option<String>,
    args: BTreeMap<String, String>,
    cache: bool,
}

#[pymethods]
impl Images {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Owned::new(ImageStore::open_default().map_err(raise)?)))
    }

    fn list(&self) -> PyResult<Call> {
        self.0.call(|store| async move {
            Ok(store.list().await?.iter().map(describe).collect::<Vec<_>>())
        })
    }

    fn pull(&self, name: String) -> PyResult<Call> {
        self.0.call(|store| async move { Ok(describe(&store.pull(&name).await?)) })
    }

    fn load(&self, path: PathBuf, name: String) -> PyResult<Call> {
        self.0.call(|store| async move { Ok(describe(&store.import(path, &name).await?)) })
    }

    fn commit(&self, sandbox: &Sandbox, name: String) -> PyResult<Call> {
        let sandbox = sandbox.0.get()?.clone();
        self.0.call(|store| async move {
            let (image, layer) = store.commit(&*sandbox, &name).await?;
            Ok((describe(&image), layer.left_out))
        })
    }

    fn build(&self, asked: Build, options: &Bound<'_, PyAny>) -> PyResult<Call> {
        let _context = runtime()?.enter();
        let rules = options.extract::<Options<'_>>()?.builder(Machine::read().map_err(raise)?)?;
        let mut build = ImageBuild::new(asked.directory).cache(asked.cache);
        if let Some(file) = asked.file {
            build = build.file(file);
        }
        if let Some(stage) = asked.target {
            build = build.target(stage);
        }
        for (name, value) in asked.args {
            build = build.arg(name, value);
        }
        self.0.call(|store| async move {
            let built = build.run(&store, &rules, &asked.name).await?;
            Ok((describe(&built.image), built.notes))
        })
    }

    fn configuration(&self, name: String) -> PyResult<Call> {
        self.0.call(|store| async move { store.configuration(&name).await })
    }

    fn remove(&self, name: String) -> PyResult<Call> {
        self.0.call(|store| async move { store.remove(&name).await })
    }
}

/// These are the fields of Python's `Image`, in order.
fn describe(image: &Image) -> (String, String, u64) {
    (image.name().into(), image.id().into(), image.size().as_u64())
}
