//! PID 1's event loop.

mod calls;
mod requests;
mod sealer;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use cofferdam_wire::{
    CONTROL, Config, Decoder, Event, Fault, Frame, Limit, MAX_DATA, Payload, Request, VERSION,
    decode,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio, read};
pub(crate) use sealer::Sealer;

use crate::channel::{self, Outbox};
use crate::command::{Commands, Launcher};
use crate::error::{Context, Result, bad_frame, failure};
use crate::files::changes::Tracker;
use crate::files::layer::System;
use crate::files::receive::Receiver;
use crate::files::send::Sender;
use crate::landlock_tier::rules::Rules;
use crate::landlock_tier::writable::Writable;
use crate::monitor::{Monitor, Sources};
use crate::network::Network;
use crate::seccomp::exec::Execs;
use crate::sudo::server::SudoServer;
use crate::sys::seccomp::{Call, Listener};
use crate::sys::signals;
use crate::users::Users;

/// What the isolation hands over.
#[derive(Default)]
pub(crate) struct ServerResources {
    /// The workspace's tracker. With none, all that is in the workspace may have changed.
    pub(crate) tracker: Option<Tracker>,
    /// The tracker of the git directory of a worktree or a submodule, if that is an overlay.
    pub(crate) other_trackers: Vec<(PathBuf, Tracker)>,
    pub(crate) sources: Sources,
    pub(crate) listener: Option<Listener>,
    pub(crate) oom_score: Option<File>,
    pub(crate) watch_execs: bool,
    pub(crate) follow_shells: bool,
    pub(crate) sealer: Option<Sealer>,
    /// The Landlock rules, if the sandbox has no namespaces.
    pub(crate) rules: Option<Rules>,
    /// Where Unix sockets may be made, if we make and connect all sockets for commands.
    pub(crate) socket_places: Option<Writable>,
    pub(crate) has_sudo: bool,
    /// This is set if there is root inside.
    pub(crate) root: Option<(Users, System)>,
}

/// Serves the host until it says to shut down, or goes away.
pub(crate) fn serve(
    resources: ServerResources,
    (mut decoder, config): (Decoder, Config),
) -> Result<()> {
    ioctl_fionbio(channel::descriptor(), true)
        .and(ioctl_fionbio(channel::output(), true))
        .bare()?;
    let (users, system) = resources.root.unzip();
    if let Some(Users::RealIds) = users {
        crate::sys::exempt::read_tags_of_other_users();
    }
    let writable = resources.rules.as_ref().map(|rules| rules.writable.clone());
    let has_network = config.gateway.is_some() || resources.socket_places.is_some();
    let tracker = resources.tracker.unwrap_or_else(|| Tracker::since(Duration::ZERO));
    let follows_shells = resources.follow_shells && resources.listener.is_some();
    let mut server = Server {
        outbox: Outbox::default(),
        buffer: vec![0; MAX_DATA],
        commands: Commands::new(
            Monitor::new(resources.sources, &config),
            Launcher::new(resources.oom_score, resources.rules, users)?,
        ),
        sudo: (resources.has_sudo && resources.watch_execs).then(SudoServer::new).transpose()?,
        system,
        senders: BTreeMap::new(),
        receivers: BTreeMap::new(),
        trackers: BTreeMap::from([(config.workspace.as_path().into(), tracker)]),
        listener: resources.listener,
        child_ended: signals::watch(&[libc::SIGCHLD]).bare()?,
        expires: config.lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime)),
        calls: Vec::new(),
        execs: (resources.watch_execs || follows_shells)
            .then(|| Execs::new(resources.watch_execs, follows_shells)),
        was_busy: false,
        network: has_network
            .then(|| Network::new(config.gateway, resources.socket_places, writable.is_some()))
            .transpose()?,
        writable,
        sealer: resources.sealer,
        silence_timeout: config.contained.and_then(|contained| contained.silence_timeout),
        last_heard: Instant::now(),
        turn: 0,
        finished: false,
        is_stopped: false,
        terminating: None,
    };
    server.trackers.extend(resources.other_trackers);
    server.outbox.event(CONTROL, &Event::Ready);
    let result = server.run(&mut decoder);
    // A failure must not be written into the middle of a frame.
    server.outbox.flush_all().and(result)
}

/// The decoder may hold further frames already.
pub(crate) fn handshake() -> Result<(Decoder, Config)> {
    let mut decoder = Decoder::new();
    let mut next = || loop {
        if let Some(Frame { payload: Payload::Message(bytes), .. }) =
            decoder.next_frame().map_err(bad_frame)?
        {
            return decode::<Request>(bytes).map_err(bad_frame);
        }
        fill(&mut decoder)?;
    };
    match (next()?, next()?) {
        (Request::Hello(VERSION), Request::Configure(config)) => Ok((decoder, config)),
        _ => Err(failure(Fault::Other, format!("the host does not speak version {VERSION}"))),
    }
}

fn fill(decoder: &mut Decoder) -> Result<()> {
    match read(channel::descriptor(), decoder.space()) {
        Ok(0) => return Err(failure(Fault::Other, "the host closed the channel")),
        Err(Errno::AGAIN) => {}
        other => decoder.filled(other.cannot("read from the host")?),
    }
    Ok(())
}

struct Server {
    outbox: Outbox,
    buffer: Vec<u8>,
    commands: Commands,
    sudo: Option<SudoServer>,
    system: Option<System>,
    senders: BTreeMap<u32, Sender>,
    receivers: BTreeMap<u32, Receiver>,
    /// The trackers of the workspace, and of each volume that was copied in.
    trackers: BTreeMap<PathBuf, Tracker>,
    listener: Option<Listener>,
    child_ended: OwnedFd,
    expires: Option<Instant>,
    /// Received, and not yet looked at.
    calls: Vec<Call>,
    execs: Option<Execs>,
    network: Option<Network>,
    /// Whether the host must be told when no process is left.
    was_busy: bool,
    sealer: Option<Sealer>,
    silence_timeout: Option<Duration>,
    last_heard: Instant,
    /// This is set on the Landlock tier, where we change files' attributes on behalf of commands.
    writable: Option<Writable>,
    turn: usize,
    finished: bool,
    /// Whether every process has been killed for good. Files can still be read.
    is_stopped: bool,
    /// The stream that waits for every process to end, and until when.
    terminating: Option<(u32, Instant)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Host,
    /// The channel can take more.
    Room,
    Children,
    Seccomp,
    Shell,
    Command(u32),
    Network,
    Sudo,
}

impl Server {
    fn run(&mut self, decoder: &mut Decoder) -> Result<()> {
        loop {
            while let Some(frame) = decoder.next_frame().map_err(bad_frame)? {
                self.dispatch(frame)?;
            }
            if self.finished {
                return Ok(());
            }
            self.advance()?;
            let ready = self.wait()?;
            if !ready.contains(&Source::Host)
                && self.silence_timeout.is_some_and(|most| self.last_heard.elapsed() >= most)
            {
                return Err(failure(Fault::Other, "the host has fallen silent"));
            }
            for source in ready {
                self.serve_source(source, decoder)?;
            }
        }
    }

    /// Does all that can be done without waiting.
    fn advance(&mut self) -> Result<()> {
        if self.expires.is_some_and(|expires| Instant::now() >= expires) {
            self.expire()?;
        }
        self.answer_calls();
        if let Some(network) = &mut self.network {
            network.review(&mut self.commands, &mut self.outbox);
        }
        if let Some(sudo) = &mut self.sudo {
            sudo.review(&mut self.commands);
        }
        self.commands.advance(&mut self.outbox, &mut self.buffer);
        if self.was_busy && self.commands.is_idle() {
            self.was_busy = false;
            self.commands.watched.clear();
            self.outbox.event(CONTROL, &Event::Idle);
        }
        let is_over = |(_, deadline): &mut (u32, Instant)| {
            !self.commands.has_children || Instant::now() >= *deadline
        };
        if let Some((stream, _)) = self.terminating.take_if(is_over) {
            self.outbox.event(stream, &Event::Done);
        }
        self.send_files();
        self.outbox.flush()
    }

    fn serve_source(&mut self, source: Source, decoder: &mut Decoder) -> Result<()> {
        match source {
            Source::Host => {
                fill(decoder)?;
                self.last_heard = Instant::now();
            }
            Source::Room | Source::Shell => {}
            Source::Children => {
                // This only clears the wake-up, and there may be none.
                read(&self.child_ended, &mut [0; 128]).ok();
                self.commands.reap();
            }
            Source::Seccomp => {
                self.calls.extend(self.listener.as_ref().and_then(Listener::receive))
            }
            Source::Network => {
                if let Some(network) = &mut self.network {
                    network.pump(&mut self.outbox, &mut self.buffer);
                }
            }
            Source::Sudo => {
                if let Some(sudo) = &mut self.sudo {
                    sudo.pump(&mut self.commands, &mut self.outbox);
                }
            }
            Source::Command(stream) => {
                if let Some(command) = self.commands.running.get_mut(&stream) {
                    command.stdio.pump(stream, &mut self.outbox, &mut self.buffer);
                }
            }
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Source>> {
        let mut sources = vec![Source::Host, Source::Children];
        let mut descriptors = vec![
            PollFd::from_borrowed_fd(channel::descriptor(), PollFlags::IN),
            PollFd::new(&self.child_ended, PollFlags::IN),
        ];
        if !self.outbox.is_empty() {
            sources.push(Source::Room);
            descriptors.push(PollFd::from_borrowed_fd(channel::output(), PollFlags::OUT));
        }
        if let Some(listener) = &self.listener {
            sources.push(Source::Seccomp);
            descriptors.push(PollFd::new(listener, PollFlags::IN));
        }
        for descriptor in self.execs.iter().flat_map(Execs::waits_on) {
            sources.push(Source::Shell);
            descriptors.push(PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
        }
        for (&stream, command) in &self.commands.running {
            for (descriptor, flags) in command.stdio.waits_on(&self.outbox) {
                sources.push(Source::Command(stream));
                descriptors.push(PollFd::from_borrowed_fd(descriptor, flags));
            }
        }
        if let Some(network) = self.network.as_ref().filter(|_| self.outbox.has_room()) {
            sources.push(Source::Network);
            descriptors.push(PollFd::new(network, PollFlags::IN));
        }
        for descriptor in
            self.sudo.iter().filter(|_| self.outbox.has_room()).flat_map(SudoServer::waits_on)
        {
            sources.push(Source::Sudo);
            descriptors.push(PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
        }
        let has_work = (self.outbox.has_room()
            && self.senders.values().any(|sender| sender.window.is_open()))
            || self.commands.running.values().any(|command| command.can_finish(&self.outbox));
        let deadline = [
            self.commands.next_deadline(),
            self.network.as_ref().and_then(Network::next_review),
            self.expires,
            self.terminating.map(|(_, deadline)| deadline),
            self.silence_timeout.map(|silence_timeout| self.last_heard + silence_timeout),
        ]
        .into_iter()
        .flatten()
        .min();
        let timeout = if has_work {
            Some(Duration::ZERO)
        } else {
            deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
        };
        match poll(&mut descriptors, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).cannot("wait for events"),
        }
        let ready =
            descriptors.iter().zip(sources).filter(|(polled, _)| !polled.revents().is_empty());
        let mut ready: Vec<_> = ready.map(|(_, source)| source).collect();
        ready.dedup();
        // The channel may have room for only one of them, so they take turns at going first.
        self.turn += 1;
        let first = self.turn % ready.len().max(1);
        ready.rotate_left(first);
        Ok(ready)
    }

    /// Gives each transfer a frame in turn, until the channel or their windows are full.
    fn send_files(&mut self) {
        while self.outbox.has_room() && self.senders.values().any(|sender| sender.window.is_open())
        {
            self.senders.retain(|&stream, sender| {
                let more = if sender.window.is_open() {
                    sender.step(stream, &mut self.outbox, &mut self.buffer)
                } else {
                    Ok(true)
                };
                match more {
                    Ok(true) => return true,
                    Ok(false) => self.outbox.event(stream, &Event::Done),
                    Err(failure) => self.outbox.event(stream, &Event::Failed(failure)),
                }
                false
            });
        }
    }

    fn stop(&mut self, limit: Option<Limit>) {
        self.commands.kill_all(limit);
        self.is_stopped = true;
        self.expires = None;
    }

    fn expire(&mut self) -> Result<()> {
        self.stop(Some(Limit::Lifetime));
        loop {
            self.commands.advance(&mut self.outbox, &mut self.buffer);
            if self.outbox.is_empty() {
                break;
            }
            self.outbox.flush_all()?;
        }
        self.outbox.event(CONTROL, &Event::Expired(self.commands.usage()));
        Ok(())
    }
}
