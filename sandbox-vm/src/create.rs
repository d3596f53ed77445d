//! The order of the steps that make a sandbox.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use cofferdam_host::contained::{empty_directories, sandbox_plan, settle_paths};
use cofferdam_host::wire::machine::{ARGUMENT, Confinement, Machine, STAGING};
use cofferdam_host::wire::namespaces::SANDBOX_ID;
use cofferdam_host::wire::{self, OsBytes};
use cofferdam_host::{Launch, LaunchError, SystemLayer, connect};
use cofferdam_image::cache::Cache;
use cofferdam_image::etc::{self, Etc, USER_VARIABLES};
use cofferdam_image::{GUEST_PATH, SUDO_PATH};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Enforcement, Error, Level, Restriction, Result, Safeguard, Sandbox};
use cofferdam_workspace::WorkspaceFiles;
use cofferdam_workspace::blocking::run_blocking;
use cofferdam_workspace::placement::{Abilities, Method, Placement};
use tokio::io::AsyncWriteExt;

use crate::ext4::{Ext4, blank_disk};
use crate::kernel::Kernel;
use crate::machine::RunningMachine;
use crate::qemu::{Hardware, Qemu};
use crate::root::Root;
use crate::{Accelerator, VmBackend};

const KVM: &str = "/dev/kvm";
const MOST_CPUS: u32 = 255;
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet loglevel=1 panic=-1 reboot=t pci=off i8042.noaux i8042.nokbd cryptomgr.notests";
/// What a dynamically linked program needs.
const SYSTEM: [&str; 8] = [
    "/usr",
    "/lib",
    "/lib64",
    "/bin",
    "/nix/store",
    "/etc/ld.so.cache",
    "/dev/urandom",
    "/sys/devices/system/cpu",
];
const KERNEL_FIX: &str = "use a kernel of 5.14 or later with virtio, ext4, overlayfs and cgroup v2, and name its modules";

/// What all machines of a backend share.
#[derive(Debug)]
pub(crate) struct MachineParts {
    monitor: Qemu,
    pub(crate) ext4: Ext4,
    pub(crate) cache: Cache,
    kernel: Kernel,
}

impl MachineParts {
    /// This blocks.
    pub(crate) fn gather(backend: &VmBackend) -> Result<Self> {
        let monitor = Qemu::find(backend.qemu.as_deref())?;
        let ext4 = Ext4::find()?;
        let cache = Cache::open(backend.image.cache.as_deref())?;
        let kernel = Kernel::prepare(backend, &cache)?;
        Ok(Self { monitor, ext4, cache, kernel })
    }
}

pub(crate) async fn create(backend: &VmBackend, spec: &Spec) -> Result<Box<dyn Sandbox>> {
    let spec = &settle_paths(spec)?;
    check_host(backend.accelerator)?;
    let parts = backend.parts().await?;
    if Root::is_plain_directory(backend, spec) {
        return boot(backend, parts, spec, Root::of_directory(backend, parts, spec).await?).await;
    }
    let create = |spec: Spec, image| async move {
        boot(backend, parts, &spec, Root::of_image(image, parts, spec.allows_root()).await?).await
    };
    create(spec.clone(), backend.image.prepare(spec, create).await?).await
}

async fn boot(
    backend: &VmBackend,
    parts: &MachineParts,
    spec: &Spec,
    root: Root,
) -> Result<Box<dyn Sandbox>> {
    let files = WorkspaceFiles::open(spec).await?;
    // A machine can mount nothing of the host's.
    let placement = Placement::plan(spec, files, &Abilities::default())?;

    let make_scratch_disk = {
        let placement = placement.clone();
        let spec = spec.clone();
        move || blank_disk(placement.space_needed(&spec))
    };
    let scratch = run_blocking(make_scratch_disk).await?;
    let confinement = confinement(parts, &root, spec, backend.accelerator);
    let for_monitor =
        scratch.try_clone().map_err(|error| Error::io("share", "the scratch disk", error))?;
    let ext4 = parts.ext4.clone();
    // Init mounts the disk only once it has its plan, so the kernel can boot meanwhile.
    let ((mut channel, running), ()) = tokio::try_join!(
        RunningMachine::boot(&confinement, for_monitor, KERNEL_FIX),
        run_blocking(move || ext4.format_empty(&scratch)),
    )?;
    // If this fails, the machine has stopped, and `connect` says why.
    channel.write_all(&wire::encode_plan(&machine(spec, &placement))).await.ok();

    let mut plan = sandbox_plan(spec, &placement);
    plan.has_sudo = true;
    plan.user_beside_root = spec.allows_root().then_some((SANDBOX_ID, SANDBOX_ID));
    let mut launch = Launch { contained: Some(plan), ..Launch::new(spec, placement) };
    launch.staging = Some(STAGING.into());
    launch.enforcement = enforcement(backend.accelerator, spec.allows_root());
    launch.system = spec.allows_root().then(SystemLayer::default);
    if let Some(image) = root.image {
        launch.set_image(image.id(), image.env());
        launch.held.push(Box::new(image));
    }
    launch.set(USER_VARIABLES);
    connect(spec, launch, channel.into_split(), running).await.map_err(|error| match error {
        LaunchError::Other(error) => error,
        LaunchError::Isolation(failure) => {
            Error::Unavailable { reason: failure.message, fix: KERNEL_FIX.into() }
        }
    })
}

fn check_host(accelerator: Accelerator) -> Result<()> {
    if !cfg!(target_arch = "x86_64") {
        return Err(Error::Unavailable {
            reason: "the microvm machine is for x86-64".into(),
            fix: "use another backend".into(),
        });
    }
    let opened = (accelerator == Accelerator::Kvm)
        .then(|| std::fs::File::options().read(true).write(true).open(KVM));
    opened.transpose().map(drop).map_err(|error| Error::Unavailable {
        reason: format!("cannot use {KVM} ({error})"),
        fix: "turn on virtualization and join the kvm group, or choose emulation, which is slow and weaker isolation".into(),
    })
}

fn confinement(
    parts: &MachineParts,
    root: &Root,
    spec: &Spec,
    accelerator: Accelerator,
) -> Confinement {
    let MachineParts { monitor, kernel, .. } = parts;
    let limits = spec.limits();
    let processors = match accelerator {
        Accelerator::Kvm => {
            std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
        }
        // With two emulated processors, about one boot in a hundred locks up.
        Accelerator::Emulation => 1,
    };
    let memory = limits.memory().as_u64() >> 20;
    let hardware = Hardware {
        kernel,
        kernel_arguments: &format!("{KERNEL_ARGUMENTS} {} -- {ARGUMENT}", clock(accelerator)),
        root: &root.disk,
        cpus: (limits.cpus().ceil() as u32).min(processors).min(MOST_CPUS),
        // The kernel needs room beside the limit, and some for each page.
        mebibytes: memory + memory / 32 + 192,
        accelerator,
    };
    let files = [&kernel.image, &kernel.initial_files, &root.disk].map(PathBuf::from);
    let readable = SYSTEM.map(PathBuf::from).into_iter().chain(files).chain(monitor.own_files());
    Confinement {
        argv: monitor.command(&hardware).iter().map(OsBytes::new).collect(),
        readable: readable.map(OsBytes::new).collect(),
        devices: ["/dev/null"]
            .into_iter()
            .chain((accelerator == Accelerator::Kvm).then_some(KVM))
            .map(OsBytes::new)
            .collect(),
        user: 0x7100_0000 + (spec.identity().sandbox().as_u64() % (1 << 24)) as u32,
    }
}

/// An emulated kernel hangs if a busy host spoils its measuring of the time-stamp counter, which is the
/// host's own. Linux gives that rate as half of its "bogomips".
fn clock(accelerator: Accelerator) -> String {
    let rate = || {
        let lines = BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?).lines();
        let line = lines.map_while(Result::ok).find(|line| line.starts_with("bogomips"))?;
        Some(line.split(':').nth(1)?.trim().parse::<f64>().ok()? * 500.0)
    };
    let rate = (accelerator == Accelerator::Emulation).then(rate).flatten();
    rate.map(|kilohertz| format!("tsc_early_khz={kilohertz:.0} tsc=reliable no_timer_check"))
        .unwrap_or_default()
}

fn machine(spec: &Spec, placement: &Placement) -> Machine {
    let limits = spec.limits();
    let mut files = Vec::new();
    // Init appends what the image has in each of the account files.
    for (path, content) in Etc::default().account_files(["", "", ""]) {
        files.push((OsBytes::new(path), content, true));
    }
    for (path, content) in
        [etc::hosts(), etc::resolv_conf(), etc::roots_apt_settings(spec.traffic().is_some())]
    {
        files.push((OsBytes::new(path), content, false));
    }
    let cgroup = [
        ("memory.max", limits.memory().as_u64().to_string()),
        ("pids.max", limits.threads().to_string()),
        ("cpu.max", format!("{} 100000", (limits.cpus() * 1e5).round())),
    ];
    Machine {
        now: std::time::UNIX_EPOCH.elapsed().unwrap_or_default(),
        scratch: empty_directories(placement).into_iter().map(OsBytes::new).collect(),
        sealed: placement
            .with_method(Method::ReadOnlyCopy)
            .map(|placed| (OsBytes::new(&placed.target), !placed.source.is_file()))
            .collect(),
        files,
        limits: cgroup.map(|(file, value)| (file.into(), value)).into(),
        shared_memory: limits.memory().as_u64() / 2,
        has_root: spec.allows_root(),
        link: spec.needs_workspace_link().then(|| {
            [OsBytes::new(cofferdam_runtime::WORKSPACE), OsBytes::new(spec.workspace().path())]
        }),
        sudo: [GUEST_PATH, SUDO_PATH].map(OsBytes::new),
    }
}

fn enforcement(accelerator: Accelerator, has_root: bool) -> Enforcement {
    let means = if accelerator == Accelerator::Kvm { "KVM" } else { "emulation" };
    let isolation =
        format!("a kernel of its own under {means}; QEMU is confined by Landlock and seccomp");
    let isolation = Safeguard::new(Restriction::Isolation, Level::Kernel, isolation);
    let files = match has_root {
        true => "a machine with a system layer for root inside, and no host directory",
        false => "a machine with a read-only root, and no host directory",
    };
    let privileges = has_root.then(|| {
        let mechanism =
            "real ids of the machine's own kernel, with seven capabilities for root; no_new_privs";
        Safeguard::new(Restriction::Privileges, Level::Kernel, mechanism)
    });
    let others = [
        (Restriction::Filesystem, files),
        (Restriction::Network, "a machine with no network device"),
        (Restriction::Disk, "the size of the scratch disk"),
    ];
    let isolation = if accelerator == Accelerator::Kvm {
        isolation
    } else {
        isolation.with_fix("use KVM: emulation is not built to withstand a hostile kernel")
    };
    others
        .map(|(restriction, mechanism)| Safeguard::new(restriction, Level::Kernel, mechanism))
        .into_iter()
        .chain([isolation])
        .chain(privileges)
        .collect()
}
