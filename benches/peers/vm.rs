//! The VM backend beside the same kernel with a bare static init, both under emulation.

use std::path::{Path, PathBuf};

use cofferdam::vm::Accelerator;
use cofferdam::{Command, SandboxBuilder, VmBackend};

use crate::contenders::{Bench, command, run};
use crate::engine::busybox_root;
use crate::measure::{Target, compare, medians, timed};
use crate::servers::programs;
use crate::support::on_host;

const BARE_INIT: &str = "echo '#include <sys/reboot.h>
int main() { reboot(RB_AUTOBOOT); }' | cc -static -O2 -s -x c -o init -; echo init | root/bin/cpio -o -H newc > initial 2>/dev/null";
/// The backend's own options for QEMU, without its devices and its confinement.
const MACHINE: &str = "-machine microvm,acpi=on,rtc=on,pcie=off,usb=off -accel tcg -cpu Nehalem-v1,+rdrand,+arat -m 4416M -smp 1
                       -nodefaults -no-user-config -display none -no-reboot -serial null -initrd initial";

pub(crate) fn start(bench: &Bench) {
    let Some([qemu]) = programs(["test-qemu"]) else {
        return;
    };
    let Some(directory) = busybox_root("") else {
        return;
    };
    let place = directory.path();
    let tools = PathBuf::from(std::env::var_os("COFFERDAM_TOOLS").unwrap());
    let kernel = on_host(&tools, "ls $PWD/debian/boot/vmlinuz-* | tail -n 1").trim().to_owned();
    let rate = on_host(
        place,
        &format!("{BARE_INIT}; awk '/bogomips/ {{ printf \"%d\", $3 * 500; exit }}' /proc/cpuinfo"),
    );
    let arguments = format!(
        "console=ttyS0 quiet loglevel=1 panic=-1 reboot=t pci=off i8042.noaux i8042.nokbd cryptomgr.notests tsc_early_khz={rate} tsc=reliable no_timer_check"
    );
    let backend = VmBackend::new(place.join("root"))
        .qemu(&qemu)
        .kernel(Path::new(&kernel))
        .cache_dir(place.join("cache"));
    let builder = SandboxBuilder::new(backend.accelerator(Accelerator::Emulation));
    let once = || {
        let sandbox = bench.runtime.block_on(builder.create()).unwrap();
        bench.exec(&*sandbox, Command::new("true"));
        bench.runtime.block_on(sandbox.destroy()).unwrap();
    };
    let bare =
        || run(&mut command(&qemu, place, MACHINE, &["-kernel", &kernel, "-append", &arguments]));
    let [ours, theirs] = medians(11, [&mut || timed(once), &mut || timed(bare)]);
    compare(
        "microVM, emulated: create, run `true`, destroy",
        ours,
        ("a bare init", theirs),
        Target::AtMost(1.2),
        &[],
    );
}
