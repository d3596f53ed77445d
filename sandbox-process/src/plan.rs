//! Plans all of a wall but its file system. It reads the host, so it runs where it may block.

use std::path::{Path, PathBuf};

use cofferdam_core::backend::Spec;
use cofferdam_core::{Enforcement, Error, Result, WorkspaceSource};
use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::wall::Plan;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::cgroup::{self, Cgroups};
use crate::enforcement::Means;
use crate::scratch::{self, Place};
use crate::{ProcessBackend, etc, kernel};

/// What is known before the host has been looked at.
pub(crate) struct Draft {
    pub(crate) backend: ProcessBackend,
    pub(crate) spec: Spec,
    /// The fresh clone of a git workspace.
    pub(crate) clone: Option<PathBuf>,
    /// Why the kernel refused an overlay or an id mapping on the first attempt.
    pub(crate) refusal: Option<String>,
    /// The store of saved work, which the sandbox must not see.
    pub(crate) store: Option<PathBuf>,
}

impl Draft {
    /// The store, if this sandbox's work is saved in it.
    pub(crate) fn saves_in(&self) -> Option<&Path> {
        self.store.as_deref().filter(|_| self.spec.saves_work())
    }

    /// The host directory behind the workspace.
    pub(crate) fn directory(&self) -> Result<Option<&Path>> {
        match self.spec.workspace().source() {
            WorkspaceSource::Empty => Ok(None),
            WorkspaceSource::Git(_) => Ok(self.clone.as_deref()),
            WorkspaceSource::CopyOnWrite(path)
            | WorkspaceSource::ReadOnly(path)
            | WorkspaceSource::ReadWrite(path) => Ok(Some(path)),
            _ => Err(Error::invalid("workspace", "the process backend does not know this kind")),
        }
    }
}

pub(crate) struct Foundation {
    pub(crate) plan: Plan,
    pub(crate) enforcement: Enforcement,
    pub(crate) scratch: Place,
}

impl Foundation {
    pub(crate) fn plan(draft: &Draft, keeper: u32) -> Result<Self> {
        let (Draft { backend, spec, .. }, limits) = (draft, draft.spec.limits());
        let root = draft.directory()?.and_then(|directory| directory.canonicalize().ok());
        let mut scratch = scratch::choose(backend.scratch_dir.as_deref(), root.as_deref())?;
        if let Some(store) = draft.saves_in().filter(|_| backend.scratch_dir.is_none()) {
            scratch = scratch::prefer_beside_store(scratch, store);
        }
        let name = cofferdam_host::leftovers::name(spec.identity().sandbox());
        let (host_id, landlock, cpus) =
            (kernel::host_id(keeper)?, kernel::landlock_version(), choose_cpus(spec));
        let cgroups = if backend.no_cgroups {
            Cgroups::none("they are turned off")
        } else {
            cgroup::plan(&name, limits, keeper)
        };
        let enforcement =
            Means { limits, cgroups: &cgroups, landlock, host_id, pinned: cpus.len() }
                .enforcement();
        spec.accepts(&enforcement)?;
        let plan = Plan {
            host_id,
            hostname: etc::HOSTNAME.into(),
            scratch: OsBytes::new(scratch.path.join(name)),
            // Saved work still needs the clone as its base, and removes it itself.
            temporary: draft
                .clone
                .iter()
                .filter(|_| draft.saves_in().is_none())
                .map(OsBytes::new)
                .collect(),
            watch_cpus: !cgroups.limits("cpu"),
            cgroups: cgroups.groups,
            cpus,
            threads: limits.threads(),
            shared_memory: limits.memory().as_u64() / 2,
            landlock: landlock.is_some(),
            watch_execs: spec.gate().is_watching(),
            has_gateway: spec.traffic().is_some(),
            watch_connects: cofferdam_host::names_addresses(spec),
        };
        Ok(Self { plan, enforcement, scratch })
    }
}

/// As many processors as the limit, so that programs size their pools to it.
pub(crate) fn choose_cpus(spec: &Spec) -> Vec<u32> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let allowed: Vec<_> =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u32).collect();
    let wanted = (spec.limits().cpus().ceil() as usize).min(allowed.len());
    // A random start spreads sandboxes over the machine.
    let start = spec.identity().sandbox().as_u64() as usize % allowed.len().max(1);
    allowed.iter().cycle().skip(start).take(wanted).copied().collect()
}
