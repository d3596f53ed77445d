//! The guest's side of `sudo`. Nothing that a client sends is trusted, and none can make us wait.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use cofferdam_wire::sudo::{LARGEST_REQUEST, Sudo, SudoReply};
use cofferdam_wire::{CONTROL, Event, Spawn, Status, decode, encode};
use rustix::io::{Errno, read};
use rustix::net::{self, SendFlags, SocketFlags};

use crate::channel::Outbox;
use crate::command::{Commands, Watch};
use crate::error::{Context, Result};
use crate::seccomp::caller::Caller;
use crate::seccomp::exec::PROMPT;
use crate::sys::exempt;

/// Each client takes up to four of our descriptors.
const MOST_CLIENTS: usize = 128;
/// The host keeps these requests beside those about programs, which count up from zero.
const FIRST_ID: u64 = 1 << 62;

pub(crate) struct SudoServer {
    listener: OwnedFd,
    clients: BTreeMap<u64, Client>,
    last_id: u64,
}

struct Client {
    socket: OwnedFd,
    state: State,
}

enum State {
    Connected,
    Asking { stream: u32, stdio: [OwnedFd; 3], since: Instant },
    Running { pid: i32 },
}

impl SudoServer {
    pub(crate) fn new() -> Result<Self> {
        let listen = || {
            let listener = super::socket(SocketFlags::NONBLOCK)?;
            net::bind(&listener, &super::address()?)?;
            net::listen(&listener, 1024).map(|()| listener)
        };
        let listener = listen().cannot("listen for sudo")?;
        Ok(Self { listener, clients: BTreeMap::new(), last_id: FIRST_ID })
    }

    /// The descriptors on which [`pump`](Self::pump) could make progress.
    pub(crate) fn waits_on(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listener = (self.clients.len() < MOST_CLIENTS).then(|| self.listener.as_fd());
        self.clients.values().map(|client| client.socket.as_fd()).chain(listener)
    }

    pub(crate) fn pump(&mut self, commands: &mut Commands, outbox: &mut Outbox) {
        while self.clients.len() < MOST_CLIENTS
            && let Ok(socket) =
                net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
        {
            self.last_id += 1;
            self.clients.insert(self.last_id, Client { socket, state: State::Connected });
        }
        self.clients.retain(|&id, client| client.hear(id, commands, outbox));
    }

    /// Stops the clocks of commands that wait for a person, and tells clients whose program has ended.
    pub(crate) fn review(&mut self, commands: &mut Commands) {
        self.clients.retain(|_, client| match &client.state {
            State::Connected => true,
            State::Asking { stream, since, .. } => {
                if let Some(command) = commands.running.get_mut(stream) {
                    command.pause_timeout_from(*since + PROMPT);
                }
                true
            }
            State::Running { pid } => {
                let Some(&Some(status)) = commands.elevated.get(pid) else { return true };
                commands.elevated.remove(pid);
                client.reply(&SudoReply::Exited(status));
                false
            }
        });
    }

    /// Returns whether the id was one of ours.
    pub(crate) fn refuse(&mut self, id: u64, line: &str) -> bool {
        let client = self.clients.remove(&id);
        client.inspect(|client| client.reply(&SudoReply::Refused(line.into()))).is_some()
    }

    pub(crate) fn grant(
        &mut self,
        id: u64,
        spawn: Spawn,
        commands: &mut Commands,
        watch: Watch<'_>,
    ) {
        let Some(Client { socket, state: State::Asking { stream, stdio, .. } }) =
            self.clients.remove(&id)
        else {
            return;
        };
        let program = spawn.argv.first().cloned().unwrap_or_default();
        match commands.elevate(stream, spawn, &stdio, watch) {
            Ok(pid) => {
                drop(self.clients.insert(id, Client { socket, state: State::Running { pid } }))
            }
            Err(failure) => {
                let line = format!("sudo: cannot run {program:?}: {}\n", failure.message);
                Client { socket, state: State::Connected }.reply(&SudoReply::Refused(line));
            }
        }
    }
}

impl Client {
    /// Takes one packet, if there is one. Returns whether the client stays.
    fn hear(&mut self, id: u64, commands: &mut Commands, outbox: &mut Outbox) -> bool {
        if let State::Connected = self.state {
            return match self.take_request(id, commands) {
                Ok(sudo) => {
                    outbox.event(CONTROL, &Event::Sudo(sudo));
                    true
                }
                Err(error) => error == Errno::AGAIN,
            };
        }
        let mut packet = [0];
        let signal = match read(&self.socket, &mut packet) {
            Err(Errno::AGAIN) => return true,
            Ok(1) => Some(packet[0]),
            _ => None,
        };
        match (&self.state, signal) {
            (State::Running { pid }, Some(signal)) => {
                // On a terminal of its own, a shell may have put another job in front.
                let in_front = foreground_group(*pid);
                if commands.elevated.get(pid) == Some(&None) {
                    exempt::kill(-in_front.unwrap_or(*pid), signal.into());
                }
                true
            }
            (State::Running { pid }, None) => {
                commands.elevated.remove(pid);
                false
            }
            (_, Some(signal)) if i32::from(signal) == libc::SIGWINCH => true,
            (_, signal) => {
                outbox.event(CONTROL, &Event::Withdrawn(id));
                self.reply(&SudoReply::Exited(Status::Signal(signal.unwrap_or(0))));
                false
            }
        }
    }

    fn take_request(&mut self, id: u64, commands: &Commands) -> rustix::io::Result<Sudo> {
        let mut bytes = vec![0; LARGEST_REQUEST];
        let (length, stdio) = crate::descriptors::receive(&self.socket, &mut bytes, 3)?;
        let stdio = stdio.try_into().map_err(|_| Errno::BADF)?;
        let request = decode(&bytes[..length]).map_err(|_| Errno::BADMSG)?;
        let pid = net::sockopt::socket_peercred(&self.socket)?.pid.as_raw_pid();
        let (stream, _) = commands.owner(pid).ok_or(Errno::SRCH)?;
        self.state = State::Asking { stream, stdio, since: Instant::now() };
        Ok(Sudo { id, stream, origin: Caller::new(pid).origin(), request })
    }

    fn reply(&self, reply: &SudoReply) {
        // A client that has gone needs no answer.
        net::send(&self.socket, &encode(reply).unwrap_or_default(), SendFlags::NOSIGNAL).ok();
    }
}

/// The process group that has the terminal of this process.
fn foreground_group(pid: i32) -> Option<i32> {
    crate::monitor::ProcessStat::of(pid)?.number(8).filter(|group| *group > 1)
}
