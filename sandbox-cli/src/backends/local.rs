//! Sets up the backends that need a Linux host.

use cofferdam::images::{Progress, Pull};
use cofferdam::vm::Accelerator;
use cofferdam::{ProcessBackend, Tier, VmBackend};

use super::{Backends, TierChoice};

/// Nobody needs to wait for a removal, which goes on after the command line has exited.
pub(super) fn namespaces() -> ProcessBackend {
    ProcessBackend::new().defer_removal(true)
}

pub(super) fn process(options: &Backends) -> ProcessBackend {
    namespaces().tier(match options.tier {
        None => Tier::BestAvailable,
        Some(TierChoice::Namespaces) => Tier::Namespaces,
        Some(TierChoice::Landlock) => Tier::Landlock,
    })
}

pub(super) fn process_on_image(
    options: &Backends,
    image: &str,
    pull: Pull,
    observer: impl Fn(&Progress) + Send + Sync + 'static,
) -> ProcessBackend {
    let backend = process(options).image(image).pull(pull).on_progress(observer);
    options.set_up.iter().fold(backend, ProcessBackend::set_up)
}

pub(super) fn vm(
    options: &Backends,
    image: &str,
    pull: Pull,
    observer: impl Fn(&Progress) + Send + Sync + 'static,
) -> VmBackend {
    let accelerator = if options.vm.emulate { Accelerator::Emulation } else { Accelerator::Kvm };
    let mut backend =
        VmBackend::new(image).accelerator(accelerator).pull(pull).on_progress(observer);
    if let Some(kernel) = &options.vm.kernel {
        backend = backend.kernel(kernel);
    }
    if let Some(modules) = &options.vm.modules {
        backend = backend.modules(modules);
    }
    if let Some(qemu) = &options.vm.qemu {
        backend = backend.qemu(qemu);
    }
    options.set_up.iter().fold(backend, VmBackend::set_up)
}
