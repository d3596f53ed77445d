//! A command in the guest.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cofferdam_image::etc::ROOTS_APT_SETTINGS;
use cofferdam_runtime::backend::{Control, Events};
use cofferdam_runtime::{
    ByteSize, Command, Error, Event, Exit, Result, Signal, TerminalSize, Usage, async_trait,
};
use cofferdam_wire::{self as wire, Lane, OsBytes, Request, Spawn, Status};

use crate::channel::{self, Channel, Incoming, Outgoing, Purpose, Stream};

pub(crate) fn describe(
    command: &Command,
    defaults: &BTreeMap<OsString, OsString>,
    workspace: &Path,
) -> Spawn {
    let mut env: BTreeMap<&OsStr, &OsStr> = BTreeMap::new();
    env.extend(command.get_terminal().map(|_| (OsStr::new("TERM"), OsStr::new("xterm-256color"))));
    env.extend(defaults.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str())));
    if command.get_user().is_some() {
        // The guest fills these in from the image's account files.
        env.retain(|name, _| !["HOME", "USER", "LOGNAME", "SHELL"].iter().any(|own| name == own));
        env.insert("APT_CONFIG".as_ref(), ROOTS_APT_SETTINGS.as_ref());
    }
    env.extend(command.get_envs());
    Spawn {
        argv: command.get_argv().iter().map(OsBytes::new).collect(),
        env: env
            .into_iter()
            .map(|(name, value)| OsBytes::new([name, value].join("=".as_ref())))
            .collect(),
        directory: OsBytes::new(command.get_current_dir().unwrap_or(workspace)),
        timeout: command.get_timeout(),
        has_input: command.has_input(),
        terminal: command.get_terminal().map(terminal_size),
        is_suspendable: command.is_suspendable(),
        user: command.get_user().map(Into::into),
    }
}

pub(crate) async fn aliases(channel: &Arc<Channel>, request: Spawn) -> Result<Vec<PathBuf>> {
    let purpose = Purpose("find a program from", request.directory.as_path().into());
    let mut stream = channel.open(&Request::Aliases(request), purpose)?;
    match stream.next().await? {
        Incoming::Event(wire::Event::Paths(paths)) => {
            Ok(paths.iter().map(|path| path.as_path().into()).collect())
        }
        _ => Err(stream.unexpected()),
    }
}

pub(crate) async fn spawn(
    channel: &Arc<Channel>,
    command: &Command,
    request: Spawn,
) -> Result<(Box<dyn Events>, Arc<dyn Control>)> {
    let program = PathBuf::from(command.get_argv().first().cloned().unwrap_or_default());
    let purpose = Purpose("run", program.clone());
    let lineage = command.get_lineage().cloned();
    let steps = channel.steps();
    if let Some(steps) = &steps {
        steps.settle().await;
    }
    let mut stream = Stream::open(channel, &Request::Spawn(request), purpose, lineage)?;
    let running = steps.map(|steps| steps.begin_command(stream.outgoing.id, command.get_argv()));
    let Incoming::Event(wire::Event::Started) = stream.next().await? else {
        return Err(stream.unexpected());
    };
    let control = Arc::new(Remote {
        outgoing: stream.outgoing.clone(),
        program,
        has_input: command.has_input().into(),
    });
    let events: Box<dyn Events> = match running {
        Some(running) => running.during_command(Box::new(stream)),
        None => Box::new(stream),
    };
    Ok((events, control))
}

#[async_trait]
impl Events for Stream {
    async fn next(&mut self) -> Result<Event> {
        match Stream::next(self).await? {
            Incoming::Content(data) => Ok(Event::Stdout(data)),
            Incoming::Stderr(data) => Ok(Event::Stderr(data)),
            Incoming::Event(wire::Event::Suspended) => Ok(Event::Suspended),
            Incoming::Event(wire::Event::Exited(exit)) => {
                let ended = match exit.status {
                    Status::Code(code) => Exit::exited(code.into(), usage(exit.usage)),
                    Status::Signal(signal) => Exit::killed(signal.into(), usage(exit.usage)),
                };
                Ok(Event::Exit(ended.with_limit(exit.limit.map(channel::limit))))
            }
            _ => Err(self.unexpected()),
        }
    }
}

struct Remote {
    outgoing: Outgoing,
    program: PathBuf,
    has_input: AtomicBool,
}

#[async_trait]
impl Control for Remote {
    async fn write(&self, data: &[u8]) -> Result<()> {
        let cause = match self.has_input.load(Relaxed) {
            true if self.outgoing.data(Lane::Content, data).await? => return Ok(()),
            true => "it has ended",
            false => "its input is closed; keep it open with `stdin_piped`",
        };
        Err(Error::io("write to", &self.program, std::io::Error::new(ErrorKind::BrokenPipe, cause)))
    }

    fn close_stdin(&self) {
        self.has_input.store(false, Relaxed);
        self.outgoing.message(&Request::EndOfInput);
    }

    fn signal(&self, signal: Signal) {
        self.outgoing.message(&Request::Signal(signal.number()));
    }

    fn resize(&self, size: TerminalSize) {
        self.outgoing.message(&Request::Resize(terminal_size(size)));
    }

    async fn suspend(&self) -> bool {
        self.outgoing.suspend(Purpose("suspend", self.program.clone())).await.is_ok()
    }
}

fn terminal_size(size: TerminalSize) -> wire::TerminalSize {
    wire::TerminalSize { rows: size.rows(), columns: size.columns() }
}

pub(crate) fn usage(reported: wire::Usage) -> Usage {
    let mut usage = Usage::default();
    usage.duration = reported.elapsed;
    usage.cpu = reported.cpu;
    usage.peak_memory = ByteSize::bytes(reported.peak_memory);
    usage.written = ByteSize::bytes(reported.written);
    usage
}
