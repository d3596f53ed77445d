//! Joins a sandbox to the collecting and the saving of its work.

use std::future::Future;
use std::sync::Arc;

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result, WorkspaceSource};
use cofferdam_workspace::blocking::run_blocking;
use cofferdam_workspace::{
    Collector, CollectorOptions, LayerKind, Recorder, WorkspaceFiles, WriteMode,
};

use crate::Launch;
use crate::channel::Channel;
use crate::files::GuestFiles;
use crate::steps::Steps;

pub(crate) struct Work {
    pub(crate) options: CollectorOptions,
    pub(crate) collector: Collector,
    /// This is `None` unless the caller has named a store, and there can be work to save in it.
    pub(crate) recorder: Option<Arc<Recorder>>,
    pub(crate) steps: Option<Arc<Steps>>,
    has_copied_layer: bool,
}

impl Work {
    pub(crate) fn begin(
        spec: &Spec,
        channel: &Arc<Channel>,
        launch: &Launch,
    ) -> impl Future<Output = Result<Self>> + use<> {
        let write_mode = match spec.workspace().source() {
            WorkspaceSource::ReadOnly(_) => WriteMode::ReadOnly,
            WorkspaceSource::ReadWrite(_) => WriteMode::Direct,
            _ => WriteMode::Isolated,
        };
        let files = match launch.is_for_the_caller() {
            true => launch.placement.workspace().clone(),
            false => Arc::<WorkspaceFiles>::default(),
        };
        let guest_files = GuestFiles::new(channel.clone(), spec);
        let has_steps = spec.has_steps() && launch.is_for_the_caller();
        let options = CollectorOptions {
            files: Arc::new(guest_files.clone()),
            id: files.work_id().map_or_else(|| spec.identity().sandbox().to_string(), Into::into),
            path: spec.workspace().path().into(),
            write_mode,
            disk_limit: spec.limits().disk().as_u64(),
            progress: spec.work().progress.clone(),
        };
        let is_saved = files.work_id().is_some();
        let has_copied_layer = launch.layers.iter().any(|layer| layer.kind == LayerKind::Copy);
        let layers = launch.layers.clone();
        let spec = spec.clone();
        let make = move || {
            let recorder = Recorder::begin(&spec, &files, options.clone(), layers)?.map(Arc::new);
            let collector = match &recorder {
                Some(recorder) => recorder.collector().clone(),
                None => Collector::new(options.clone(), files),
            };
            let keeper = has_steps
                .then(|| collector.step_keeper(spec.step_budget().as_u64()))
                .transpose()?;
            if let Some((recorder, keeper)) = recorder.as_ref().zip(keeper.as_ref()) {
                recorder.keep_steps(keeper);
            }
            let steps = keeper.map(|keeper| Steps::new(&spec, guest_files, keeper));
            Ok(Self { options, collector, recorder, steps, has_copied_layer })
        };
        async move { if is_saved { run_blocking(make).await } else { make() } }
    }

    /// Call this when the workspace has been copied in, and no command has run yet.
    pub(crate) async fn note_supplied(&self) -> Result<()> {
        match self.recorder.clone().filter(|_| self.has_copied_layer) {
            Some(recorder) => run_blocking(move || recorder.note_fresh_copies()).await,
            None => Ok(()),
        }
    }

    /// Removes the record of a sandbox that could not be made.
    pub(crate) async fn abandon(&self) {
        if let Some(recorder) = &self.recorder
            && let Err(error) = recorder.discard().await
        {
            tracing::warn!(%error, "cannot remove the record of a sandbox that was never made");
        }
    }

    pub(crate) fn checkpoints(&self) -> Option<&Arc<Recorder>> {
        self.recorder.as_ref().filter(|recorder| recorder.needs_checkpoints())
    }

    /// Saves what a stopped sandbox has. If the store has no room, another place is tried and named.
    pub(crate) async fn last_checkpoint(&self) -> Result<()> {
        let Some(recorder) = self.checkpoints() else { return Ok(()) };
        let Err(error) = recorder.checkpoint(true).await else { return Ok(()) };
        let Some(kind) = error.io_kind() else { return Err(error) };
        let Ok(store) = recorder.rescue().await else { return Err(error) };
        let cause = std::io::Error::new(kind, error.to_string());
        Err(Error::io("save the work in its store, so it is in the store", store, cause))
    }

    /// Call this when the sandbox is gone. `is_carried_back` says that a read-write workspace has
    /// all of the work.
    pub(crate) async fn finish(&self, is_carried_back: bool) -> Result<()> {
        if let Some(steps) = &self.steps {
            steps.close().await?;
        }
        match &self.recorder {
            Some(recorder) if self.options.write_mode == WriteMode::Direct && is_carried_back => {
                recorder.discard().await
            }
            Some(recorder) => recorder.finish().await,
            None => self.collector.close().await,
        }
    }
}
