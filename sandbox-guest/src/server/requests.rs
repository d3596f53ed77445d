//! What each of the host's frames does.

use std::time::Instant;

use cofferdam_wire::{Event, Fault, Frame, Lane, Limit, OsBytes, Payload, Request, decode};
use rustix::io::Errno;

use super::Server;
use crate::command;
use crate::error::{Context, Result, bad_frame, failure};
use crate::files::changes::Tracker;
use crate::files::directory::{open_parent, resolve, resolve_directory, split};
use crate::files::edit;
use crate::files::receive::Receiver;
use crate::files::remove::remove_obeying_modes;
use crate::files::rights::as_command;
use crate::files::send::Sender;
use crate::network::Network;

impl Server {
    /// An error here is the host's breach of the protocol, and ends the sandbox.
    pub(super) fn dispatch(&mut self, Frame { stream, payload }: Frame<'_>) -> Result<()> {
        let request = match payload {
            Payload::Data(lane, data) => return self.accept(stream, lane, data),
            Payload::Message(bytes) => decode(bytes).map_err(bad_frame)?,
        };
        if let Some(network) = self.network.as_mut().filter(|it| it.is_for_us(stream, &request)) {
            return network.handle(stream, request, &self.commands, &mut self.outbox);
        }
        let command =
            self.commands.running.get_mut(&stream).filter(|command| !command.is_reported());
        match (request, command) {
            (Request::Signal(signal), Some(command)) => command.signal(signal),
            (Request::Resize(size), Some(command)) => command.stdio.resize(size),
            (Request::Credit(credit), Some(command)) => command.stdio.refund(credit)?,
            (Request::Cancel, Some(command)) => command.cancel(),
            (Request::EndOfInput, Some(command)) => {
                command.stdio.end_input();
                command.stdio.feed(stream, &mut self.outbox);
            }
            (request, _) => match self.request(stream, request) {
                Ok(None) => {}
                Ok(Some(event)) => self.outbox.event(stream, &event),
                Err(failure) => self.outbox.event(stream, &Event::Failed(failure)),
            },
        }
        Ok(())
    }

    /// Returns the answer, unless it comes later. Messages for a finished stream are dropped.
    fn request(&mut self, stream: u32, request: Request) -> Result<Option<Event>> {
        let mut send = |sender: Sender| drop(self.senders.insert(stream, sender));
        match request {
            _ if self.is_stopped && request.needs_a_live_sandbox() => {
                return Err(failure(Fault::Limit(Limit::Lifetime), "the sandbox has ended"));
            }
            Request::Spawn(_) if self.sealer.is_some() => {
                return Err(Errno::PERM).cannot("run before the seal");
            }
            Request::Seal => {
                self.sealer.as_mut().ok_or(Errno::INVAL).bare()?.seal()?;
                self.sealer = None;
                return Ok(Some(Event::Done));
            }
            Request::Spawn(spawn) => {
                self.was_busy = self.execs.is_some();
                if self.execs.is_some() {
                    self.commands.watch(stream, &mut self.outbox);
                }
                let watch = self
                    .execs
                    .as_ref()
                    .and(self.listener.as_ref())
                    .map(|listener| (listener, &mut self.calls));
                return self.commands.spawn(stream, spawn, watch).map(|()| Some(Event::Started));
            }
            Request::Aliases(spawn) => return Ok(Some(Event::Paths(command::aliases(&spawn)))),
            Request::Resolve(path) => {
                return resolve(path.as_path())
                    .map(|path| Some(Event::Paths(vec![OsBytes::new(path)])))
                    .bare();
            }
            Request::ResolveDirectory(path) => {
                let resolved = as_command(|| resolve_directory(path.as_path()).bare())?;
                return Ok(Some(Event::Paths(vec![OsBytes::new(resolved)])));
            }
            Request::Elevate(id, spawn) => {
                if let Some(sudo) = self.sudo.as_mut().filter(|_| !self.is_stopped) {
                    let watch = self.listener.as_ref().map(|listener| (listener, &mut self.calls));
                    sudo.grant(id, spawn, &mut self.commands, watch);
                }
            }
            Request::PackLayer(directory) => send(match directory {
                Some(path) => Sender::directory_as_layer(path.as_path())?,
                None => Sender::system_layer(self.system.as_ref().ok_or(Errno::ROFS).bare()?)?,
            }),
            Request::UnpackLayer(directory) => {
                let receiver = match directory {
                    Some(path) => Receiver::layer_on_directory(path.as_path())?,
                    None => {
                        Receiver::system_layer(self.system.as_ref().ok_or(Errno::ROFS).bare()?)?
                    }
                };
                self.receivers.insert(stream, receiver);
            }
            Request::Verdict { id, refusal } => {
                if let Some((sudo, line)) = self.sudo.as_mut().zip(refusal.as_ref())
                    && sudo.refuse(id, line)
                {
                    return Ok(None);
                }
                if let Some(execs) = &mut self.execs
                    && let Some(listener) = &self.listener
                {
                    execs.release(id, refusal, listener, &mut self.commands);
                }
            }
            Request::Read { path, offset, length } => {
                send(Sender::read(path.as_path(), offset, length)?)
            }
            Request::Walk(walk) => send(Sender::walk(&walk)?),
            Request::Fetch { root, paths } => send(Sender::fetch(root.as_path(), paths)?),
            Request::Changes(root) => {
                let tracker = self.trackers.get(root.as_path()).ok_or(Errno::NOENT).bare()?;
                send(Sender::changes(tracker.candidates(root.as_path())?))
            }
            Request::Write(path) => {
                let receiver = as_command(|| Receiver::file(path.as_path()))?;
                self.receivers.insert(stream, receiver);
            }
            Request::Append(path) => {
                let receiver = as_command(|| Receiver::end_of_file(path.as_path()))?;
                self.receivers.insert(stream, receiver);
            }
            Request::CreateDirectory(path) => {
                as_command(|| edit::create_directory(path.as_path()).bare())?;
                return Ok(Some(Event::Done));
            }
            Request::Rename(from, to) => {
                as_command(|| edit::rename(from.as_path(), to.as_path()).bare())?;
                return Ok(Some(Event::Done));
            }
            Request::SetMode(path, mode) => {
                let writable = self.writable.as_ref();
                as_command(|| edit::set_mode(path.as_path(), mode, writable).bare())?;
                return Ok(Some(Event::Done));
            }
            Request::RealPath(path) => {
                let resolved = as_command(|| resolve(path.as_path()).bare())?;
                return Ok(Some(Event::Paths(vec![OsBytes::new(resolved)])));
            }
            Request::Unpack(root) => {
                drop(self.receivers.insert(stream, Receiver::tree(root.as_path())))
            }
            Request::Load(root) => {
                drop(self.receivers.insert(stream, Receiver::tree(root.as_path()).uncounted()))
            }
            Request::LimitVolume(path, limit) => {
                self.commands.monitor.disks.add_volume(path.as_path(), limit)?;
                return Ok(Some(Event::Done));
            }
            Request::Remove(path) => {
                let (parent, name) = split(path.as_path());
                as_command(|| remove_obeying_modes(open_parent(parent).bare()?, name).bare())?;
                self.commands.monitor.disks.have_overflowed();
                return Ok(Some(Event::Done));
            }
            Request::MarkUnchanged(root) => {
                self.trackers.insert(root.as_path().into(), Tracker::from_now(root.as_path())?);
                return Ok(Some(Event::Done));
            }
            Request::EndOfInput => {
                let Some(mut receiver) = self.receivers.remove(&stream) else { return Ok(None) };
                return receiver.finish().map(|()| Some(Event::Done));
            }
            Request::Credit(credit) => {
                if let Some(sender) = self.senders.get_mut(&stream) {
                    sender.window.refund(credit).map_err(bad_frame)?;
                }
            }
            Request::Cancel => drop((self.senders.remove(&stream), self.receivers.remove(&stream))),
            Request::Usage => return Ok(Some(Event::Usage(self.commands.usage()))),
            Request::CurrentUsage => return self.commands.monitor.current_usage().map(Some),
            Request::Suspend(command) => {
                let command = self.commands.running.get(&command);
                command.filter(|command| command.suspend()).ok_or(Errno::NOTTY).bare()?;
                return Ok(Some(Event::Done));
            }
            Request::RestartLifetime => {
                self.expires = Instant::now().checked_add(self.lifetime);
                return Ok(Some(Event::Usage(self.commands.usage())));
            }
            Request::ExtendLifetime(by) => {
                self.expires = self.expires.and_then(|expires| expires.checked_add(by));
                return Ok(Some(Event::Usage(self.commands.usage())));
            }
            Request::Dial(port) => {
                let network = self.network.take().map_or_else(|| Network::new(None, None), Ok)?;
                self.network.insert(network).dial(stream, port, &mut self.outbox)?;
            }
            Request::Stop => {
                self.stop(None);
                return Ok(Some(Event::Usage(self.commands.usage())));
            }
            Request::Shutdown => {
                self.commands.kill_all(None);
                self.finished = true;
                return Ok(Some(Event::Usage(self.commands.usage())));
            }
            Request::Hello(_)
            | Request::Configure(_)
            | Request::Signal(_)
            | Request::Resize(_)
            | Request::Answer { .. }
            | Request::Accept(_)
            | Request::Waiting(_)
            | Request::Close => {}
        }
        Ok(None)
    }

    fn accept(&mut self, stream: u32, lane: Lane, data: &[u8]) -> Result<()> {
        if let Some(command) =
            self.commands.running.get_mut(&stream).filter(|command| !command.is_reported())
        {
            command.stdio.queue_input(data)?;
            command.stdio.feed(stream, &mut self.outbox);
        } else if let Some(receiver) = self.receivers.get_mut(&stream) {
            receiver.window.spend(data.len()).map_err(bad_frame)?;
            let credit = receiver.window.consume(data.len());
            let disks = &mut self.commands.monitor.disks;
            match receiver.accept(lane, data).and_then(|()| {
                let Some(path) = receiver.counts_towards() else { return Ok(()) };
                disks.holding(path).admit(data.len(), receiver.buffered())
            }) {
                Ok(()) => {
                    if let Some(credit) = credit {
                        self.outbox.event(stream, &Event::Credit(credit));
                    }
                }
                Err(failure) => {
                    self.receivers.remove(&stream);
                    // What had arrived is gone now, and must not count against the next command.
                    self.commands.monitor.disks.have_overflowed();
                    self.outbox.event(stream, &Event::Failed(failure));
                }
            }
        } else if let Some(network) = &mut self.network {
            network.deliver(stream, data, &mut self.outbox)?;
        }
        Ok(())
    }
}
