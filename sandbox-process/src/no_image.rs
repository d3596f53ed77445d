//! Stands in for images in a build without them.

use cofferdam_host::Launch;
use cofferdam_host::wire::namespaces::Item;
use cofferdam_host::wire::root::Ids;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Result, Sandbox};

use crate::ProcessBackend;
use crate::layout::Layout;

#[derive(Debug, Clone, Default)]
pub(crate) struct ImageSource {}

#[derive(Clone)]
pub(crate) enum ImageRoot {}

impl ImageRoot {
    pub(crate) fn ids(&self) -> Option<Ids> {
        match *self {}
    }

    pub(crate) fn has_room_at(&self, _: &std::path::Path) -> bool {
        match *self {}
    }

    pub(crate) fn layout(&self, _: &Spec, _: bool) -> Result<Layout> {
        match *self {}
    }

    pub(crate) fn describe(&self, _: &mut Launch, _: &[Item]) {
        match *self {}
    }
}

pub(crate) async fn create(backend: &ProcessBackend, spec: &Spec) -> Result<Box<dyn Sandbox>> {
    let ImageSource {} = backend.image;
    backend.create_on(spec, None).await
}
