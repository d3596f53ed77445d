//! QEMU, with its microvm machine.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use cofferdam_core::Result;
use cofferdam_host::wire::machine::{CHANNEL_DESCRIPTOR, SCRATCH_DESCRIPTOR};

use crate::monitor::{Hardware, Monitor};
use crate::{Accelerator, programs};

#[derive(Debug)]
pub(crate) struct Qemu(PathBuf);

impl Qemu {
    pub(crate) fn find(named: Option<&Path>) -> Result<Self> {
        let name = named.unwrap_or("qemu-system-x86_64".as_ref());
        programs::find(
            name,
            "install QEMU (qemu-system-x86 on Debian and Ubuntu), or name the program",
        )
        .map(Self)
    }
}

/// In a list of options, a comma stands for itself only if it is doubled.
fn option(start: &str, path: &Path) -> OsString {
    let pieces: Vec<_> = path.as_os_str().as_bytes().split(|byte| *byte == b',').collect();
    OsString::from_vec([start.as_bytes(), &pieces.join(&b",,"[..])].concat())
}

impl Monitor for Qemu {
    fn name(&self) -> &'static str {
        "QEMU"
    }

    fn command(&self, hardware: &Hardware<'_>) -> Vec<OsString> {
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
        for (name, value) in [
            (
                "-drive",
                option(
                    "id=root,if=none,format=raw,readonly=on,file.locking=off,file.filename=",
                    hardware.root,
                ),
            ),
            ("-kernel", hardware.kernel.into()),
            ("-initrd", hardware.initial_files.into()),
            ("-append", hardware.kernel_arguments.into()),
        ] {
            command.extend([name.into(), value]);
        }
        command
    }

    /// QEMU may be installed beneath the user's home, so it may not read all of its prefix.
    fn own_files(&self) -> Vec<PathBuf> {
        let program = self.0.canonicalize().unwrap_or(self.0.clone());
        let prefix =
            program.parent().filter(|parent| parent.ends_with("bin")).and_then(Path::parent);
        let parts = ["bin", "lib", "lib64", "share/qemu", "share/seabios"]
            .iter()
            .filter_map(|part| Some(prefix?.join(part)));
        parts.chain([program.clone()]).collect()
    }
}
