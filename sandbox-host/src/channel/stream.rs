//! One request and all that answers it.

use std::sync::Arc;

use cofferdam_runtime::backend::Lineage;
use cofferdam_runtime::{Bytes, Error, Result};
use cofferdam_wire::{CONTROL, Entry, Event, Lane, MAX_DATA, Request, Window, decode, encode};
use tokio::sync::{Notify, mpsc};

use super::state::{Item, Slot};
use super::{Channel, Purpose};

/// What a stream can receive. A failure arrives as an error instead.
pub(crate) enum Incoming {
    Content(Bytes),
    Stderr(Bytes),
    /// An entry whose path has been checked.
    Entry(Entry),
    Event(Event),
}

/// Dropping a stream before its last event cancels the request.
pub(crate) struct Stream {
    pub(crate) outgoing: Outgoing,
    inbox: mpsc::UnboundedReceiver<Item>,
    purpose: Purpose,
}

impl Stream {
    /// `lineage` is given for a command whose programs are to be decided on.
    pub(crate) fn open(
        channel: &Arc<Channel>,
        request: &Request,
        purpose: Purpose,
        lineage: Option<Lineage>,
    ) -> Result<Self> {
        let mut state = channel.state();
        if request.needs_a_live_sandbox() {
            state.check_running()?;
        }
        let mut id = state.last_stream.wrapping_add(1);
        while id == CONTROL || state.slots.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        state.last_stream = id;
        state.message(id, request)?;
        state.execs.lineages.extend(lineage.map(|lineage| (id, lineage)));
        let (sender, inbox) = mpsc::unbounded_channel();
        let writable = Arc::new(Notify::new());
        let receiving = Window::default();
        let sending = Window::default();
        state.slots.insert(
            id,
            Slot {
                inbox: sender,
                receiving,
                sending,
                writable: writable.clone(),
                writer: None,
                started: false,
                suspensions: 0,
            },
        );
        Ok(Self { outgoing: Outgoing { channel: channel.clone(), id, writable }, inbox, purpose })
    }

    /// Loses nothing if the future is dropped.
    pub(crate) async fn next(&mut self) -> Result<Incoming> {
        let channel = &self.outgoing.channel;
        let (lane, data) = match self.inbox.recv().await {
            Some(Item::Data(lane, data)) => (lane, data),
            Some(Item::Event(Event::Failed(failure))) => return Err(self.purpose.failed(failure)),
            Some(Item::Event(event)) => return Ok(Incoming::Event(event)),
            None => return Err(channel.closed().map_or_else(|| self.unexpected(), Error::from)),
        };
        self.outgoing.acknowledge(data.len());
        match lane {
            Lane::Content => Ok(Incoming::Content(data)),
            Lane::Stderr => Ok(Incoming::Stderr(data)),
            Lane::Entry => match decode::<Entry>(&data).map_err(|error| channel.breach(error))? {
                entry if entry.has_safe_path() => Ok(Incoming::Entry(entry)),
                entry => Err(channel.breach(format!("it sent the unsafe path {:?}", entry.path))),
            },
        }
    }

    /// Hands over the stream's queue, for a caller that reads it by polling.
    pub(super) fn take_inbox(&mut self) -> mpsc::UnboundedReceiver<Item> {
        std::mem::replace(&mut self.inbox, mpsc::unbounded_channel().1)
    }

    /// The next entry of a listing, or nothing at its end.
    pub(crate) async fn next_entry(&mut self) -> Result<Option<Entry>> {
        match self.next().await? {
            Incoming::Entry(entry) => Ok(Some(entry)),
            Incoming::Event(Event::Done) => Ok(None),
            _ => Err(self.unexpected()),
        }
    }

    pub(crate) async fn done(&mut self) -> Result<()> {
        self.next_entry().await?.map_or(Ok(()), |_| Err(self.unexpected()))
    }

    /// Sends data. If the guest has ended the stream meanwhile, returns its reason.
    pub(crate) async fn send(&mut self, lane: Lane, data: &[u8]) -> Result<()> {
        if self.outgoing.data(lane, data).await? {
            Ok(())
        } else {
            self.done().await.and_then(|()| Err(self.unexpected()))
        }
    }

    pub(crate) async fn send_entry(&mut self, entry: &Entry) -> Result<()> {
        self.send(Lane::Entry, &encode(entry).map_err(Error::other)?).await
    }

    /// Ends our data, and waits until the guest has stored it.
    pub(crate) async fn finish(&mut self) -> Result<()> {
        self.outgoing.message(&Request::EndOfInput);
        self.done().await
    }

    pub(crate) fn unexpected(&self) -> Error {
        self.outgoing
            .channel
            .breach(format!("its answer does not fit the request to {}", self.purpose.0))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut state = self.outgoing.channel.state();
        if state.slots.remove(&self.outgoing.id).is_some() {
            // If the channel has closed, there is nothing to cancel.
            state.message(self.outgoing.id, &Request::Cancel).ok();
        }
    }
}

/// The sending half of a stream. Once the stream has ended, it sends nothing.
#[derive(Clone)]
pub(crate) struct Outgoing {
    pub(super) channel: Arc<Channel>,
    pub(crate) id: u32,
    pub(super) writable: Arc<Notify>,
}

impl Outgoing {
    /// Stops this stream's command as a job.
    pub(crate) async fn suspend(&self, purpose: Purpose) -> Result<()> {
        self.channel.perform(&Request::Suspend(self.id), purpose).await
    }

    /// A frame of this length has been taken from the inbox.
    pub(super) fn acknowledge(&self, length: usize) {
        let credit = self
            .channel
            .state()
            .slots
            .get_mut(&self.id)
            .and_then(|slot| slot.receiving.consume(length));
        if let Some(credit) = credit {
            self.message(&Request::Credit(credit));
        }
    }

    pub(crate) fn message(&self, request: &Request) {
        let mut state = self.channel.state();
        if state.slots.contains_key(&self.id) {
            // These messages are small, and an open slot means an open channel.
            state.message(self.id, request).ok();
        }
    }

    /// Waits for the window as need be. Returns whether the stream was still open.
    pub(crate) async fn data(&self, lane: Lane, data: &[u8]) -> Result<bool> {
        for chunk in data.chunks(MAX_DATA) {
            loop {
                let writable = self.writable.notified();
                {
                    let mut state = self.channel.state();
                    state.check_open()?;
                    let Some(slot) = state.slots.get_mut(&self.id) else { return Ok(false) };
                    if slot.sending.is_open() && slot.sending.spend(chunk.len()).is_ok() {
                        state.data(self.id, lane, chunk)?;
                        break;
                    }
                }
                writable.await;
            }
        }
        Ok(true)
    }
}
