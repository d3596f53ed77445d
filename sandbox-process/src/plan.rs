//! Plans all of the isolation but its file system. It reads the host, so it runs where it may block.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::namespaces::NamespacePlan;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Enforcement, Result};
use cofferdam_workspace::WorkspaceFiles;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::enforcement::Mechanisms;
use crate::image::ImageRoot;
use crate::scratch::{self, ScratchDisk};
use crate::shell::{Shell, ShellOptions};
use crate::{ProcessBackend, kernel};

/// What is known before the host has been looked at.
pub(crate) struct CreateRequest {
    pub(crate) backend: ProcessBackend,
    pub(crate) spec: Spec,
    pub(crate) files: Arc<WorkspaceFiles>,
    /// Why the kernel refused an overlay or an id mapping on the first attempt.
    pub(crate) refusal: Option<String>,
    pub(crate) image: Option<ImageRoot>,
    /// The path that the home should have, if not its usual one.
    pub(crate) home: Option<PathBuf>,
}

impl CreateRequest {
    /// The store, if this sandbox's work is saved in it.
    pub(crate) fn saves_in(&self) -> Option<&Path> {
        self.files.store().filter(|_| self.spec.work().store.is_some())
    }

    /// The name of the sandbox's scratch directory.
    fn name(&self) -> String {
        cofferdam_leftovers::name(self.spec.identity().sandbox())
    }

    /// The backend's spare if that will do, or else a new shell.
    pub(crate) fn shell(&self) -> Result<Shell> {
        let uses_cgroups = !self.backend.no_cgroups;
        let slot = self.backend.spare_slot().filter(|_| self.image.is_none());
        if let Some(spare) = slot.and_then(|slot| slot.take(uses_cgroups)) {
            return Ok(spare);
        }
        Shell::start(ShellOptions::of_sandbox(&self.backend, &self.spec, self.image.as_ref()))
    }
}

pub(crate) struct ResourcePlan {
    pub(crate) plan: NamespacePlan,
    pub(crate) enforcement: Enforcement,
    pub(crate) scratch: ScratchDisk,
}

impl ResourcePlan {
    pub(crate) fn plan(request: &CreateRequest, shell: &Shell) -> Result<Self> {
        let CreateRequest { backend, spec, .. } = request;
        let limits = request.spec.limits();
        let mut scratch = scratch::choose(backend.scratch_dir.as_deref(), request.files.root())?;
        if let Some(store) = request.saves_in().filter(|_| backend.scratch_dir.is_none()) {
            scratch = scratch::prefer_beside_store(scratch, store);
        }
        let landlock = kernel::landlock_version();
        let cpus = choose_cpus(spec);
        let cgroups = shell.cgroups.plan(limits);
        let enforcement = Mechanisms {
            limits,
            cgroups: &cgroups,
            landlock,
            host_id: shell.plan.host_id,
            pinned: cpus.len(),
            root: shell.plan.root.as_ref(),
        }
        .enforcement();
        spec.accepts(&enforcement)?;
        let ended = scratch.path.join(request.name() + "-ended");
        let plan = NamespacePlan {
            scratch: OsBytes::new(scratch.path.join(request.name())),
            watch_cpus: !cgroups.limits("cpu"),
            cgroups: cgroups.groups,
            cpus,
            threads: limits.threads(),
            shared_memory: limits.memory().as_u64() / 2,
            landlock: landlock.is_some(),
            watch_execs: spec.watches_programs(),
            follow_shells: spec.has_steps(),
            has_gateway: spec.traffic().is_some(),
            watch_connects: cofferdam_host::names_addresses(spec),
            set_aside_as: backend.defers_removal.then(|| OsBytes::new(ended)),
        };
        Ok(Self { plan, enforcement, scratch })
    }
}

/// Chooses as many processors as the limit, so that programs size their pools to it.
pub(crate) fn choose_cpus(spec: &Spec) -> Vec<u32> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let allowed: Vec<_> =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u32).collect();
    let wanted = (spec.limits().cpus().ceil() as usize).min(allowed.len());
    // A random start spreads sandboxes over the machine.
    let start = spec.identity().sandbox().as_u64() as usize % allowed.len().max(1);
    allowed.iter().cycle().skip(start).take(wanted).copied().collect()
}
