//! The options of the VM backend.

use std::path::PathBuf;

use clap::Args;
use cofferdam::VmBackend;
use cofferdam::vm::Accelerator;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Virtual machine")]
pub(super) struct VmOptions {
    /// The kernel [default: the newest in /boot]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The kernel's modules [default: those of its version]
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// The QEMU to run [default: qemu-system-x86_64]
    #[arg(long, value_name = "PROGRAM")]
    qemu: Option<PathBuf>,
    /// Do without KVM, which is slow and weaker isolation
    #[arg(long)]
    emulate: bool,
}

impl VmOptions {
    pub(super) fn backend(&self, root: &str) -> VmBackend {
        let mut backend = VmBackend::new(root);
        if let Some(kernel) = &self.kernel {
            backend = backend.kernel(kernel);
        }
        if let Some(modules) = &self.modules {
            backend = backend.modules(modules);
        }
        if let Some(qemu) = &self.qemu {
            backend = backend.qemu(qemu);
        }
        backend.accelerator(if self.emulate { Accelerator::Emulation } else { Accelerator::Kvm })
    }
}
