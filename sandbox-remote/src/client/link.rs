//! A client's calls on one sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cofferdam_runtime::backend::EndSignal;
use cofferdam_runtime::{Ending, Result};
use h2::client::SendRequest;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::protocol::{Call, Handle, Reply, Request};
use crate::transport::{self, Receiver, Sender, lost};

/// The connection closes when the last link and the last call are dropped.
#[derive(Clone)]
pub(super) struct Link {
    requests: SendRequest<Bytes>,
    /// Tells the links of one connection from those of another.
    connection: Arc<()>,
    fork: Option<(Handle, Arc<OpenCall>)>,
    pub(super) status: Arc<Status>,
}

/// What the last reply said about the sandbox.
#[derive(Default)]
pub(super) struct Status {
    pub(super) end: EndSignal,
    deadline: Mutex<Option<Instant>>,
}

/// Dropping a call cancels it, and frees what the server holds for it.
pub(super) struct OpenCall {
    _sender: Sender,
    receiver: Receiver,
    status: Arc<Status>,
}

/// Something that the server holds, until this is dropped.
pub(super) struct OnServer {
    pub(super) link: Link,
    pub(super) handle: Handle,
    _call: OpenCall,
}

impl Link {
    pub(super) async fn connect(
        mut stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self> {
        transport::greet(&mut stream).await?;
        let handshake = h2::client::Builder::new()
            .initial_window_size(transport::CALL_WINDOW)
            .initial_connection_window_size(transport::CONNECTION_WINDOW)
            .max_frame_size(transport::LARGEST_FRAME)
            .max_local_error_reset_streams(None)
            .enable_push(false)
            .handshake(stream);
        let (requests, driver) = handshake.await.map_err(lost)?;
        // Each call meets the connection's error itself.
        tokio::spawn(driver);
        Ok(Self { requests, connection: Arc::default(), fork: None, status: Arc::default() })
    }

    /// The link to a fork, which lives for as long as `call` does.
    pub(super) fn to_fork(&self, handle: Handle, call: OpenCall) -> Self {
        Self { fork: Some((handle, Arc::new(call))), status: Arc::default(), ..self.clone() }
    }

    pub(super) fn shares_connection_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connection, &other.connection)
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        Ok(self.open(request).await?.0)
    }

    /// Makes a call whose reply is a handle, and what else is to be known of the thing.
    pub(super) async fn hold<T: DeserializeOwned>(
        &self,
        request: Request,
    ) -> Result<(OnServer, T)> {
        let ((handle, facts), call) = self.open(request).await?;
        Ok((OnServer { link: self.clone(), handle, _call: call }, facts))
    }

    /// Returns the first reply, and the call, to read more replies from or to hold open.
    pub(super) async fn open<T: DeserializeOwned>(
        &self,
        request: Request,
    ) -> Result<(T, OpenCall)> {
        let mut requests = self.requests.clone().ready().await.map_err(lost)?;
        let head = http::Request::post("http://sandbox/").body(()).map_err(lost)?;
        let (response, stream) = requests.send_request(head, false).map_err(lost)?;
        let mut sender = Sender(stream);
        sender.send(&Call { fork: self.fork.as_ref().map(|(handle, _)| *handle), request }).await?;
        let receiver = Receiver::new(response.await.map_err(lost)?.into_body());
        let mut call = OpenCall { _sender: sender, receiver, status: self.status.clone() };
        Ok((call.next().await?, call))
    }

    /// Announces the sandbox's end, or the loss of the connection.
    pub(super) async fn watch_for_the_end(self) {
        let ending = self.call(Request::AwaitEnding).await;
        self.status.end.announce(ending.unwrap_or(Ending::Lost));
    }
}

impl OpenCall {
    /// Nothing is lost if the future is dropped.
    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        let reply: Reply<T> = self.receiver.receive().await?;
        if let Some(ending) = reply.ending {
            self.status.end.announce(ending);
        }
        let deadline =
            reply.time_remaining.and_then(|remaining| Instant::now().checked_add(remaining));
        *self.status.deadline.lock() = deadline;
        reply.result
    }
}

impl Status {
    pub(super) fn time_remaining(&self) -> Option<Duration> {
        let deadline = *self.deadline.lock();
        deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}
