//! The sandbox that every backend of ours returns.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_image::etc::HOME;
use cofferdam_runtime::backend::{CopyOptions, FileAnswer, FileOperation, Info, Plumbing, Spec};
use cofferdam_runtime::{
    Access, ByteSize, Cause, CauseKind, Change, Changes, Child, Command, CurrentUsage, Error,
    ExposeSecret, ForwardedPort, History, Report, Result, Rewound, Sandbox, SavedLayer, Snapshot,
    SyncOptions, Synced, async_trait,
};
use cofferdam_wire::{Event, Request};
use cofferdam_workspace::{Environment, Recorder, Travel, WriteMode};

use crate::channel::egress::{self, Gateway};
use crate::channel::{Channel, Incoming, Phase, Purpose};
use crate::ending::{GRACE, Lifecycle};
use crate::files::GuestFiles;
use crate::layers::{Layers, Part, SecretFiles};
use crate::steps::Steps;
use crate::write_back::WriteBack;
use crate::{command, forward};

pub(crate) struct GuestSandbox {
    pub(crate) info: Info,
    pub(crate) channel: Arc<Channel>,
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) files: GuestFiles,
    pub(crate) layers: Layers,
    pub(crate) gateway: Option<Gateway>,
    pub(crate) adaptation: Option<Arc<egress::Adaptation>>,
    pub(crate) life: Arc<Lifecycle>,
}

impl GuestSandbox {
    /// Returns the recorder once the sandbox is gone and only its saved work is left, and secures
    /// that work.
    async fn saved_work(&self) -> Result<Option<&Arc<Recorder>>> {
        let work = &self.life.work;
        let is_left =
            work.options.write_mode == WriteMode::Isolated && self.channel.closed().is_some();
        let Some(recorder) = work.recorder.as_ref().filter(|_| is_left) else { return Ok(None) };
        self.channel.reaches(|phase| matches!(phase, Phase::Gone(_))).await;
        work.finish(false).await.map(|()| Some(recorder))
    }

    /// Lays in the home and the system layer of the snapshot that the sandbox starts from, if that has them.
    pub(crate) async fn restore_environment(&self) -> Result<()> {
        let Some(environment) = self.spec().workspace().snapshot().and_then(Environment::of) else {
            return Ok(());
        };
        if let Some((digest, file)) = environment.system() {
            let own = <dyn Sandbox>::image(self).map(|image| image.digest());
            if own != Some(digest) || !self.layers.has_system() {
                let reason = format!(
                    "its system layer needs the image {digest}, and a policy that grants root"
                );
                return Err(Error::invalid("snapshot", reason));
            }
            self.layers.load(Part::System, &file).await?;
        }
        if environment.tmp().exists() {
            self.layers.load(Part::Tmp, &environment.tmp()).await?;
        }
        // A home that is a volume has content of its own, which is the user's.
        if self.spec().volumes().iter().any(|volume| volume.path == Path::new(HOME)) {
            return Ok(());
        }
        self.layers.load(Part::Home, &environment.home()).await
    }

    fn spec(&self) -> &Spec {
        self.info.spec()
    }

    fn steps(&self) -> Result<&Arc<Steps>> {
        let reason = match self.life.work.options.write_mode {
            WriteMode::Isolated => "the sandbox makes no steps, as its budget for them is 0",
            _ => "only a copy-on-write workspace has steps",
        };
        self.life.work.steps.as_ref().ok_or_else(|| Error::invalid("request", reason))
    }

    /// Gives what `work` writes a step of its own, if there are steps.
    async fn in_a_step<T: Send + 'static>(
        &self,
        cause: Cause,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        match &self.life.work.steps {
            Some(steps) => Ok(steps.apart(cause, work).await?.0),
            None => work.await,
        }
    }

    async fn travel(&self, travel: Travel) -> Result<Rewound> {
        let rewound = self.steps()?.travel(travel).await?;
        if let Some(write_back) = &self.life.write_back {
            write_back.after_a_write().await?;
        }
        Ok(rewound)
    }

    fn last_report(&self) -> Report {
        let totals = self.channel.totals();
        let mut report = Report::default();
        report.usage = command::usage(totals.usage);
        report.commands = totals.commands;
        report.bytes_in = ByteSize::bytes(totals.bytes_in);
        report.bytes_out = ByteSize::bytes(totals.bytes_out);
        report
    }
}

#[async_trait]
impl Plumbing for GuestSandbox {
    fn info(&self) -> &Info {
        &self.info
    }

    async fn file(&self, path: &Path, operation: FileOperation) -> Result<FileAnswer> {
        let (name, access) = operation.kind();
        let mut running = None;
        if let (Some(steps), Access::Write) = (self.channel.steps(), access) {
            let target = if let FileOperation::Rename(to) = &operation { to } else { path };
            running = steps.begin_write(name, &[path, target]).await;
        }
        let mut answer = self.files.perform(path, operation, &self.env).await?;
        if let Some(running) = running {
            answer = running.during_write(answer);
        }
        match &self.life.write_back {
            Some(write_back) if access == Access::Write => write_back.after_operation(answer).await,
            _ => Ok(answer),
        }
    }

    async fn take_snapshot(&self, options: CopyOptions) -> Result<Snapshot> {
        let mut step = None;
        if let Some(number) = options.step {
            let steps = self.steps()?;
            steps.settle().await;
            step = Some((&steps.keeper, number));
        }
        if !options.includes_environment {
            return self.life.work.collector.snapshot(self.spec().workspace(), None, step).await;
        }
        let image = <dyn Sandbox>::image(self).filter(|_| self.layers.has_system());
        let environment = Environment::new(image.map(|image| image.digest().into()))?;
        let home = environment.home();
        let mut left_out =
            self.layers.save(Part::Home, &home, SecretFiles::LeftOut).await?.left_out;
        if let Some((_, file)) = environment.system() {
            left_out.extend(
                self.layers.save(Part::System, &file, SecretFiles::LeftOut).await?.left_out,
            );
        }
        if options.includes_tmp {
            let saved =
                self.layers.save(Part::Tmp, &environment.tmp(), SecretFiles::LeftOut).await?;
            left_out.extend(saved.left_out);
        }
        let snapshot =
            self.life.work.collector.snapshot(self.spec().workspace(), Some(environment), step);
        Ok(snapshot.await?.with_left_out(left_out))
    }

    async fn write_system_layer(&self, file: &Path, keeps_secrets: bool) -> Result<SavedLayer> {
        let secret_files = if keeps_secrets { SecretFiles::Kept } else { SecretFiles::LeftOut };
        self.layers.save(Part::System, file, secret_files).await
    }
}

#[async_trait]
impl Sandbox for GuestSandbox {
    async fn spawn(&self, mut command: Command) -> Result<Child> {
        self.channel.check_running()?;
        if let Some(gateway) = &self.gateway {
            let exposed = gateway.exposed().await?;
            for (name, value) in &exposed {
                command = command.env(name, value.expose_secret());
            }
            if !exposed.is_empty() {
                let names: Vec<_> = exposed.iter().map(|(name, _)| name.as_str()).collect();
                command = command.env("COFFERDAM_EXPOSED", names.join(" "));
            }
        }
        let mut env = Cow::Borrowed(&self.env);
        for (name, value) in self.adaptation.iter().flat_map(|adaptation| adaptation.env()) {
            env.to_mut().entry(name.into()).or_insert(value.into());
        }
        let request = command::describe(&command, &env, self.spec().workspace().path());
        let (events, control) = command::spawn(&self.channel, &command, request).await?;
        let mut events = egress::redacted(events, self.gateway.as_ref());
        if let Some(write_back) = &self.life.write_back {
            events = write_back.after_command(events);
        }
        Ok(Child::new(events, control))
    }

    async fn extend_lifetime(&self, by: Duration) -> Result<()> {
        self.channel.extend_lifetime(by)?;
        self.life.fetch_usage(&Request::ExtendLifetime(by)).await
    }

    async fn forward_port(&self, port: u16, host_port: u16) -> Result<ForwardedPort> {
        self.channel.check_running()?;
        forward::forward((self.spec().clone(), self.channel.clone()), port, host_port).await
    }

    async fn load_system_layer(&self, file: &Path) -> Result<()> {
        self.layers.load(Part::System, file).await
    }

    async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        let collector = self.life.work.collector.clone();
        let snapshot = snapshot.clone();
        let cause = Cause::new(CauseKind::Other, "restore a snapshot");
        self.in_a_step(cause, async move { collector.restore(&snapshot).await }).await?;
        match &self.life.write_back {
            Some(write_back) => write_back.after_a_write().await,
            None => Ok(()),
        }
    }

    async fn history(&self) -> Result<History> {
        self.steps()?.history().await
    }

    async fn changes_in(&self, step: u64) -> Result<Changes> {
        let steps = self.steps()?;
        steps.settle().await;
        steps.keeper.changes_in(step).await
    }

    async fn rewind(&self, step: u64) -> Result<Rewound> {
        self.travel(Travel::Rewind(step)).await
    }

    async fn revert(&self, step: u64) -> Result<Rewound> {
        self.travel(Travel::Revert(step)).await
    }

    async fn sync(&self, options: &SyncOptions) -> Result<Synced> {
        self.channel.check_running()?;
        let collector = self.life.work.collector.clone();
        let options = options.clone();
        let cause = Cause::new(CauseKind::Sync, "sync");
        self.in_a_step(cause, async move { collector.sync(&options).await }).await
    }

    async fn needs_sync(&self) -> Result<bool> {
        self.channel.check_running()?;
        self.life.work.collector.needs_sync().await
    }

    async fn resume_work(&self, work: &Changes) -> Result<Vec<PathBuf>> {
        let collector = self.life.work.collector.clone();
        let work = work.clone();
        let cause = Cause::new(CauseKind::Other, "resume saved work");
        let left_out = self.in_a_step(cause, async move { collector.resume(&work).await }).await?;
        if let Some(recorder) = self.life.work.checkpoints() {
            recorder.checkpoint(false).await?;
        }
        Ok(left_out)
    }

    async fn revoke(&self, credential: &str) -> Result<()> {
        let none = || Error::invalid("credential", "the sandbox has none");
        self.gateway.as_ref().ok_or_else(none)?.revoke(credential).await
    }

    async fn changes(&self) -> Result<Changes> {
        if let Some(recorder) = self.saved_work().await? {
            return recorder.saved_changes().await;
        }
        let notes = self.life.write_back.as_ref().map(WriteBack::notes).unwrap_or_default();
        Ok(self.life.work.collector.changes().await?.with_notes(notes))
    }

    async fn changes_without_ignored(&self) -> Result<Changes> {
        if self.life.write_back.is_some() || self.saved_work().await?.is_some() {
            return self.changes().await;
        }
        self.life.work.collector.changes_without_ignored().await
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        let Some(recorder) = self.saved_work().await? else {
            return self.life.work.collector.changed_files().await;
        };
        Ok(recorder.saved_changes().await?.all().into())
    }

    async fn report(&self) -> Result<Report> {
        self.channel.check_running()?;
        self.life.fetch_usage(&Request::Usage).await.map(|()| self.last_report())
    }

    async fn current_usage(&self) -> Result<CurrentUsage> {
        let purpose = Purpose("measure", self.spec().workspace().path().into());
        let mut stream = self.channel.open(&Request::CurrentUsage, purpose)?;
        let Incoming::Event(Event::CurrentUsage { memory, disk, processes }) =
            stream.next().await?
        else {
            return Err(stream.unexpected());
        };
        let mut current = CurrentUsage::default();
        current.memory = ByteSize::bytes(memory);
        current.disk = ByteSize::bytes(disk);
        current.processes = processes;
        Ok(current)
    }

    fn time_remaining(&self) -> Option<Duration> {
        self.channel.time_remaining()
    }

    async fn stop(&self) -> Result<Report> {
        self.life.stop(GRACE).await.map(|()| self.last_report())
    }

    async fn destroy(&self) -> Result<Report> {
        self.life.destroy().await.map(|()| self.last_report())
    }
}

impl Drop for GuestSandbox {
    fn drop(&mut self) {
        // Work that is saved by checkpoints has one more due. If the runtime drops this task instead,
        // the sandbox ends there and then.
        if self.life.work.checkpoints().is_some()
            && self.channel.closed().is_none()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let life = self.life.clone();
            runtime.spawn(async move {
                if let Err(error) = life.destroy().await {
                    tracing::warn!(%error, "cannot save the work of a sandbox that was dropped");
                }
            });
        }
    }
}
