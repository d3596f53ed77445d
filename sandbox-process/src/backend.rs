//! The backend, and the order of its steps.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_host::wire::{self, Fault};
use cofferdam_host::{LaunchError, connect};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Backend, Result, Sandbox, async_trait};
use cofferdam_workspace::WorkspaceFiles;
use cofferdam_workspace::blocking::run_blocking;

use crate::image::{self, ImageRoot, ImageSource};
use crate::layout::Layout;
use crate::plan::{CreateRequest, ResourcePlan};
use crate::shell::{Shell, ShellOptions};
use crate::spare::{self, SpareSlot};
use crate::survey::HostSurvey;
use crate::{kernel, landlock_tier, scratch};

/// How long namespaces wait for their workspace to be frozen or cloned.
const LONGEST_FREEZE: Duration = Duration::from_secs(7 * 24 * 3600);

/// Sandboxes made of Linux namespaces, seccomp, Landlock and cgroups. It needs Linux 5.14.
///
/// The sandbox sees the host's system directories and the toolchains on `PATH`, read-only. With the
/// `images` feature, it can have an OCI image as its root instead.
#[derive(Debug, Clone, Default)]
pub struct ProcessBackend {
    pub(crate) scratch_dir: Option<PathBuf>,
    pub(crate) no_cgroups: bool,
    pub(crate) no_toolchains: bool,
    pub(crate) always_copy: bool,
    pub(crate) defers_removal: bool,
    pub(crate) no_spare: bool,
    pub(crate) spare: Arc<SpareSlot>,
    pub(crate) tier: Tier,
    pub(crate) image: ImageSource,
}

/// What the process backend builds its isolation of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// Namespaces, with seccomp and Landlock. Where the host refuses those, creation fails.
    #[default]
    Namespaces,
    /// Landlock and seccomp alone, on Linux 5.19 or later. It is weaker, as `enforcement()` says. It has
    /// no mounts, so the workspace, the home and the volumes are at paths of its choosing.
    Landlock,
    /// Namespaces or, where the host refuses those, Landlock. A note says so.
    BestAvailable,
    /// Namespaces or, where the host refuses those, Landlock if it would show nothing, as in a container of
    /// one's own. Elsewhere creation fails with `Error::WeakerTier`.
    Automatic,
}

impl ProcessBackend {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where to keep what sandboxes write. By default, the first of `TMPDIR`, `/var/tmp`,
    /// `~/.cache` and `/tmp` that is on a local disk and allows running programs.
    #[must_use]
    pub fn scratch_dir(self, directory: impl AsRef<Path>) -> Self {
        Self { scratch_dir: Some(directory.as_ref().into()), ..self }
    }

    /// Whether to use cgroups where they are to be had. Without them, memory is monitored.
    #[must_use]
    pub fn cgroups(self, enabled: bool) -> Self {
        Self { no_cgroups: !enabled, ..self }
    }

    /// Whether to show the toolchains on `PATH`. Without them, there are only system directories.
    #[must_use]
    pub fn toolchains(self, enabled: bool) -> Self {
        Self { no_toolchains: !enabled, ..self }
    }

    /// Whether to copy a copy-on-write workspace at the start, instead of laying an overlay over
    /// it. That is slower, and suits a program that an overlay upsets.
    #[must_use]
    pub fn copy_workspace(self, always: bool) -> Self {
        Self { always_copy: always, ..self }
    }

    /// What to build the isolation of.
    #[must_use]
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }

    /// Whether to keep empty namespaces ready for the next sandbox, which then starts sooner.
    ///
    /// A backend and its clones have at most one spare, from their second sandbox on. It has seen no
    /// workspace, policy or secret, and serves one sandbox. It ends when the backend is dropped, and after
    /// 30 seconds unused. Sandboxes on an image or on the Landlock tier have none.
    #[must_use]
    pub fn keep_spare(self, enabled: bool) -> Self {
        Self { no_spare: !enabled, ..self }
    }

    /// Whether `destroy` returns as soon as every process is dead and saved work is safe.
    ///
    /// The sandbox's directories and cgroups are then removed behind it, even if the application exits.
    /// A failure to remove them is not reported, and leaves them to `collect_garbage`. It is off by default,
    /// and has no effect on the Landlock tier.
    #[must_use]
    pub fn defer_removal(self, enabled: bool) -> Self {
        Self { defers_removal: enabled, ..self }
    }

    pub(crate) fn spare_slot(&self) -> Option<&Arc<SpareSlot>> {
        (!self.no_spare).then_some(&self.spare)
    }

    pub(crate) async fn create_on(
        &self,
        spec: &Spec,
        image: Option<ImageRoot>,
    ) -> Result<Box<dyn Sandbox>> {
        if self.tier == Tier::Landlock {
            return landlock_tier::create(self, spec, None).await;
        }
        let asked = spec;
        let spec = &asked.at_host_path(|path| match &image {
            Some(image) => image.has_room_at(path),
            None => Layout::is_free_on_the_host(path),
        });
        let (files, mut early) =
            tokio::join!(WorkspaceFiles::open(spec), self.start_early(spec, image.as_ref()));
        let files = match files {
            Ok(files) => files,
            Err(error) => {
                if let Some(shell) = early {
                    shell.supervisor.abandon().await;
                }
                return Err(error);
            }
        };
        let mut refusal = None;
        loop {
            let request = CreateRequest {
                backend: self.clone(),
                spec: spec.clone(),
                refusal: refusal.clone(),
                files: files.clone(),
                image: image.clone(),
                home: spec.users_home(),
            };
            match self.launch(request, early.take()).await {
                Ok(sandbox) => {
                    if let Some(slot) = self.spare_slot().filter(|_| image.is_none()) {
                        slot.refill(!self.no_cgroups);
                    }
                    return Ok(sandbox);
                }
                Err(LaunchError::Isolation(failure))
                    if failure.fault == Fault::Layering && refusal.is_none() =>
                {
                    tracing::debug!(failure.message, "trying again with no overlay");
                    refusal = Some(failure.message);
                }
                Err(LaunchError::Isolation(failure))
                    if failure.fault == Fault::Namespaces
                        && self.tier != Tier::Namespaces
                        && image.is_none() =>
                {
                    return landlock_tier::create(self, asked, Some(failure)).await;
                }
                Err(error) => return Err(kernel::explain(error)),
            }
        }
    }

    /// Namespaces need nothing of the workspace, so they are made while that is scanned, unless a spare has
    /// them already. If this fails, it does so again when they are needed.
    async fn start_early(&self, spec: &Spec, image: Option<&ImageRoot>) -> Option<Shell> {
        let mut options = ShellOptions::of_sandbox(self, spec, image);
        let has_image = image.is_some();
        if !has_image && self.spare_slot().is_some_and(|slot| slot.is_filled()) {
            return None;
        }
        let start = move || {
            options.spare = (!has_image).then(|| spare::plan(LONGEST_FREEZE));
            Shell::start(options)
        };
        run_blocking(start).await.ok()
    }

    /// The host is surveyed while the supervisor starts on what it can already do.
    async fn launch(
        &self,
        request: CreateRequest,
        early: Option<Shell>,
    ) -> Result<Box<dyn Sandbox>, LaunchError> {
        let request = Arc::new(request);
        let for_survey = request.clone();
        let for_start = request.clone();
        let surveying = run_blocking(move || HostSurvey::take(&for_survey));
        let starting = run_blocking(move || {
            let mut shell = early.map_or_else(|| for_start.shell(), Ok)?;
            let resources = ResourcePlan::plan(&for_start, &shell);
            for resources in resources.iter() {
                shell.supervisor.send_plan(&resources.plan);
            }
            Ok((shell.supervisor, resources))
        });
        let (survey, started) = tokio::join!(surveying, starting);
        let (supervisor, resources) = started.map_err(LaunchError::Other)?;
        let planned = survey.and_then(|survey| survey.complete(&request, resources?));
        match planned {
            Ok((items, launch)) => {
                let (channel, isolation) = supervisor
                    .send_last(wire::encode_plan(&items))
                    .await
                    .map_err(LaunchError::Other)?;
                connect(&request.spec, launch, channel, isolation).await
            }
            Err(error) => {
                supervisor.abandon().await;
                Err(LaunchError::Other(error))
            }
        }
    }
}

#[async_trait]
impl Backend for ProcessBackend {
    fn name(&self) -> &str {
        "process"
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        let places = self.scratch_dir.clone().into_iter().chain(scratch::candidates());
        run_blocking(|| scratch::sweep(&places.collect::<Vec<_>>())).await
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        kernel::check_version()?;
        image::create(self, spec).await
    }
}
