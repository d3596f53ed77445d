//! The cache of images.

use std::path::PathBuf;

use cofferdam::images::{Image, ImageStore};
use pyo3::prelude::*;

use crate::call::Call;
use crate::errors::raise;
use crate::runtime::Owned;
use crate::sandbox::Sandbox;

#[pyclass(frozen)]
pub(crate) struct Images(Owned<ImageStore>);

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

    fn remove(&self, name: String) -> PyResult<Call> {
        self.0.call(|store| async move { store.remove(&name).await })
    }
}

/// These are the fields of Python's `Image`, in order.
fn describe(image: &Image) -> (String, String, u64) {
    (image.name().into(), image.id().into(), image.size().as_u64())
}
