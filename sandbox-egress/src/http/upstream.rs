//! The connection to the server, for one client connection. It is dialled again when it has closed.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use cofferdam_runtime::BoxError;
use cofferdam_runtime::network::Host;
use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response, Version, header};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, BufReader, ReadBuf};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::executor::Executor;
use crate::Duplex;
use crate::body::Body;
use crate::dial::{DIAL_TIMEOUT, Dialled, Path};
use crate::link::Link;
use crate::preface::Hello;
use crate::refusal::{Refusal, explain};

pub(crate) struct Upstream {
    link: Arc<Link>,
    is_secure: bool,
    /// The name that the client knows the server by.
    server_name: Option<String>,
    is_version_2: bool,
    state: Mutex<UpstreamState>,
}

#[derive(Default)]
struct UpstreamState {
    /// Dialled, or refused, before the first request.
    first: Option<Result<Dialled, Refusal>>,
    open: Option<Open>,
}

struct Open {
    sender: Sender,
    path: Path,
    was_used: bool,
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

/// Why a request has no response from its server.
pub(super) enum Failure {
    Refused(Refusal),
    /// A kept-alive connection closed under it. The client knows best whether to try again.
    Stale(hyper::Error),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// A connection that can take a request now.
pub(super) struct Ready<'a> {
    open: tokio::sync::MappedMutexGuard<'a, Open>,
    is_secure: bool,
}

impl Upstream {
    pub(crate) fn plain(
        link: Arc<Link>,
        first: Option<Result<Dialled, Refusal>>,
        is_version_2: bool,
    ) -> Self {
        Self {
            link,
            is_secure: false,
            server_name: None,
            is_version_2,
            state: Mutex::new(UpstreamState { first, open: None }),
        }
    }

    /// Connects at once, so that the client can be given the version of HTTP that the server chose.
    pub(crate) async fn secure(
        link: Arc<Link>,
        first: Option<Result<Dialled, Refusal>>,
        hello: &Hello,
    ) -> Self {
        let offers = |protocol: &[u8]| hello.protocols.iter().any(|offered| offered == protocol);
        let mut upstream = Self {
            is_secure: true,
            server_name: hello.name.clone(),
            ..Self::plain(link, None, offers(b"h2"))
        };
        let opened = upstream.open(first).await;
        let chose_version_2 = matches!(opened, Ok(Open { sender: Sender::Two(_), .. }));
        upstream.is_version_2 &= chose_version_2 || !offers(b"http/1.1");
        *upstream.state.get_mut() = match opened {
            Ok(open) => UpstreamState { first: None, open: Some(open) },
            Err(refusal) => UpstreamState { first: Some(Err(refusal)), open: None },
        };
        upstream
    }

    pub(crate) fn is_version_2(&self) -> bool {
        self.is_version_2
    }

    pub(super) fn is_secure(&self) -> bool {
        self.is_secure
    }

    pub(super) async fn ready(&self) -> Result<Ready<'_>, Refusal> {
        let mut state = self.state.lock().await;
        let is_usable = match state.open.as_mut().map(|open| &mut open.sender) {
            Some(Sender::One(sender)) => sender.ready().await.is_ok(),
            Some(Sender::Two(sender)) => sender.ready().await.is_ok(),
            None => false,
        };
        let open = match state.open.take().filter(|_| is_usable) {
            Some(open) => open,
            None => Box::pin(self.open(state.first.take())).await?,
        };
        Ok(Ready {
            open: MutexGuard::map(state, |state| state.open.insert(open)),
            is_secure: self.is_secure,
        })
    }

    async fn open(&self, first: Option<Result<Dialled, Refusal>>) -> Result<Open, Refusal> {
        let Dialled { stream, path } = match first {
            Some(first) => first?,
            None => self.link.dial(!self.is_secure && !self.is_version_2).await?,
        };
        let shaken = timeout(DIAL_TIMEOUT, self.handshake(stream))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let error = match shaken {
            Ok(sender) => return Ok(Open { sender, path, was_used: false }),
            Err(error) => error,
        };
        let cause = error
            .downcast_ref::<io::Error>()
            .and_then(io::Error::get_ref)
            .and_then(|inner| inner.downcast_ref());
        Err(Refusal::upstream(match cause {
            Some(rustls::Error::InvalidCertificate(flaw)) => {
                let reason = format!(
                    "its certificate is not valid ({flaw}); if it has a private root, add that to network.ca"
                );
                self.link.refuse("gateway.certificate", reason).await.message
            }
            _ => format!("cannot talk to {}: {}", self.link.endpoint, explain(&*error)),
        }))
    }

    async fn handshake(&self, stream: impl Duplex) -> Result<Sender, BoxError> {
        let (stream, is_version_2): (Box<dyn Duplex>, _) = if self.is_secure {
            let name = match (&self.server_name, &self.link.endpoint.host) {
                (_, Host::Name(name)) | (Some(name), _) => ServerName::try_from(name.clone())?,
                (None, Host::Address(address)) => (*address).into(),
            };
            let protocols =
                self.is_version_2.then(|| b"h2".to_vec()).into_iter().chain([b"http/1.1".to_vec()]);
            let config = self.link.state.trust.client_config(protocols.collect())?;
            // Left to itself, rustls reads 4 KiB at a time.
            let stream = TlsConnector::from(config)
                .connect(name, BufReader::with_capacity(64 << 10, stream))
                .await?;
            let is_version_2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            let (reader, writer) = tokio::io::split(stream);
            (Box::new(tokio::io::join(EagerReader(reader, None), writer)), is_version_2)
        } else {
            (Box::new(stream), self.is_version_2)
        };
        if is_version_2 {
            let mut builder = http2::Builder::new(Executor(self.link.clone()));
            builder
                .initial_stream_window_size(1 << 20)
                .initial_connection_window_size(8 << 20)
                .max_frame_size(128 << 10);
            let (sender, connection) =
                builder.max_header_list_size(256 << 10).handshake(TokioIo::new(stream)).await?;
            self.link.spawn(connection);
            return Ok(Sender::Two(sender));
        }
        let mut builder = http1::Builder::new();
        let (sender, connection) = builder
            .preserve_header_case(true)
            .max_buf_size(256 << 10)
            .handshake(TokioIo::new(stream))
            .await?;
        self.link.spawn(connection.with_upgrades());
        Ok(Sender::One(sender))
    }
}

impl Ready<'_> {
    /// Whether nobody on a network can read what is sent.
    pub(super) fn is_private(&self) -> bool {
        self.is_secure || matches!(self.open.path, Path::Loopback)
    }

    /// The request has a `Host` header, and a path for its target.
    pub(super) fn send(
        &mut self,
        mut request: Request<Body>,
    ) -> Result<impl Future<Output = Result<Response<Incoming>, Failure>> + use<>, hyper::http::Error>
    {
        let Open { sender, path, was_used } = &mut *self.open;
        if matches!(sender, Sender::Two(_)) || matches!(path, Path::Forwarded(_)) {
            let host = request
                .headers()
                .get(header::HOST)
                .and_then(|host| host.to_str().ok())
                .unwrap_or_default();
            let scheme = if self.is_secure { "https" } else { "http" };
            *request.uri_mut() = format!("{scheme}://{host}{}", request.uri()).parse()?;
        }
        if let Path::Forwarded(Some(login)) = path {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, login.clone());
        }
        let responding = match sender {
            Sender::One(sender) => sender.send_request(request).left_future(),
            Sender::Two(sender) => {
                request.headers_mut().remove(header::HOST);
                *request.version_mut() = Version::HTTP_2;
                sender.send_request(request).right_future()
            }
        };
        let was_used = std::mem::replace(was_used, true);
        Ok(responding.map(move |result| {
            result.map_err(|error| {
                if was_used && (error.is_incomplete_message() || error.is_canceled()) {
                    Failure::Stale(error)
                } else {
                    Refusal::upstream(format_args!("the request failed: {}", explain(&error)))
                        .into()
                }
            })
        }))
    }
}

/// Reads as many TLS records as there are, instead of one a turn. It keeps an error for the next read.
struct EagerReader<S>(S, Option<io::Error>);

impl<S: AsyncRead + Unpin> AsyncRead for EagerReader<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        while self.1.is_none() {
            let before = buffer.filled().len();
            match Pin::new(&mut self.0).poll_read(context, buffer) {
                Poll::Pending if before == start => return Poll::Pending,
                Poll::Ready(Ok(())) if buffer.filled().len() > before && buffer.remaining() > 0 => {
                }
                // Many servers close without saying so. HTTP's own framing shows if anything is missing.
                Poll::Ready(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => {
                    self.1 = Some(error)
                }
                _ => break,
            }
        }
        let has_data = buffer.filled().len() > start;
        Poll::Ready(self.1.take_if(|_| !has_data).map_or(Ok(()), Err))
    }
}
