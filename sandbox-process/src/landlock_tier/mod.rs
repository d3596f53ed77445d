//! The tier that has only Landlock and seccomp.

mod directories;
mod exposure;

use std::path::PathBuf;

use cofferdam_host::wire::landlock_tier::{ARGUMENT, LandlockPlan};
use cofferdam_host::wire::{self, Failure, OsBytes};
use cofferdam_host::{Launch, connect};
use cofferdam_runtime::Level::{Absent, Kernel, Monitored};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Enforcement, Error, Restriction, Result, Safeguard, Sandbox};
use cofferdam_workspace::blocking::run_blocking;
use cofferdam_workspace::placement::{Abilities, Method};
use cofferdam_workspace::{LayerKind, LayerPlan, WorkspaceFiles};
use directories::Directories;

use crate::enforcement::WATCHING;
use crate::plan::{CreateRequest, choose_cpus};
use crate::scratch::ScratchDisk;
use crate::supervisor::Supervisor;
use crate::survey::HostSurvey;
use crate::{ProcessBackend, Tier, kept, kernel, scratch};

/// Under an older Landlock, no file can be moved to another directory.
const OLDEST_LANDLOCK: i64 = 2;

/// `refusal` is why the host has refused namespaces, if they were tried.
pub(crate) async fn create(
    backend: &ProcessBackend,
    spec: &Spec,
    refusal: Option<Failure>,
) -> Result<Box<dyn Sandbox>> {
    let version = kernel::landlock_version().filter(|version| *version >= OLDEST_LANDLOCK);
    let Some(version) = version else {
        let why = refusal.map(|refusal| format!("{}, and ", refusal.message)).unwrap_or_default();
        return Err(Error::Unavailable {
            reason: format!("{why}the Landlock tier needs Linux 5.19 with Landlock enabled"),
            fix: kernel::way_to_namespaces().into(),
        });
    };
    if let Some(refusal) = &refusal
        && backend.tier == Tier::Automatic
        && !exposure::shows_nothing()
    {
        return Err(Error::WeakerTier {
            reason: refusal.message.clone(),
            fix: kernel::way_to_namespaces().into(),
        });
    }
    let (spec, site) = Site::choose(backend, spec)?;
    let request = CreateRequest {
        image: None,
        home: None,
        backend: backend.clone(),
        spec: spec.clone(),
        files: WorkspaceFiles::open(&spec).await?,
        refusal: None,
    };
    let (supervisor, plan, mut launch) =
        run_blocking(move || prepare(&request, site, version)).await?;
    if refusal.is_some() {
        let note = "this host refuses user namespaces, so the sandbox has the weaker Landlock tier; \"cofferdam doctor\" has the fix";
        launch.notes.insert(0, note.into());
    }
    let (channel, isolation) = supervisor.send_last(wire::encode_plan(&plan)).await?;
    connect(&spec, launch, channel, isolation).await.map_err(kernel::explain)
}

/// Where on the host a sandbox has its directories.
struct Site {
    disk: ScratchDisk,
    scratch: PathBuf,
    uses_volumes_directly: bool,
}

impl Site {
    /// The returned spec has the directories' real paths.
    fn choose(backend: &ProcessBackend, spec: &Spec) -> Result<(Spec, Self)> {
        let root = spec
            .workspace()
            .source()
            .directory()
            .and_then(|directory| directory.canonicalize().ok());
        // No place is outside of the root directory, and the freeze has the better error for that.
        let root = root.filter(|root| root.parent().is_some());
        let disk = scratch::choose(backend.scratch_dir.as_deref(), root.as_deref())?;
        let scratch = disk.path.join(cofferdam_leftovers::name(spec.identity().sandbox()));
        // Root's sandbox has another user, who cannot write the host's directories.
        let uses_volumes_directly = !rustix::process::geteuid().is_root();
        let spec = directories::move_into(spec, &scratch, uses_volumes_directly)?;
        Ok((spec, Self { disk, scratch, uses_volumes_directly }))
    }
}

/// Plans the sandbox, and starts its supervisor.
fn prepare(
    request: &CreateRequest,
    site: Site,
    version: i64,
) -> Result<(Supervisor, LandlockPlan, Launch)> {
    let Site { disk, scratch, uses_volumes_directly } = site;
    let spec = &request.spec;
    let mut survey = HostSurvey::take(request)?;
    // A Landlock rule shows a path where it is, which serves as well as a mount.
    let abilities = Abilities {
        bind_readable: true,
        bind_volumes: uses_volumes_directly,
        mask_within_readable: true,
        ..Abilities::default()
    };
    let placement = survey.place(request, &abilities, &disk)?;
    let directories = Directories::plan(spec, &mut survey.layout, &placement, &scratch)?;

    let cpus = choose_cpus(spec);
    let mut supervisor = Supervisor::start(Some(ARGUMENT))?;
    supervisor.remove_if_killed(scratch.clone());
    let host_id = kernel::host_id(supervisor.pid())?;
    let enforcement = enforcement(version, host_id, cpus.len() as f64 <= spec.limits().cpus());
    spec.accepts(&enforcement)?;

    let mut keep = Vec::new();
    let mut layers = Vec::new();
    for placed in
        placement.iter().filter(|placed| matches!(placed.method, Method::Copy | Method::Empty))
    {
        let Some(part) = placed.purpose.part() else { continue };
        let layer = LayerPlan { source: placed.target.clone(), kind: LayerKind::Copy, part };
        let Some(kept) = kept::keep(spec, &placement, &layer) else { continue };
        keep.push((OsBytes::new(&placed.target), kept));
        layers.push(layer);
    }
    let plan = LandlockPlan {
        keep,
        sandbox: spec.identity().sandbox().as_u64(),
        host_id,
        scratch: OsBytes::new(scratch),
        content: directories.content,
        readable: directories.readable,
        writable: directories.writable,
        counted: directories.counted,
        has_read_only_copies: placement.with_method(Method::ReadOnlyCopy).next().is_some(),
        cpus,
        threads: spec.limits().threads(),
        watch_execs: spec.gate().is_watching(),
        follow_shells: spec.has_steps(),
    };
    let mut launch = Launch { enforcement, layers, ..survey.into_launch(spec, placement) };
    launch.notes.extend(directories.notes);
    // Each copy is filled where it stays.
    launch.staging = plan.has_read_only_copies.then(|| "/".into());
    Ok((supervisor, plan, launch))
}

fn enforcement(version: i64, host_id: Option<u32>, is_pinned: bool) -> Enforcement {
    let uid = host_id.unwrap_or_else(|| rustix::process::geteuid().as_raw());
    let weaker = |restriction, level, mechanism: &str| {
        Safeguard::new(restriction, level, mechanism).with_fix(kernel::way_to_namespaces())
    };
    [
        Safeguard::new(Restriction::Filesystem, Kernel, format!("Landlock ABI {version} alone: whether a known path exists, and its size, can be seen")),
        Safeguard::new(Restriction::Network, Kernel, "seccomp refers each socket to the guest, which connects it only within the sandbox"),
        weaker(Restriction::Isolation, Monitored, "the guest checks each signal; the host's processes and their arguments can be seen"),
        Safeguard::new(Restriction::Privileges, Kernel, format!("host uid {uid}, no capabilities, no_new_privs")),
        Safeguard::new(Restriction::Syscalls, Kernel, "seccomp filter"),
        if is_pinned {Safeguard::new(Restriction::Cpu, Monitored, "processor affinity")} else {Safeguard::new(Restriction::Cpu, Absent, "affinity cannot limit to a fraction of a CPU").with_fix("ask for a whole number")},
        Safeguard::new(Restriction::Memory, Monitored, "sampled from /proc"),
        Safeguard::new(Restriction::Processes, Monitored, "counted in /proc"),
        Safeguard::new(Restriction::Threads, Monitored, "counted in /proc"),
        Safeguard::new(Restriction::Disk, Monitored, "measured as free space falls; RLIMIT_FSIZE caps each file"),
        Safeguard::new(Restriction::Time, Monitored, "timers in the guest, and on the host for the lifetime"),
        Safeguard::new(Restriction::Programs, Kernel, WATCHING),
    ]
    .into_iter()
    .collect()
}
