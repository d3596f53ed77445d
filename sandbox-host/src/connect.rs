//! Turns a backend's byte stream into a ready sandbox.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_image::etc::HOME;
use cofferdam_runtime::backend::{Info, Spec};
use cofferdam_runtime::{Error, Level, Restriction, Result, Safeguard, Sandbox};
use cofferdam_wire::{Config, Failure, Lane, OsBytes, Request, VERSION};
use cofferdam_workspace::placement::Placement;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::channel::egress::{self, Setup};
use crate::channel::{Channel, Closed, Phase, Purpose, sudo};
use crate::ending::Lifecycle;
use crate::files::GuestFiles;
use crate::forward::GuestDialer;
use crate::launch::Role;
use crate::layers::Layers;
use crate::sandbox::GuestSandbox;
use crate::supply::{self, MirroredVolume};
use crate::work::Work;
use crate::write_back::WriteBack;
use crate::{
    Isolation, Launch, assessment, contained, git_settings, home_settings, image_clients,
    isolation, user_settings,
};

/// A helper gets at least this long, however short the sandbox's own lifetime is.
const SHORTEST_HELPER_LIFETIME: Duration = Duration::from_secs(3600);

/// Keep the first frames small, so that a new guest need not allocate a large buffer.
const SMALL_FRAME: usize = 30 << 10;

/// Why there is no sandbox. Nothing of it is left.
#[derive(Debug)]
pub enum LaunchError {
    /// The guest could not build the isolation. The backend may know a fix, or another way.
    Isolation(Failure),
    /// Something else has failed.
    Other(Error),
}

/// Greets the guest at the other end of the byte stream, and copies in what the backend has not mounted.
pub async fn connect(
    spec: &Spec,
    mut launch: Launch,
    (reader, writer): (
        impl AsyncRead + Send + Unpin + 'static,
        impl AsyncWrite + Send + Unpin + 'static,
    ),
    mut isolation: impl Isolation + 'static,
) -> Result<Box<dyn Sandbox>, LaunchError> {
    let has_image = launch.image.is_some() || launch.contained.is_some();
    let prepared =
        if launch.role == Role::Loader { Ok(None) } else { egress::prepare(spec, has_image).await };
    let (gateway, setup) = match prepared {
        Ok(prepared) => prepared.unzip(),
        Err(error) => {
            drop((reader, writer));
            // The first error is the one that the caller can act on.
            isolation::tear_down(&mut isolation, launch.held).await.ok();
            return Err(LaunchError::Other(error));
        }
    };
    let config = guest_config(spec, &launch, setup.as_ref());
    let decides_on_programs =
        launch.contained.as_ref().map_or(spec.watches_programs(), |plan| plan.watch_execs);
    let channel = Channel::start(
        (Box::new(reader), Box::new(writer)),
        Box::new(isolation),
        &mut launch,
        gateway.clone(),
        config.lifetime,
        decides_on_programs,
    );
    if let Some(timeout) = launch.contained.as_ref().and_then(|plan| plan.silence_timeout) {
        tokio::spawn(channel.clone().keep_alive(timeout));
    }
    let unfinished = scopeguard::guard(channel.clone(), |channel| channel.close(Closed::Destroyed));
    user_settings::add(spec, &mut launch, has_image);
    let marks = merge_env_and_files(spec, &mut launch, setup);
    let (work, mirrored) = start_with_work(spec, &channel, config, &mut launch).await?;

    let workspace = launch.placement.workspace();
    let mut info = Info::new(spec, std::mem::take(&mut launch.enforcement));
    info.hidden = workspace.secrets();
    info.host_directory = workspace.root().map(PathBuf::from);
    info.saves_work = true;
    info.has_steps = work.steps.is_some();
    info.work_id = work.recorder.as_ref().and(workspace.work_id()).map(Into::into);
    info.has_volumes = true;
    info.has_root = launch.system.is_some();
    info.has_gateway = gateway.is_some();
    info.image = launch.image.take();
    info.end = channel.end_signal();
    info.dialer = Some(Arc::new(GuestDialer(spec.clone(), Arc::downgrade(&channel))));
    info.notes.append(&mut launch.notes);
    // From here on, dropping the sandbox ends it.
    scopeguard::ScopeGuard::into_inner(unfinished);
    let is_for_the_caller = launch.is_for_the_caller();
    let Launch { env, placement, system, .. } = launch;
    channel.answer_sudo_with(sudo::Settings { env: env.clone(), has_root: system.is_some() });
    let files = GuestFiles::new(channel.clone(), spec);
    let placement = if is_for_the_caller { placement } else { Placement::default() };
    let write_back = WriteBack::start(&files, &work, &placement, mirrored);
    let sandbox = GuestSandbox {
        adaptation: is_for_the_caller
            .then(|| egress::Adaptation::start(spec, &channel, cargo_home(&env))),
        layers: Layers::new(channel.clone(), spec, system, marks),
        info,
        env,
        files,
        gateway: if is_for_the_caller { gateway.clone() } else { None },
        life: Arc::new(Lifecycle::new(channel.clone(), work, write_back)),
        channel,
    };
    let finish = async {
        if let Some(gateway) = &gateway {
            image_clients::ask(spec, &sandbox.channel, gateway, &sandbox.env).await?;
        }
        if is_for_the_caller { sandbox.restore_environment().await } else { Ok(()) }
    };
    if let Err(error) = finish.await {
        // The first error is the one to report.

        sandbox.destroy().await.ok();
        return Err(LaunchError::Other(error));
    }
    if let Some(steps) = &sandbox.life.work.steps {
        sandbox.channel.report_to(steps);
    }
    Ok(Box::new(sandbox))
}

fn guest_config(spec: &Spec, launch: &Launch, setup: Option<&Setup>) -> Config {
    let limits = spec.limits();
    let mut lifetime = limits.lifetime();
    if launch.role != Role::Sandbox {
        lifetime = lifetime.map(|lifetime| lifetime.max(SHORTEST_HELPER_LIFETIME));
    }
    Config {
        workspace: OsBytes::new(spec.workspace().path()),
        memory: limits.memory().as_u64(),
        disk: limits.disk().as_u64(),
        processes: limits.processes(),
        lifetime,
        gateway: setup.map(|setup| setup.addresses.clone()),
        contained: launch.contained.clone(),
    }
}

/// Adds the gateway's variables and files, and the caller's variables, to the backend's. Returns the
/// bytes by which the gateway's certificate and placeholders are known in a file.
fn merge_env_and_files(spec: &Spec, launch: &mut Launch, setup: Option<Setup>) -> Vec<Vec<u8>> {
    let Launch { env, files, role, .. } = launch;
    for (name, value) in setup.iter().flat_map(|setup| &setup.env) {
        env.insert(name.into(), value.into());
    }
    if *role == Role::Sandbox {
        for (name, value) in spec.env() {
            let merged = match env.get(name) {
                // A caller who sets the JVM's heap size must not lose the gateway's trust store.
                Some(ours) if name == "JAVA_TOOL_OPTIONS" && setup.is_some() => {
                    [ours, value].join(OsStr::new(" "))
                }
                _ => value.into(),
            };
            env.insert(name.into(), merged);
        }
    }
    let Some(setup) = setup else { return Vec::new() };
    if let Some((home, config)) = cargo_home(env).zip(setup.cargo_config) {
        files.push((home.join("config.toml"), config.into()));
    }
    files.extend(setup.files.into_iter().map(|(path, content)| (path.into(), content)));
    setup.marks
}

fn cargo_home(env: &BTreeMap<OsString, OsString>) -> Option<PathBuf> {
    let directory = |name: &str| env.get(OsStr::new(name)).map(PathBuf::from);
    directory("CARGO_HOME").or_else(|| Some(directory("HOME")?.join(".cargo")))
}

/// Starts the guest, and meanwhile writes the record of its work. If either fails, both are undone.
async fn start_with_work(
    spec: &Spec,
    channel: &Arc<Channel>,
    config: Config,
    launch: &mut Launch,
) -> Result<(Work, Vec<MirroredVolume>), LaunchError> {
    let beginning = Work::begin(spec, channel, launch);
    let asking_git = git_settings::read(spec, launch);
    let (work, mut started, settings) =
        tokio::join!(beginning, start(spec, channel, config, launch), asking_git);
    if started.is_ok() {
        let written = async {
            let files =
                git_settings::apply(spec, channel.gateway.as_ref(), settings, launch).await?;
            if files.is_empty() { Ok(()) } else { write_files(channel, files).await }
        };
        started = written.await.and(started);
    }
    let (work, error) = match (work, started) {
        (Ok(work), Ok(mirrored)) => match work.note_supplied().await {
            Ok(()) => return Ok((work, mirrored)),
            Err(error) => (Some(work), error),
        },
        (Ok(work), Err(error)) => (Some(work), error),
        (Err(_), Err(error)) | (Err(error), Ok(_)) => (None, error),
    };
    channel.close(Closed::Destroyed);
    channel.reaches(|phase| matches!(phase, Phase::Gone(_))).await;
    if let Some(work) = work {
        work.abandon().await;
    }
    Err(match channel.closed() {
        Some(Closed::Failed(failure)) => LaunchError::Isolation(failure),
        _ => LaunchError::Other(error),
    })
}

async fn start(
    spec: &Spec,
    channel: &Arc<Channel>,
    config: Config,
    launch: &mut Launch,
) -> Result<Vec<MirroredVolume>> {
    channel.send_control(&Request::Hello(VERSION))?;
    channel.send_control(&Request::Configure(config))?;
    // A lasting home may still have to be copied in, and its old files must not replace the new ones.
    let files = std::mem::take(&mut launch.files).into_iter();
    let files = files.map(|(path, content)| (spec.gate().real_path(path), content));
    let home = spec.gate().real_path(HOME);
    let has_lasting_home = spec.volumes().iter().any(|volume| volume.path == Path::new(HOME));
    let (in_home, others): (Vec<_>, Vec<_>) =
        files.partition(|(path, _)| has_lasting_home && path.starts_with(&home));
    write_files(channel, others).await?;
    if let Phase::Gone(_) = channel.reaches(|phase| !matches!(phase, Phase::Starting)).await {
        return Err(channel.closed().unwrap_or(Closed::Destroyed).into());
    }
    if let Some(plan) = &launch.contained {
        let found =
            channel.findings().ok_or_else(|| channel.breach("it did not say what it found"))?;
        if launch.role == Role::Loader {
            let unneeded = Safeguard::new(Restriction::Programs, Level::Kernel, "it runs none");
            launch.enforcement = launch.enforcement.iter().cloned().chain([unneeded]).collect();
        }
        launch.enforcement = assessment::combine(&found, plan, spec.limits(), &launch.enforcement);
        let reported =
            found.env.iter().map(|(name, value)| (name.as_path().into(), value.as_path().into()));
        let of_image = std::mem::take(&mut launch.image_env).into_iter().chain(reported);
        contained::inherit_env(&mut launch.env, of_image);
        // Isolation that the caller does not accept must not receive any of the caller's files.
        if launch.role != Role::SetUp {
            spec.accepts(&launch.enforcement)?;
        }
    } else if launch.image.is_some() {
        contained::inherit_env(&mut launch.env, std::mem::take(&mut launch.image_env).into_iter());
    }
    let mirrored = supply::supply(spec, channel, launch).await?;
    for (path, content) in in_home {
        if path.extension().is_some_and(|extension| extension == "toml") {
            let files = GuestFiles::new(channel.clone(), spec);
            launch.notes.extend(home_settings::write(&files, &path, &content).await);
        } else {
            write_files(channel, vec![(path, content)]).await?;
        }
    }
    Ok(mirrored)
}

/// All files are sent before any answer is awaited, so that they arrive with the guest's start.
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
