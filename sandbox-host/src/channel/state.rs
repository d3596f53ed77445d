//! What the driver and the streams share.

use std::collections::{BTreeSet, HashMap};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use cofferdam_runtime::backend::EndSignal;
use cofferdam_runtime::{Bytes, Ending, Error, PlatformProblem, Result};
use cofferdam_wire::{
    self as wire, Event, Failure, Lane, Request, Window, encode_data, encode_message,
};
use tokio::io::AsyncWrite;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::Writer;
use super::execs::Execs;

#[derive(Clone)]
pub(crate) enum Phase {
    Starting,
    Ready,
    /// The isolation has been removed, or could not be for this reason.
    Gone(Option<String>),
}

/// Why the channel is closed.
#[derive(Clone)]
pub(crate) enum Closed {
    Destroyed,
    Expired,
    Failed(Failure),
    Protocol(String),
    Lost(String),
    Platform(PlatformProblem, String),
}

impl From<Closed> for Error {
    fn from(closed: Closed) -> Self {
        match closed {
            Closed::Destroyed => Self::Ended("it was destroyed".into()),
            Closed::Expired => Self::Expired,
            Closed::Platform(problem, reason) => Self::Platform { problem, reason },
            Closed::Failed(Failure { message, .. }) | Closed::Lost(message) => Self::Ended(message),
            Closed::Protocol(what) => Self::Protocol(what),
        }
    }
}

/// Why no process runs any more, though files can still be read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stopped {
    Expired,
    OnRequest,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    /// The usage as the guest last reported it.
    pub(crate) usage: wire::Usage,
    pub(crate) commands: u64,
    pub(crate) bytes_in: u64,
    pub(crate) bytes_out: u64,
}

pub(super) enum Item {
    Data(Lane, Bytes),
    Event(Event),
}

/// An open stream. Its inbox is bounded by its window, and by one event of each kind.
pub(super) struct Slot {
    pub(super) inbox: mpsc::UnboundedSender<Item>,
    pub(super) receiving: Window,
    pub(super) sending: Window,
    pub(super) writable: Arc<Notify>,
    /// A connection that waits to write.
    pub(super) writer: Option<Waker>,
    /// Whether the one event that does not end it has come.
    pub(super) started: bool,
    pub(super) suspensions: u32,
}

impl Slot {
    pub(super) fn wake(&mut self) {
        self.writable.notify_waiters();
        if let Some(writer) = self.writer.take() {
            writer.wake();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.wake();
    }
}

pub(super) struct ChannelState {
    writer: Writer,
    outbox: Vec<u8>,
    sent: usize,
    pub(super) driver: Waker,
    pub(super) slots: HashMap<u32, Slot>,
    pub(super) last_stream: u32,
    /// The streams that wait for the outbox to drain.
    pub(super) congested: BTreeSet<u32>,
    pub(super) closed: Option<Closed>,
    pub(super) stopped: Option<Stopped>,
    pub(super) end: EndSignal,
    pub(super) execs: Execs,
    pub(super) is_ending: bool,
    /// Whether any process of a command may be left.
    pub(super) is_busy: bool,
    pub(super) totals: Totals,
    pub(super) findings: Option<wire::contained::Findings>,
    /// The end of the lifetime, if that has one.
    pub(super) expires: Option<Instant>,
    pub(super) last_moment: Option<Instant>,
}

impl ChannelState {
    pub(super) fn new(writer: Writer, lifetime: Option<Duration>) -> Self {
        Self {
            writer,
            outbox: Vec::new(),
            sent: 0,
            driver: Waker::noop().clone(),
            slots: HashMap::new(),
            last_stream: 0,
            congested: BTreeSet::new(),
            closed: None,
            stopped: None,
            end: EndSignal::default(),
            execs: Execs::default(),
            is_ending: false,
            is_busy: false,
            totals: Totals::default(),
            findings: None,
            expires: lifetime.map(|lifetime| Instant::now() + lifetime),
            last_moment: None,
        }
    }

    pub(super) fn unsent(&self) -> usize {
        self.outbox.len() - self.sent
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), |closed| Err(closed.into()))
    }

    pub(super) fn check_running(&self) -> Result<()> {
        self.check_open()?;
        match self.stopped {
            None => Ok(()),
            Some(Stopped::Expired) => Err(Error::Expired),
            Some(Stopped::OnRequest) => Err(Error::Ended("it was stopped".into())),
        }
    }

    pub(super) fn message(&mut self, stream: u32, request: &Request) -> Result<()> {
        self.check_open()?;
        encode_message(&mut self.outbox, stream, request).map_err(too_large)?;
        self.flush();
        Ok(())
    }

    pub(super) fn data(&mut self, stream: u32, lane: Lane, data: &[u8]) -> Result<()> {
        encode_data(&mut self.outbox, stream, lane, data).map_err(too_large)?;
        self.totals.bytes_in += if lane == Lane::Entry { 0 } else { data.len() as u64 };
        self.flush();
        Ok(())
    }

    /// Writes from the caller's own thread, which spares a hop. The driver sends what is left.
    pub(super) fn flush(&mut self) {
        let mut context = Context::from_waker(&self.driver);
        while self.sent < self.outbox.len() {
            match Pin::new(&mut self.writer).poll_write(&mut context, &self.outbox[self.sent..]) {
                Poll::Ready(Ok(count @ 1..)) => self.sent += count,
                // The reading side will find out why, perhaps after the guest's last words.
                Poll::Ready(_) => break,
                Poll::Pending => {
                    if self.sent > self.outbox.len() / 2 {
                        self.outbox.drain(..std::mem::take(&mut self.sent));
                    }
                    return;
                }
            }
        }
        self.outbox.clear();
        self.sent = 0;
        drop(Pin::new(&mut self.writer).poll_flush(&mut context));
        for stream in std::mem::take(&mut self.congested) {
            if let Some(slot) = self.slots.get_mut(&stream) {
                slot.wake();
            }
        }
    }

    pub(super) fn close(&mut self, reason: Closed) {
        if self.closed.is_none() {
            self.closed = Some(if self.is_ending { Closed::Destroyed } else { reason });
            match self.closed {
                None | Some(Closed::Destroyed) => {}
                Some(Closed::Expired) => self.end.announce(Ending::Lifetime),
                Some(_) => self.end.announce(Ending::Lost),
            }
            self.slots.clear();
            self.execs = Execs::default();
            drop(Pin::new(&mut self.writer).poll_shutdown(&mut Context::from_waker(&self.driver)));
            self.driver.wake_by_ref();
        }
    }
}

fn too_large(error: wire::WireError) -> Error {
    Error::invalid("request", error.to_string())
}
