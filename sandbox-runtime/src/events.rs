//! Watching a sandbox's actions as they happen.

use std::pin::Pin;
use std::task::{Context, Poll};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc::{self, Receiver, Sender};

use crate::{AuditRecord, Error, Result};

const MOST_UNREAD: usize = 4096;

/// A sandbox's events, as the records that an audit sink would get. It is also a `Stream`.
///
/// No action waits for it. A reader that falls 4,096 events behind gets an error, and then no more.
#[derive(Debug)]
pub struct EventStream(Receiver<Result<AuditRecord>>);

impl EventStream {
    /// The events that arrive on a channel. This is for the client of a served sandbox.
    pub fn new(events: Receiver<Result<AuditRecord>>) -> Self {
        Self(events)
    }

    /// The next event, or `None` after the sandbox's end. None is lost if the future is dropped.
    pub async fn next(&mut self) -> Option<Result<AuditRecord>> {
        self.0.recv().await
    }
}

impl futures_util::Stream for EventStream {
    type Item = Result<AuditRecord>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_recv(context)
    }
}

/// The open streams of one sandbox.
#[derive(Default)]
pub(crate) struct Subscribers(Mutex<SubscriberList>);

#[derive(Default)]
struct SubscriberList {
    senders: Vec<Sender<Result<AuditRecord>>>,
    is_closed: bool,
}

impl Subscribers {
    fn list(&self) -> MutexGuard<'_, SubscriberList> {
        self.0.lock()
    }

    pub(crate) fn subscribe(&self) -> EventStream {
        // One place more is kept for the error.
        let (sender, receiver) = mpsc::channel(MOST_UNREAD + 1);
        let mut list = self.list();
        if !list.is_closed {
            list.senders.push(sender);
        }
        EventStream(receiver)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.list().senders.is_empty()
    }

    pub(crate) fn publish(&self, record: &AuditRecord) {
        self.list().senders.retain(|sender| {
            if sender.capacity() > 1 {
                return sender.try_send(Ok(record.clone())).is_ok();
            }
            let cause =
                "events were missed, because they were read too slowly; an audit sink misses none";
            // If this fails, the reader has gone.
            sender.try_send(Err(Error::Other(cause.into()))).ok();
            false
        });
    }

    pub(crate) fn close(&self) {
        *self.list() = SubscriberList { senders: Vec::new(), is_closed: true };
    }
}
