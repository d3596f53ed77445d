//! The task that reads from the guest, checks what it sends, and routes it.

use crate::isolation::tear_down;
use std::any::Any;
use std::collections::HashSet;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use cofferdam_runtime::{Bytes, Ending};
use cofferdam_wire::{CONTROL, Decoder, Event, Frame, Lane, Payload, VERSION, WireError, decode};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::watch;

use super::state::{ChannelState, Closed, Item, Phase, Stopped};
use super::{Channel, Isolation, Reader, egress};

/// The guest ends itself on time. This is how long we wait before we stop relying on that.
const EXPIRY_GRACE: Duration = Duration::from_secs(2);

const MOST_SUSPENSIONS: u32 = 10_000;

pub(super) struct Driver {
    channel: Arc<Channel>,
    reader: Reader,
    decoder: Decoder,
    announce: watch::Sender<Phase>,
    greeted: bool,
    /// The watched commands that the guest has answered since it was last idle.
    seen: HashSet<u32>,
}

impl Driver {
    pub(super) fn new(
        channel: Arc<Channel>,
        reader: Reader,
        announce: watch::Sender<Phase>,
    ) -> Self {
        Self {
            channel,
            reader,
            decoder: Decoder::new(),
            announce,
            greeted: false,
            seen: HashSet::new(),
        }
    }

    pub(super) async fn run(
        mut self,
        mut isolation: Box<dyn Isolation>,
        held: Vec<Box<dyn Any + Send + Sync>>,
    ) {
        let reason = self.run_until_closed().await;
        let is_news = !self.channel.state().is_ending && self.channel.closed().is_none();
        let reason = match reason {
            Closed::Lost(cause) if is_news => {
                let cause = isolation.explain_loss().await.unwrap_or(cause);
                match isolation.platform_problem() {
                    Some(problem) => Closed::Platform(problem, cause),
                    None => Closed::Lost(cause),
                }
            }
            other => other,
        };
        self.channel.close(reason);
        let tearing_down = tear_down(&mut *isolation, held);
        let (isolation, leases) = tokio::join!(tearing_down, self.channel.shut_gateway_down());
        let error = isolation.and(leases).err();
        self.announce.send_replace(Phase::Gone(error.map(|error| error.to_string())));
    }

    async fn run_until_closed(&mut self) -> Closed {
        loop {
            let expires = self.channel.state().expires;
            // Once no process is left, the sandbox's files may be read for as long as the caller likes.
            let is_stopped = self.channel.state().stopped.is_some();
            let reading = poll_fn(|context| self.poll(context));
            let deadline = match expires {
                Some(expires) if !is_stopped => expires + EXPIRY_GRACE,
                _ => return reading.await,
            };
            if let Ok(reason) = tokio::time::timeout_at(deadline, reading).await {
                return reason;
            }
            let state = self.channel.state();
            if state.expires == expires && state.stopped.is_none() {
                return Closed::Expired;
            }
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Closed> {
        loop {
            let mut state = self.channel.state();
            if let Some(closed) = &state.closed {
                return Poll::Ready(closed.clone());
            }
            state.driver.clone_from(context.waker());
            state.flush();
            drop(state);

            let mut space = ReadBuf::new(self.decoder.space());
            let result = ready!(Pin::new(&mut self.reader).poll_read(context, &mut space));
            let count = space.filled().len();
            if result.is_err() || count == 0 {
                return Poll::Ready(Closed::Lost(
                    "its guest was killed from outside, or ran out of memory".into(),
                ));
            }
            self.decoder.filled(count);
            if let Err(reason) = self.route_frames() {
                return Poll::Ready(reason);
            }
        }
    }

    fn route_frames(&mut self) -> Result<(), Closed> {
        while let Some(Frame { stream, payload }) = self.decoder.next_frame()? {
            let item = match payload {
                Payload::Message(bytes) => Item::Event(decode(bytes)?),
                Payload::Data(lane, bytes) => Item::Data(lane, Bytes::copy_from_slice(bytes)),
            };
            match (stream, item) {
                (CONTROL, Item::Event(event)) => self.control(event)?,
                (_, item) if self.greeted => {
                    let mut state = self.channel.state();
                    self.seen.extend(state.execs.lineages.contains_key(&stream).then_some(stream));
                    route(&mut state, stream, item)?;
                }
                _ => return Err(Closed::Protocol("it did not begin with its version".into())),
            }
        }
        Ok(())
    }

    fn control(&mut self, event: Event) -> Result<(), Closed> {
        match event {
            Event::Hello(VERSION) => self.greeted = true,
            Event::Hello(other) => {
                let fix = "rebuild the guest that COFFERDAM_GUEST names";
                return Err(Closed::Protocol(format!(
                    "its version is {other} and ours is {VERSION}; {fix}"
                )));
            }
            Event::Ready if self.greeted => drop(self.announce.send_replace(Phase::Ready)),
            Event::Found(findings) if self.greeted => {
                self.channel.state().findings = Some(findings)
            }
            Event::Exec(exec) => self.channel.state().execs.decide(&self.channel, exec)?,
            Event::Sudo(sudo) => self.channel.state().execs.decide_on_sudo(&self.channel, sudo)?,
            Event::Withdrawn(id) => self.channel.state().execs.withdraw(id),
            Event::ShellEnded(id, status) => self.channel.state().execs.end_shell(id, status),
            Event::Idle => {
                let mut state = self.channel.state();
                state.is_busy = false;
                for stream in self.seen.drain() {
                    drop(state.execs.lineages.remove(&stream));
                }
            }
            Event::Query { .. } | Event::Connection { .. } if self.channel.gateway.is_some() => {
                if let Some(gateway) = &self.channel.gateway
                    && self.channel.check_running().is_ok()
                {
                    egress::dispatch(&self.channel, gateway, event);
                }
            }
            Event::Failed(failure) => return Err(Closed::Failed(failure)),
            Event::Expired(usage) => {
                let mut state = self.channel.state();
                state.totals.usage = usage;
                if state.stopped.is_none() {
                    state.stopped = Some(Stopped::Expired);
                    state.end.announce(Ending::Lifetime);
                    let channel = self.channel.clone();
                    // Whoever stops or destroys the sandbox next gets the result.
                    tokio::spawn(async move { channel.shut_gateway_down().await });
                }
            }
            Event::Finished(streams) => {
                let lineages = &mut self.channel.state().execs.lineages;
                for stream in streams {
                    self.seen.remove(&stream);
                    lineages.remove(&stream);
                }
            }
            _ => return Err(Closed::Protocol("a message is out of place".into())),
        }
        Ok(())
    }
}

/// Frames for a stream that we have abandoned may still be on their way, and are dropped.
fn route(state: &mut ChannelState, stream: u32, item: Item) -> Result<(), Closed> {
    if let Item::Event(Event::Usage(usage)) = &item {
        state.totals.usage = *usage;
    }
    let Some(slot) = state.slots.get_mut(&stream) else { return Ok(()) };
    let mut is_last = false;
    match &item {
        Item::Data(lane, data) => {
            slot.receiving.spend(data.len())?;
            state.totals.bytes_out += if *lane == Lane::Entry { 0 } else { data.len() as u64 };
        }
        Item::Event(Event::Credit(credit)) => {
            slot.sending.refund(*credit)?;
            slot.wake();
            return Ok(());
        }
        Item::Event(Event::Started) if !slot.started => {
            slot.started = true;
            state.totals.commands += 1;
            state.is_busy = true;
        }
        Item::Event(Event::EndOfOutput) if !slot.started => slot.started = true,
        // No window bounds these, so a guest must not be able to pile them up.
        Item::Event(Event::Suspended) => {
            slot.suspensions += 1;
            if slot.suspensions > MOST_SUSPENSIONS {
                return Err(Closed::Protocol("a command has stopped itself too often".into()));
            }
        }
        Item::Event(_) => is_last = true,
    }
    // The stream's reader may have been dropped, which cancels the request.
    slot.inbox.send(item).ok();
    if is_last {
        state.slots.remove(&stream);
    }
    Ok(())
}

impl From<WireError> for Closed {
    fn from(error: WireError) -> Self {
        Self::Protocol(error.to_string())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.channel.close(Closed::Lost("the runtime that it was created on has shut down".into()));
    }
}
