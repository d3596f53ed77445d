//! From a backend's byte stream to a ready sandbox.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_core::backend::{Info, Mount, Spec};
use cofferdam_core::{Enforcement, Error, Level, Result, Safeguard, Sandbox};
use cofferdam_wire::contained::Contained;
use cofferdam_wire::{Config, Failure, Lane, OsBytes, Request, VERSION};
use cofferdam_workspace::{HostWorkspace, LayerPlan};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::assessment::assess;
use crate::channel::egress::{self, Setup};
use crate::channel::{Channel, Closed, Phase, Purpose, Wall};
use crate::container::inherit;
use crate::files::upload::Observer;
use crate::sandbox::GuestSandbox;
use crate::supply::{self, Load, Supply};
use crate::work::Work;

/// The least that a helper gets, however short the sandbox's own life.
const HELPERS_LIFETIME: Duration = Duration::from_secs(3600);

/// It spares a new guest a large buffer.
const SMALL_FRAME: usize = 30 << 10;

/// What a backend knows about the wall that it has built.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Launch {
    /// How it enforces each restriction. A contained guest finds that out, and then these overrule
    /// it, except where it has found a restriction absent.
    pub enforcement: Enforcement,
    /// Set if somebody else has built the wall.
    pub contained: Option<Contained>,
    /// What the guest is there for.
    pub role: Role,
    /// What else the user should know.
    pub notes: Vec<String>,
    /// The variables that suit what is inside, such as `PATH` and `HOME`.
    pub env: BTreeMap<OsString, OsString>,
    /// The image's variables, which yield to all others.
    pub image_env: BTreeMap<OsString, OsString>,
    /// Files to write before the first command.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// The host directory that the workspace comes from, unless it starts empty.
    pub origin: Option<Arc<HostWorkspace>>,
    /// How the origin gets inside.
    pub supply: Supply,
    /// What is to be read-only. Unless the guest is only a loader, it is told to seal that.
    pub loads: Vec<Load>,
    /// Whether the wall shows the writable volumes. If not, it has an empty directory for each, which
    /// is filled, and whose changes are carried back after each command.
    pub shows_volumes: bool,
    /// Is told how a copy is getting on.
    pub observer: Observer,
    /// A host directory on disk, for the content of changes.
    pub spool: PathBuf,
    /// The host directories that receive the workspace's writes and outlive the sandbox, if the work
    /// is saved. With none, the work is saved by checkpoints.
    pub layers: Vec<LayerPlan>,
}

/// What a guest is there for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// The caller's sandbox.
    #[default]
    Sandbox,
    /// Takes a copy of the workspace, and runs nothing.
    Loader,
    /// Runs the caller's own script, whose traces are kept. It has the network, but no variable.
    SetUp,
}

/// Why there is no sandbox. Nothing of it is left.
#[derive(Debug)]
pub enum LaunchError {
    /// The guest could not build the wall. The backend may know a fix, or another way.
    Wall(Failure),
    /// Anything else.
    Other(Error),
}

impl fmt::Display for LaunchError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wall(failure) => formatter.write_str(&failure.message),
            Self::Other(error) => error.fmt(formatter),
        }
    }
}

/// Ends a sandbox whose creation is abandoned.
struct Unfinished(Option<Arc<Channel>>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(|channel| channel.close(Closed::Destroyed));
    }
}

/// Greets the guest at the other end of the byte stream, and supplies its workspace if need be.
pub async fn connect(
    spec: &Spec,
    mut launch: Launch,
    (reader, writer): (
        impl AsyncRead + Send + Unpin + 'static,
        impl AsyncWrite + Send + Unpin + 'static,
    ),
    mut wall: impl Wall + 'static,
) -> Result<Box<dyn Sandbox>, LaunchError> {
    let prepared = if launch.role == Role::Loader { Ok(None) } else { egress::prepare(spec).await };
    let (gateway, setup) = match prepared {
        Ok(prepared) => prepared.unzip(),
        Err(error) => {
            drop((reader, writer));
            wall.tear_down().await.ok();
            return Err(LaunchError::Other(error));
        }
    };
    let lifetime = spec.limits().lifetime().max(if launch.role == Role::Sandbox {
        Duration::ZERO
    } else {
        HELPERS_LIFETIME
    });
    let channel = Channel::start(
        Box::new(reader),
        Box::new(writer),
        Box::new(wall),
        gateway.clone(),
        lifetime,
    );
    if let Some(patience) = launch.contained.as_ref().and_then(|contained| contained.patience) {
        tokio::spawn(channel.clone().keep_alive(patience));
    }
    let mut unfinished = Unfinished(Some(channel.clone()));
    let config = Config {
        workspace: OsBytes::new(spec.workspace().path()),
        memory: spec.limits().memory().as_u64(),
        disk: spec.limits().disk().as_u64(),
        processes: spec.limits().processes(),
        lifetime,
        gateway: setup.as_ref().map(|setup| setup.addresses.clone()),
        contained: launch.contained.clone(),
    };
    furnish(spec, &mut launch, setup);
    // The base is written down while the wall is still being built.
    let beginning = Work::begin(spec, &channel, &launch);
    let (work, started) = tokio::join!(beginning, start(spec, &channel, config, &mut launch));
    let ready = match (&work, started) {
        (Ok(work), Ok(volumes)) => work.note_supplied().await.map(|()| volumes),
        (_, started) => started,
    };
    let (work, mirrored) = match (work, ready) {
        (Ok(work), Ok(volumes)) => (work, volumes),
        (work, ready) => {
            drop(unfinished);
            channel.reaches(|phase| matches!(phase, Phase::Gone(_))).await;
            if let Ok(work) = &work {
                work.abandon().await;
            }
            let error = ready.err().or(work.err()).unwrap_or_else(|| Closed::Destroyed.into());
            return Err(match channel.closed() {
                Some(Closed::Failed(failure)) => LaunchError::Wall(failure),
                _ => LaunchError::Other(error),
            });
        }
    };
    let hidden = launch.origin.as_ref().map(|origin| origin.secrets().to_vec()).unwrap_or_default();
    let info = Info::new(spec, std::mem::take(&mut launch.enforcement))
        .with_hidden(hidden)
        .with_volumes()
        .with_saved_work()
        .with_end_signal(channel.end_signal())
        .with_gateway(gateway.is_some());
    let info = info.with_notes(std::mem::take(&mut launch.notes));
    // From here on, dropping the sandbox ends it.
    unfinished.0 = None;
    Ok(Box::new(GuestSandbox::new(spec, info, channel, launch, gateway, work, mirrored)))
}

/// Adds the gateway's variables and files, and the caller's variables, to the backend's.
fn furnish(spec: &Spec, launch: &mut Launch, setup: Option<Setup>) {
    let Launch { env, files, role, .. } = launch;
    env.extend(
        setup.iter().flat_map(|setup| &setup.env).map(|(name, value)| (name.into(), value.into())),
    );
    for (name, value) in spec.env().filter(|_| *role == Role::Sandbox) {
        // The gateway's trust store must not be lost to a heap size.
        let ours = env.get(name).filter(|_| name == "JAVA_TOOL_OPTIONS" && setup.is_some());
        let value = ours.map_or_else(|| value.into(), |ours| [ours, value].join(" ".as_ref()));
        env.insert(name.into(), value);
    }
    let Some(setup) = setup else { return };
    let directory = |name: &str| env.get(&OsString::from(name)).map(PathBuf::from);
    let cargo = directory("CARGO_HOME").or_else(|| Some(directory("HOME")?.join(".cargo")));
    files.extend(
        cargo
            .zip(setup.cargo_config)
            .map(|(home, config)| (home.join("config.toml"), config.into())),
    );
    files.extend(setup.files.into_iter().map(|(path, content)| (path.into(), content)));
}

async fn start(
    spec: &Spec,
    channel: &Arc<Channel>,
    config: Config,
    launch: &mut Launch,
) -> Result<Vec<(Mount, Arc<HostWorkspace>)>> {
    channel.send_control(&Request::Hello(VERSION))?;
    channel.send_control(&Request::Configure(config))?;
    write_files(channel, std::mem::take(&mut launch.files)).await?;
    if let Phase::Gone(_) = channel.reaches(|phase| !matches!(phase, Phase::Starting)).await {
        return Err(channel.closed().unwrap_or(Closed::Destroyed).into());
    }
    if launch.contained.is_some() {
        let found =
            channel.findings().ok_or_else(|| channel.breach("it did not say what it found"))?;
        let overrule = |seen: &Safeguard| {
            launch
                .enforcement
                .get(seen.restriction)
                .filter(|_| seen.level != Level::Absent)
                .unwrap_or(seen)
                .clone()
        };
        launch.enforcement = assess(&found, spec.limits()).iter().map(overrule).collect();
        let reported =
            found.env.iter().map(|(name, value)| (name.as_path().into(), value.as_path().into()));
        inherit(&mut launch.env, std::mem::take(&mut launch.image_env).into_iter().chain(reported));
        // Before any of the caller's files are sent.
        if launch.role != Role::SetUp {
            spec.accepts(&launch.enforcement)?;
        }
    }
    if let Some(origin) = &launch.origin {
        origin.wait_until_edits_show().await;
    }
    supply::supply(spec, channel, launch).await
}

/// All are sent before any answer is awaited, so that they arrive with the guest's start.
async fn write_files(channel: &Arc<Channel>, files: Vec<(PathBuf, Vec<u8>)>) -> Result<()> {
    let mut streams = Vec::new();
    for (path, content) in files {
        let mut stream =
            channel.open(&Request::Write(OsBytes::new(&path)), Purpose("write", path))?;
        for piece in content.chunks(SMALL_FRAME) {
            stream.send(Lane::Content, piece).await?;
        }
        stream.outgoing.message(&Request::EndOfInput);
        streams.push(stream);
    }
    for mut stream in streams {
        stream.done().await?;
    }
    channel.forget_bytes_in();
    Ok(())
}
