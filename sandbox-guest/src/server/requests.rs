//! What each of the host's frames does.

use std::time::Instant;

use cofferdam_wire::{Event, Fault, Frame, Lane, Limit, OsBytes, Payload, Request, Spawn, decode};
use rustix::io::Errno;

use super::Server;
use crate::command;
use crate::error::{Context, Result, bad_frame, failure};
use crate::files::changes::Tracker;
use crate::files::directory::{open_parent, resolve, resolve_directory, split};
use crate::files::edit;
use crate::files::layer::{LayerReader, System};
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
        if self.is_stopped && request.needs_a_live_sandbox() {
            return Err(failure(Fault::Limit(Limit::Lifetime), "the sandbox has ended"));
        }
        let done = |()| Some(Event::Done);
        let one_path = |path| Some(Event::Paths(vec![OsBytes::new(path)]));
        // No arm is a wildcard, so that a new request cannot be left unanswered by oversight.
        Ok(match request {
            Request::Spawn(spawn) => Some(self.spawn(stream, spawn)?),
            Request::Aliases(spawn) => Some(Event::Paths(command::aliases(&spawn))),
            Request::Elevate(id, spawn) => {
                self.elevate(id, spawn);
                None
            }
            Request::Verdict { id, refusal } => {
                self.pass_on_verdict(id, refusal);
                None
            }
            Request::Suspend(command) => {
                let command = self.commands.running.get(&command);
                command.filter(|command| command.suspend()).ok_or(Errno::NOTTY).bare()?;
                Some(Event::Done)
            }

            Request::PackLayer(Some(path)) => self
                .start_sending(stream, Sender::layer(LayerReader::of_directory(path.as_path())?)),
            Request::PackLayer(None) => {
                self.start_sending(stream, Sender::layer(LayerReader::of_system(self.system()?)?))
            }
            Request::Read { path, offset, length } => {
                self.start_sending(stream, Sender::read(path.as_path(), offset, length)?)
            }
            Request::Walk(walk) => self.start_sending(stream, Sender::walk(&walk)?),
            Request::Fetch { root, paths } => {
                self.start_sending(stream, Sender::fetch(root.as_path(), paths)?)
            }
            Request::Changes { root, skipped } => {
                let tracker = self.trackers.get(root.as_path()).ok_or(Errno::NOENT).bare()?;
                self.start_sending(
                    stream,
                    Sender::changes(tracker.candidates(root.as_path(), skipped)?),
                )
            }
            Request::Credit(credit) => {
                if let Some(sender) = self.senders.get_mut(&stream) {
                    sender.window.refund(credit).map_err(bad_frame)?;
                }
                None
            }

            Request::UnpackLayer(Some(path)) => {
                self.start_receiving(stream, Receiver::layer_on_directory(path.as_path())?)
            }
            Request::UnpackLayer(None) => {
                self.start_receiving(stream, Receiver::system_layer(self.system()?)?)
            }
            Request::Write(path) => {
                self.start_receiving(stream, as_command(|| Receiver::file(path.as_path()))?)
            }
            Request::Append(path) => {
                self.start_receiving(stream, as_command(|| Receiver::end_of_file(path.as_path()))?)
            }
            Request::Unpack(root) => self.start_receiving(stream, Receiver::tree(root.as_path())),
            Request::Load(root) => {
                self.start_receiving(stream, Receiver::tree(root.as_path()).uncounted())
            }
            Request::EndOfInput => match self.receivers.remove(&stream) {
                Some(mut receiver) => receiver.finish().map(done)?,
                None => None,
            },
            Request::Cancel => {
                self.senders.remove(&stream);
                self.receivers.remove(&stream);
                None
            }

            Request::Resolve(path) => one_path(resolve(path.as_path()).bare()?),
            Request::RealPath(path) => one_path(as_command(|| resolve(path.as_path()).bare())?),
            Request::ResolveDirectory(path) => {
                one_path(as_command(|| resolve_directory(path.as_path()).bare())?)
            }
            Request::CreateDirectory(path) => {
                as_command(|| edit::create_directory(path.as_path()).bare()).map(done)?
            }
            Request::Rename(from, to) => {
                as_command(|| edit::rename(from.as_path(), to.as_path()).bare()).map(done)?
            }
            Request::SetMode(path, mode) => {
                let writable = self.writable.as_ref();
                as_command(|| edit::set_mode(path.as_path(), mode, writable).bare()).map(done)?
            }
            Request::Remove(path) => {
                let (parent, name) = split(path.as_path());
                as_command(|| remove_obeying_modes(open_parent(parent).bare()?, name).bare())?;
                self.commands.monitor.disks.have_overflowed();
                Some(Event::Done)
            }
            Request::LimitVolume(path, limit) => {
                self.commands.monitor.disks.add_volume(path.as_path(), limit).map(done)?
            }
            Request::MarkUnchanged(root) => {
                self.trackers.insert(root.as_path().into(), Tracker::from_now(root.as_path())?);
                Some(Event::Done)
            }

            Request::Seal => {
                self.sealer.as_mut().ok_or(Errno::INVAL).bare()?.seal()?;
                self.sealer = None;
                Some(Event::Done)
            }
            Request::Dial(port) => {
                let network =
                    self.network.take().map_or_else(|| Network::new(None, None, false), Ok)?;
                self.network.insert(network).dial(stream, port, &mut self.outbox)?;
                None
            }
            Request::CurrentUsage => Some(self.commands.monitor.current_usage()?),
            Request::Usage => Some(Event::Usage(self.commands.usage())),
            Request::ExtendLifetime(by) => {
                self.expires = self.expires.and_then(|expires| expires.checked_add(by));
                Some(Event::Usage(self.commands.usage()))
            }
            Request::Terminate(patience) => {
                self.commands.ask_all_to_end();
                self.terminating = Some((stream, Instant::now() + patience));
                None
            }
            Request::Stop | Request::Shutdown => {
                self.stop(None);
                self.finished |= request == Request::Shutdown;
                Some(Event::Usage(self.commands.usage()))
            }

            Request::Hello(_)
            | Request::Configure(_)
            | Request::Signal(_)
            | Request::Resize(_)
            | Request::Answer { .. }
            | Request::Accept(_)
            | Request::Addresses(_)
            | Request::Waiting(_)
            | Request::Close => None,
        })
    }

    fn spawn(&mut self, stream: u32, spawn: Spawn) -> Result<Event> {
        if self.sealer.is_some() {
            return Err(Errno::PERM).cannot("run before the seal");
        }
        self.was_busy = true;
        if self.execs.is_some() {
            self.commands.watch(stream, &mut self.outbox);
        }
        let listener = self.execs.as_ref().and(self.listener.as_ref());
        let watch = listener.map(|listener| (listener, &mut self.calls));
        self.commands.spawn(stream, spawn, watch).map(|()| Event::Started)
    }

    /// There is no answer yet: it follows the data.
    fn start_sending(&mut self, stream: u32, sender: Sender) -> Option<Event> {
        self.senders.insert(stream, sender);
        None
    }

    /// There is no answer yet: it follows the end of the input.
    fn start_receiving(&mut self, stream: u32, receiver: Receiver) -> Option<Event> {
        self.receivers.insert(stream, receiver);
        None
    }

    fn elevate(&mut self, id: u64, spawn: Spawn) {
        if let Some(sudo) = &mut self.sudo
            && !self.is_stopped
        {
            let watch = self.listener.as_ref().map(|listener| (listener, &mut self.calls));
            sudo.grant(id, spawn, &mut self.commands, watch);
        }
    }

    fn pass_on_verdict(&mut self, id: u64, refusal: Option<String>) {
        let for_sudo = self.sudo.as_mut().zip(refusal.as_ref());
        if !for_sudo.is_some_and(|(sudo, line)| sudo.refuse(id, line))
            && let Some((execs, listener)) = self.execs.as_mut().zip(self.listener.as_ref())
        {
            execs.release(id, refusal, listener, &mut self.commands, &mut self.outbox);
        }
    }

    fn system(&self) -> Result<&System> {
        self.system.as_ref().ok_or(Errno::ROFS).bare()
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
