//! On a host that is not Linux, these backends take no options, and say why they make no sandbox.

use cofferdam::images::{Progress, Pull};
use cofferdam::{ProcessBackend, VmBackend};

use super::Backends;

pub(super) fn namespaces() -> ProcessBackend {
    ProcessBackend::new()
}

pub(super) fn process(_: &Backends) -> ProcessBackend {
    ProcessBackend::new()
}

pub(super) fn process_on_image(
    _: &Backends,
    _: &str,
    _: Pull,
    _: impl Fn(&Progress),
) -> ProcessBackend {
    ProcessBackend::new()
}

pub(super) fn vm(_: &Backends, image: &str, _: Pull, _: impl Fn(&Progress)) -> VmBackend {
    VmBackend::new(image)
}
