//! The tier that has only Landlock and seccomp.

mod directories;

use std::path::PathBuf;

use cofferdam_core::Level::{Absent, Kernel, Monitored};
use cofferdam_core::backend::Spec;
use cofferdam_core::{Enforcement, Error, Restriction, Result, Safeguard, Sandbox};
use cofferdam_host::wire::landlock_tier::{ARGUMENT, LandlockPlan};
use cofferdam_host::wire::{self, Failure, OsBytes};
use cofferdam_host::{Launch, LaunchError, connect};
use cofferdam_workspace::blocking::run_blocking;
use cofferdam_workspace::placement::{Abilities, Method, Purpose};
use cofferdam_workspace::{LayerKind, LayerPlan};
use directories::Directories;

use crate::enforcement::WATCHING;
use crate::plan::{CreateRequest, choose_cpus};
use crate::supervisor::Supervisor;
use crate::survey::HostSurvey;
use crate::{ProcessBackend, kept, kernel, scratch};

/// Under an older Landlock, no file can be moved to another directory.
const OLDEST_LANDLOCK: i64 = 2;

/// `refusal` is why the host has refused namespaces, if they were tried.
pub(crate) async fn create(
    backend: &ProcessBackend,
    spec: &Spec,
    store: Option<PathBuf>,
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
    let clone = backend.clone_workspace(spec).await?;
    let request = CreateRequest {
        image: None,
        backend: backend.clone(),
        spec: spec.clone(),
        clone: clone.as_ref().map(|clone| clone.path().into()),
        refusal: None,
        store,
    };
    let (spec, supervisor, plan, mut launch) =
        run_blocking(move || prepare(request, version)).await?;
    if refusal.is_some() {
        launch = launch.with_first_note(
            "this host refuses user namespaces, so the sandbox has the weaker Landlock tier; \"cofferdam doctor\" has the fix",
        );
    }
    let (channel, isolation) = supervisor.send_last(wire::encode_plan(&plan)).await?;
    match connect(&spec, launch.with_clone(clone), channel, isolation).await {
        Ok(sandbox) => Ok(sandbox),
        Err(LaunchError::Isolation(failure)) => Err(kernel::explain(failure)),
        Err(LaunchError::Other(error)) => Err(error),
    }
}

/// Plans the sandbox, and starts its supervisor. The returned spec has the workspace's real path.
fn prepare(
    mut request: CreateRequest,
    version: i64,
) -> Result<(Spec, Supervisor, LandlockPlan, Launch)> {
    let root = request.directory()?.and_then(|directory| directory.canonicalize().ok());
    // No place is outside of the root directory, and the survey has the better error for that.
    let root = root.filter(|root| root.parent().is_some());
    let disk = scratch::choose(request.backend.scratch_dir.as_deref(), root.as_deref())?;
    let scratch = disk.path.join(cofferdam_leftovers::name(request.spec.identity().sandbox()));
    // Root's sandbox has another user, who cannot write the host's directories.
    let uses_volumes_directly = !rustix::process::geteuid().is_root();
    request.spec = directories::move_into(&request.spec, &scratch, uses_volumes_directly)?;
    let spec = request.spec.clone();

    let mut survey = HostSurvey::take(&request)?;
    // A Landlock rule shows a path where it is, which serves as well as a mount.
    let abilities = Abilities {
        bind_readable: true,
        bind_volumes: uses_volumes_directly,
        mask_within_readable: true,
        ..Abilities::default()
    };
    let placement = survey.place(&request, &abilities, &disk)?;
    let directories = Directories::plan(&spec, &mut survey.layout, &placement, &scratch)?;

    let cpus = choose_cpus(&spec);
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
        let Some(store) = request.saves_in() else { break };
        let is_linked_git = placed.purpose == Purpose::LinkedGit;
        let layer =
            LayerPlan { source: placed.target.clone(), kind: LayerKind::Copy, is_linked_git };
        keep.push((OsBytes::new(&placed.target), kept::keep(&spec, store, &layer)));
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
    };
    let is_sealed = plan.has_read_only_copies;
    let mut launch = Launch::new(placement)
        .with_enforcement(enforcement)
        .with_notes(directories.notes)
        .with_env(survey.layout.env)
        .with_layers(layers)
        .with_spool(disk.path);
    if is_sealed {
        // Each copy is filled where it stays.
        launch = launch.with_staging("/");
    }
    for (path, content) in survey.layout.later_files {
        launch = launch.with_file(path, content);
    }
    Ok((spec, supervisor, plan, launch))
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
