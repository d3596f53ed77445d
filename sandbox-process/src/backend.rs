//! The backend, and the order of its steps.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::backend::Spec;
use cofferdam_core::{Backend, Error, Result, Sandbox, async_trait};
use cofferdam_host::wire::{self, Fault};
use cofferdam_host::{LaunchError, clone_beneath, connect, work_store};
use tempfile::TempDir;
use tokio::task::{JoinError, spawn_blocking};

use crate::keeper::Keeper;
use crate::plan::{Draft, Foundation};
use crate::survey::Survey;
use crate::{fence, kernel, scratch};

/// Sandboxes made of Linux namespaces, seccomp, Landlock and cgroups. It needs Linux 5.14.
///
/// The sandbox sees the host's system directories and the toolchains on `PATH`, read-only.
#[derive(Debug, Clone, Default)]
pub struct ProcessBackend {
    pub(crate) scratch_dir: Option<PathBuf>,
    pub(crate) no_cgroups: bool,
    pub(crate) no_toolchains: bool,
    pub(crate) always_copy: bool,
    tier: Tier,
}

/// What the process backend builds its wall of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// Namespaces, with seccomp and Landlock. Where the host refuses those, creation fails.
    #[default]
    Namespaces,
    /// Landlock and seccomp alone, on Linux 5.19 or later. It is weaker, as `enforcement()` says, and
    /// has no socket, gateway, volume or read-only workspace. The workspace is at a path of its choosing.
    Landlock,
    /// Namespaces or, where the host refuses those, Landlock. A note says so.
    BestAvailable,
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
    /// it. That is slower, but later edits on the host stay out of the sandbox's sight.
    #[must_use]
    pub fn copy_workspace(self, always: bool) -> Self {
        Self { always_copy: always, ..self }
    }

    /// What to build the wall of.
    #[must_use]
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }

    /// The host is surveyed while the keeper starts on what it can already do.
    async fn launch(&self, draft: Draft) -> Result<Box<dyn Sandbox>, LaunchError> {
        let draft = Arc::new(draft);
        let (for_survey, for_start) = (draft.clone(), draft.clone());
        let surveying = spawn_blocking(move || Survey::take(&for_survey));
        let starting = spawn_blocking(move || -> Result<_> {
            let mut keeper = Keeper::start(None)?;
            let foundation = Foundation::plan(&for_start, keeper.pid());
            foundation.iter().for_each(|foundation| keeper.send_plan(&foundation.plan));
            Ok((keeper, foundation))
        });
        let (keeper, foundation) = joined(starting.await).map_err(LaunchError::Other)?;
        let planned =
            joined(surveying.await).and_then(|survey| survey.complete(&draft, foundation?));
        match planned {
            Ok((items, launch)) => {
                let (channel, wall) =
                    keeper.send_last(wire::encode(&items)).await.map_err(LaunchError::Other)?;
                connect(&draft.spec, launch, channel.into_split(), wall).await
            }
            Err(error) => {
                keeper.abandon().await;
                Err(LaunchError::Other(error))
            }
        }
    }
}

fn joined<T>(result: Result<Result<T>, JoinError>) -> Result<T> {
    result.map_err(|error| Error::Other(error.into()))?
}

#[async_trait]
impl Backend for ProcessBackend {
    fn name(&self) -> &str {
        "process"
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        let places = self.scratch_dir.clone().into_iter().chain(scratch::candidates());
        joined(spawn_blocking(|| scratch::sweep(&Vec::from_iter(places))).await)
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        kernel::check_version()?;
        let store = work_store(spec)?;
        if self.tier == Tier::Landlock {
            return fence::create(self, spec, store, None).await;
        }
        let mut refusal = None;
        loop {
            let clone =
                clone_beneath(
                    spec,
                    || Ok(scratch::choose(self.scratch_dir.as_deref(), None)?.path),
                )
                .await?;
            let draft = Draft {
                backend: self.clone(),
                spec: spec.clone(),
                clone: clone.as_ref().map(|clone| clone.path().into()),
                refusal: refusal.clone(),
                store: store.clone(),
            };
            match self.launch(draft).await {
                Ok(sandbox) => {
                    // The keeper, or the saving of the work, removes it from here on.
                    drop(clone.map(TempDir::keep));
                    return Ok(sandbox);
                }
                Err(LaunchError::Wall(failure))
                    if failure.fault == Fault::Layering && refusal.is_none() =>
                {
                    tracing::debug!(failure.message, "trying again with no overlay");
                    refusal = Some(failure.message);
                }
                Err(LaunchError::Wall(failure))
                    if failure.fault == Fault::Namespaces && self.tier == Tier::BestAvailable =>
                {
                    return fence::create(self, spec, store, Some(failure)).await;
                }
                Err(LaunchError::Wall(failure)) => return Err(kernel::explain(failure)),
                Err(LaunchError::Other(error)) => return Err(error),
            }
        }
    }
}
