//! The sandbox that every backend of ours returns.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_core::backend::{Files, Info, Spec};
use cofferdam_core::{
    ByteSize, Change, Changes, Child, Command, CurrentUsage, Error, ExposeSecret, ForwardedPort,
    Report, Result, Sandbox, SavedLayer, Snapshot, SnapshotOptions, async_trait,
};
use cofferdam_image::etc::HOME;
use cofferdam_wire::{Event, Request};
use cofferdam_workspace::placement::Method;
use cofferdam_workspace::{Environment, Recorder, Snapshots, WriteMode};

use crate::channel::egress::{self, Gateway};
use crate::channel::{Channel, Incoming, Phase, Purpose, sudo};
use crate::ending::Lifecycle;
use crate::files::GuestFiles;
use crate::launch::Role;
use crate::layers::{Layers, Part};
use crate::supply::MirroredVolume;
use crate::work::Work;
use crate::write_back::WriteBack;
use crate::{Launch, command, forward};

pub(crate) struct GuestSandbox {
    spec: Spec,
    info: Info,
    channel: Arc<Channel>,
    workspace: PathBuf,
    env: BTreeMap<OsString, OsString>,
    files: GuestFiles,
    snapshots: Snapshots,
    layers: Layers,
    gateway: Option<Gateway>,
    life: Arc<Lifecycle>,
}

impl GuestSandbox {
    pub(crate) fn new(
        spec: &Spec,
        info: Info,
        channel: Arc<Channel>,
        launch: Launch,
        gateway: Option<Gateway>,
        work: Work,
        mirrored: Vec<MirroredVolume>,
    ) -> Self {
        let Launch { env, placement, role, system, gateway_marks, .. } = launch;
        channel.answer_sudo_with(sudo::Settings { env: env.clone(), has_root: system.is_some() });
        let files = GuestFiles::new(channel.clone(), spec);
        let is_mirrored = role == Role::Sandbox && placement.workspace_method() == Method::Mirror;
        let write_back = WriteBack::start(&files, &work, is_mirrored, mirrored);
        Self {
            spec: spec.clone(),
            snapshots: Snapshots::new(spec.workspace(), work.collector.clone()),
            layers: Layers::new(channel.clone(), spec, system, gateway_marks),
            info,
            workspace: spec.workspace().path().into(),
            env,
            files,
            gateway: gateway.filter(|_| role == Role::Sandbox),
            life: Arc::new(Lifecycle::new(channel.clone(), work, write_back)),
            channel,
        }
    }

    /// Returns the recorder once the sandbox is gone and only its saved work is left, and secures
    /// that work.
    async fn saved_work(&self) -> Result<Option<&Arc<Recorder>>> {
        let work = &self.life.work;
        let is_left =
            work.options.write_mode == WriteMode::Isolated && self.channel.closed().is_some();
        let Some(recorder) = work.recorder.as_ref().filter(|_| is_left) else { return Ok(None) };
        self.channel.reaches(|phase| matches!(phase, Phase::Gone(_))).await;
        recorder.finish().await.map(|()| Some(recorder))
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
impl Sandbox for GuestSandbox {
    fn info(&self) -> &Info {
        &self.info
    }

    fn files(&self) -> &dyn Files {
        self.life.write_back.as_ref().map_or(&self.files, |write_back| write_back)
    }

    async fn spawn(&self, mut command: Command) -> Result<Child> {
        self.channel.check_running()?;
        if let Some(gateway) = &self.gateway {
            let exposed = gateway.exposed().await?;
            command = exposed
                .iter()
                .fold(command, |command, (name, value)| command.env(name, value.expose_secret()));
            if !exposed.is_empty() {
                let names: Vec<_> = exposed.iter().map(|(name, _)| name.as_str()).collect();
                command = command.env("COFFERDAM_EXPOSED", names.join(" "));
            }
        }
        let request = command::describe(&command, &self.env, &self.workspace);
        let (events, control) = command::spawn(&self.channel, &command, request).await?;
        let mut events = egress::redacted(events, self.gateway.as_ref());
        if let Some(write_back) = &self.life.write_back {
            events = write_back.after_command(events);
        }
        Ok(Child::new(events, control))
    }

    async fn restart_lifetime(&self) -> Result<()> {
        self.channel.restart_lifetime();
        self.life.fetch_usage(&Request::RestartLifetime).await
    }

    async fn extend_lifetime(&self, by: Duration) -> Result<()> {
        self.channel.extend_lifetime(by)?;
        self.life.fetch_usage(&Request::ExtendLifetime(by)).await
    }

    async fn forward_port(&self, port: u16, host_port: u16) -> Result<ForwardedPort> {
        self.channel.check_running()?;
        forward::forward((self.spec.clone(), self.channel.clone()), port, host_port).await
    }

    async fn snapshot(&self) -> Result<Snapshot> {
        self.snapshots.take(None).await
    }

    async fn snapshot_with(&self, options: SnapshotOptions) -> Result<Snapshot> {
        if !options.includes_environment() {
            return self.snapshot().await;
        }
        let image = <dyn Sandbox>::image(self).filter(|_| self.layers.has_system());
        let environment = Environment::new(image.map(|image| image.digest().into()))?;
        let mut left_out = self.layers.save(Part::Home, &environment.home()).await?.left_out;
        if let Some((_, file)) = environment.system() {
            left_out.extend(self.layers.save(Part::System, &file).await?.left_out);
        }
        Ok(self.snapshots.take(Some(environment)).await?.with_left_out(left_out))
    }

    async fn restore_environment(&self, snapshot: &Snapshot) -> Result<()> {
        let Some(environment) = Environment::of(snapshot) else {
            return Err(Error::invalid(
                "snapshot",
                "its environment comes from another kind of backend",
            ));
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
        // A home that is a volume has content of its own, which is the user's.
        if self.spec.volumes().iter().any(|volume| volume.path == Path::new(HOME)) {
            return Ok(());
        }
        self.layers.load(Part::Home, &environment.home()).await
    }

    async fn save_system_layer(&self, file: &Path) -> Result<SavedLayer> {
        self.layers.save(Part::System, file).await
    }

    async fn load_system_layer(&self, file: &Path) -> Result<()> {
        self.layers.load(Part::System, file).await
    }

    async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        self.snapshots.restore(snapshot).await?;
        match &self.life.write_back {
            Some(write_back) => write_back.after_a_write().await,
            None => Ok(()),
        }
    }

    async fn resume_work(&self, work: &Changes) -> Result<Vec<PathBuf>> {
        let left_out = self.life.work.collector.resume(work).await?;
        if let Some(recorder) = self.life.work.checkpoints() {
            recorder.checkpoint(false).await?;
        }
        Ok(left_out)
    }

    async fn revoke(&self, credential: &str) -> Result<()> {
        let none = || Error::invalid("credential", "the sandbox has none");
        self.gateway.as_ref().ok_or_else(none)?.revoke(credential).await
    }

    async fn aliases(&self, command: &Command) -> Result<Vec<PathBuf>> {
        command::aliases(&self.channel, command::describe(command, &self.env, &self.workspace))
            .await
    }

    async fn changes(&self) -> Result<Changes> {
        if let Some(recorder) = self.saved_work().await? {
            return recorder.saved_changes().await;
        }
        let notes = self.life.write_back.as_ref().map(WriteBack::notes).unwrap_or_default();
        Ok(self.life.work.collector.changes().await?.with_notes(notes))
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        let Some(recorder) = self.saved_work().await? else {
            return self.life.work.collector.changed_files().await;
        };
        let changes = recorder.saved_changes().await?;
        let mut all: Vec<Change> = changes.iter().chain(changes.withheld()).cloned().collect();
        all.sort_by(|first, second| first.path.cmp(&second.path));
        Ok(all)
    }

    async fn report(&self) -> Result<Report> {
        self.channel.check_running()?;
        self.life.fetch_usage(&Request::Usage).await.map(|()| self.last_report())
    }

    async fn current_usage(&self) -> Result<CurrentUsage> {
        let purpose = Purpose("measure", self.workspace.clone());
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
        self.spec.limits().has_lifetime().then(|| self.channel.time_remaining())
    }

    async fn stop(&self) -> Result<Report> {
        self.life.stop().await.map(|()| self.last_report())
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
