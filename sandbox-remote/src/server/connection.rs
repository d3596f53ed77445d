//! One client's calls, and what is held for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use cofferdam_runtime::backend::FileSink;
use cofferdam_runtime::{Changes, Error, Permit, Result, Snapshot};
use h2::RecvStream;
use h2::server::SendResponse;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;

use super::{Served, Server, calls};
use crate::protocol::{Call, Handle, Reply};
use crate::transport::{self, Receiver, Sender, lost};

pub(super) enum Held {
    Changes(Changes),
    Snapshot(Snapshot),
    Fork(Arc<Served>),
    Permit(Box<Permit>),
    File(Arc<tokio::sync::Mutex<Option<Box<dyn FileSink>>>>),
}

pub(super) struct Connection {
    pub(super) server: Server,
    held: Mutex<HashMap<Handle, Held>>,
    last_handle: AtomicU64,
}

/// One call, as its handler sees it.
pub(super) struct Exchange {
    pub(super) connection: Arc<Connection>,
    pub(super) served: Arc<Served>,
    sender: Sender,
    /// What to free when the call ends.
    handle: Option<Handle>,
}

impl Connection {
    pub(super) async fn serve(
        server: Server,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<()> {
        transport::greet(&mut stream).await?;
        let handshake = h2::server::Builder::new()
            .max_concurrent_streams(transport::MOST_CALLS)
            .initial_window_size(transport::CALL_WINDOW)
            .initial_connection_window_size(transport::CONNECTION_WINDOW)
            .max_frame_size(transport::LARGEST_FRAME)
            // Every call ends in a reset, which is no sign of an attack here.
            .max_pending_accept_reset_streams(transport::MOST_CALLS as usize)
            .max_local_error_reset_streams(None)
            .handshake(stream);
        let mut streams = handshake.await.map_err(lost)?;
        let connection =
            Arc::new(Self { server, held: Mutex::default(), last_handle: AtomicU64::new(0) });
        let mut calls = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = calls.join_next() => {}
                accepted = streams.accept() => match accepted {
                    Some(Ok((request, response))) => {
                        calls.spawn(connection.clone().answer(request.into_body(), response));
                    }
                    // A client may leave at any moment, without saying so.
                    Some(Err(error)) if !error.is_io() => return Err(lost(error)),
                    _ => return Ok(()),
                },
            }
        }
    }

    async fn answer(
        self: Arc<Self>,
        body: RecvStream,
        mut response: SendResponse<Bytes>,
    ) -> Result<()> {
        let sender = Sender(response.send_response(http::Response::new(()), false).map_err(lost)?);
        let mut receiver = Receiver::new(body);
        let call: Result<Call> = receiver.receive().await;
        let served = self.server.served.clone();
        let mut exchange = Exchange { connection: self, served, sender, handle: None };
        let work = async {
            if let Err(error) = exchange.dispatch(call).await {
                // If this cannot be sent either, the client has gone.
                exchange.send(Err::<(), _>(error)).await.ok();
            }
            // The reply may name something that must stay until the client drops the call.
            std::future::pending().await
        };
        tokio::select! {
            () = receiver.closed() => Ok(()),
            never = work => never,
        }
    }

    /// `pick` returns `None` for anything of another kind.
    pub(super) fn get<T>(
        &self,
        handle: Handle,
        pick: impl FnOnce(&Held) -> Option<T>,
    ) -> Result<T> {
        self.held.lock().get(&handle).and_then(pick).ok_or_else(unknown_handle)
    }

    pub(super) fn take_permit(&self, handle: Handle) -> Result<Permit> {
        match self.held.lock().remove(&handle) {
            Some(Held::Permit(permit)) => Ok(*permit),
            _ => Err(unknown_handle()),
        }
    }
}

fn unknown_handle() -> Error {
    Error::invalid("request", "it names something that this connection does not hold")
}

impl Exchange {
    async fn dispatch(&mut self, call: Result<Call>) -> Result<()> {
        let Call { fork, request } = call?;
        if let Some(fork) = fork {
            self.served = self.connection.get(fork, |held| match held {
                Held::Fork(served) => Some(served.clone()),
                _ => None,
            })?;
        }
        calls::answer(self, request).await
    }

    pub(super) async fn reply(&mut self, value: impl Serialize + Send) -> Result<()> {
        self.send(Ok(value)).await
    }

    /// Replies with the result of work that must not be cut short, even if the client vanishes.
    pub(super) async fn finish<T: Serialize + Send + 'static>(
        &mut self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<()> {
        self.reply(tokio::spawn(work).await.map_err(Error::other)??).await
    }

    async fn send(&mut self, result: Result<impl Serialize>) -> Result<()> {
        let sandbox = &self.served.sandbox;
        let reply =
            Reply { result, ending: sandbox.ending(), time_remaining: sandbox.time_remaining() };
        self.sender.send(reply).await
    }

    /// Keeps something until this call ends.
    pub(super) fn hold(&mut self, held: Held) -> Handle {
        let handle = self.connection.last_handle.fetch_add(1, Relaxed);
        self.connection.held.lock().insert(handle, held);
        self.handle = Some(handle);
        handle
    }

    pub(super) fn check_host_grant(&self) -> Result<()> {
        if self.connection.server.grants_host {
            return Ok(());
        }
        Err(Error::Unavailable {
            reason: "this server does not let clients name its own paths or ports".into(),
            fix: "use read, write and save_patch, or have it call Server::allow_host_access".into(),
        })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let freed = self.handle.and_then(|handle| self.connection.held.lock().remove(&handle));
        drop(freed);
    }
}
