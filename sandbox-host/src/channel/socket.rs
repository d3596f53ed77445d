//! A connection in the sandbox, as a byte stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use cofferdam_runtime::Bytes;
use cofferdam_wire::{Event, Lane, MAX_DATA, Request};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc::UnboundedReceiver;

use super::Outgoing;
use super::state::Item;
use super::stream::Stream;

/// Writers wait while more than this is unsent, however many connections have room in their windows.
const CONGESTED: usize = 2 * MAX_DATA;

pub(crate) struct Socket {
    peer: Arc<SocketState>,
    inbox: UnboundedReceiver<Item>,
    unread: Bytes,
    has_ended: bool,
}

pub(crate) struct Peer(Arc<SocketState>);

struct SocketState {
    /// Dropping the stream resets a connection that has not been closed.
    stream: Stream,
    is_shut_down: AtomicBool,
}

pub(crate) fn split(mut stream: Stream) -> (Socket, Peer) {
    let inbox = stream.take_inbox();
    let peer = Arc::new(SocketState { stream, is_shut_down: false.into() });
    (Socket { peer: peer.clone(), inbox, unread: Bytes::new(), has_ended: false }, Peer(peer))
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && !self.has_ended {
            match ready!(self.inbox.poll_recv(context)) {
                Some(Item::Data(_, data)) => {
                    self.peer.stream.outgoing.acknowledge(data.len());
                    self.unread = data;
                }
                Some(Item::Event(Event::EndOfOutput)) => self.has_ended = true,
                _ => return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Outgoing { channel, id, .. } = &self.peer.stream.outgoing;
        let data = &data[..data.len().min(MAX_DATA)];
        let mut state = channel.state();
        let is_congested = state.unsent() > CONGESTED;
        let slot = state.slots.get_mut(id).ok_or(io::ErrorKind::BrokenPipe)?;
        if is_congested || !slot.sending.is_open() {
            slot.writer = Some(context.waker().clone());
            state.congested.extend(is_congested.then_some(*id));
            return Poll::Pending;
        }
        slot.sending.spend(data.len()).map_err(io::Error::other)?;
        Poll::Ready(
            state.data(*id, Lane::Content, data).map(|()| data.len()).map_err(io::Error::other),
        )
    }

    /// Sends all the slices in one frame, since TLS hands over many small records.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut joined =
            Vec::with_capacity(pieces.iter().map(|piece| piece.len()).sum::<usize>().min(MAX_DATA));
        for piece in pieces.iter() {
            joined.extend_from_slice(&piece[..piece.len().min(MAX_DATA - joined.len())])
        }
        self.poll_write(context, &joined)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.peer.is_shut_down.swap(true, Relaxed) {
            self.peer.stream.outgoing.message(&Request::EndOfInput);
        }
        Poll::Ready(Ok(()))
    }
}

impl Peer {
    async fn gone(&self) {
        let Outgoing { channel, id, writable } = &self.0.stream.outgoing;
        loop {
            let changed = writable.notified();
            if !channel.state().slots.contains_key(id) {
                return;
            }
            changed.await;
        }
    }

    pub(crate) async fn close(&self) {
        if self.0.is_shut_down.load(Relaxed) {
            self.0.stream.outgoing.message(&Request::Close);
            self.gone().await;
        }
    }
}

#[cfg(feature = "egress")]
#[cofferdam_runtime::async_trait]
impl cofferdam_egress::Client for Peer {
    fn set_waiting(&self, is_waiting: bool) {
        self.0.stream.outgoing.message(&Request::Waiting(is_waiting));
    }

    async fn gone(&self) {
        Self::gone(self).await;
    }

    async fn close(&self) {
        Self::close(self).await;
    }
}
