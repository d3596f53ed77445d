//! QEMU, with its microvm machine.

use crate::kernel::Kernel;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use cofferdam_host::wire::machine::{CHANNEL_DESCRIPTOR, SCRATCH_DESCRIPTOR};
use cofferdam_runtime::Result;

use crate::{Accelerator, programs};

#[derive(Debug)]
pub(crate) struct Qemu(PathBuf);

/// A machine with two virtio disks, the root and then the scratch disk, one virtio port for the
/// channel, and a console on QEMU's standard output. It has no other device.
pub(crate) struct Hardware<'a> {
    pub(crate) kernel: &'a Kernel,
    pub(crate) kernel_arguments: &'a str,
    pub(crate) root: &'a Path,
    pub(crate) cpus: u32,
    pub(crate) mebibytes: u64,
    pub(crate) accelerator: Accelerator,
}

/// In a list of options, a comma stands for itself only if it is doubled.
fn option(start: &str, path: &Path) -> OsString {
    let pieces: Vec<_> = path.as_os_str().as_bytes().split(|byte| *byte == b',').collect();
    OsString::from_vec([start.as_bytes(), &pieces.join(&b",,"[..])].concat())
}

impl Qemu {
    pub(crate) fn find(named: Option<&Path>) -> Result<Self> {
        let fix = "install QEMU (qemu-system-x86 on Debian and Ubuntu), or name the program";
        programs::find(named.unwrap_or("qemu-system-x86_64".as_ref()), fix).map(Self)
    }

    /// The program's absolute path, then its arguments.
    pub(crate) fn command(&self, hardware: &Hardware<'_>) -> Vec<OsString> {
        let Hardware { cpus, mebibytes, .. } = hardware;
        let processor = match hardware.accelerator {
            Accelerator::Kvm => "-accel kvm -cpu host,-vmx,-svm",
            // This processor is enough for programs that are built for x86-64-v2, and has a source
            // of randomness.
            Accelerator::Emulation => "-accel tcg -cpu Nehalem-v1,+rdrand,+arat",
        };
        let fixed = format!(
            "-machine microvm,acpi=on,rtc=on,pcie=off,usb=off {processor} -smp {cpus} -m {mebibytes}M
            -nodefaults -no-user-config -nic none -display none -no-reboot -serial stdio
            -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
            -device virtio-blk-device,drive=root -device virtio-blk-device,drive=scratch
            -drive id=scratch,if=none,format=raw,cache=unsafe,werror=report,file.locking=off,file.filename=/proc/self/fd/{SCRATCH_DESCRIPTOR}
            -device virtio-serial-device,max_ports=2 -chardev socket,id=channel,fd={CHANNEL_DESCRIPTOR} -device virtserialport,chardev=channel"
        );
        let mut command = vec![self.0.clone().into_os_string()];
        command.extend(fixed.split_whitespace().map(Into::into));
        let root = "id=root,if=none,format=raw,readonly=on,file.locking=off,file.filename=";
        for (name, value) in [
            ("-drive", option(root, hardware.root)),
            ("-kernel", hardware.kernel.image.clone().into()),
            ("-initrd", hardware.kernel.initial_files.clone().into()),
            ("-append", hardware.kernel_arguments.into()),
        ] {
            command.extend([name.into(), value]);
        }
        command
    }

    /// QEMU may be installed beneath the user's home, so it may not read all of its prefix.
    pub(crate) fn own_files(&self) -> Vec<PathBuf> {
        let program = self.0.canonicalize().unwrap_or(self.0.clone());
        let prefix =
            program.parent().filter(|parent| parent.ends_with("bin")).and_then(Path::parent);
        let parts = ["bin", "lib", "lib64", "share/qemu", "share/seabios"]
            .iter()
            .filter_map(|part| Some(prefix?.join(part)));
        parts.chain([program.clone()]).collect()
    }
}
