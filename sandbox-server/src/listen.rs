//! Takes connections, with or without TLS, in HTTP/1 and HTTP/2.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use cofferdam::{Error, Result};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::ServerOptions;
use crate::route::Routes;

/// Further clients wait in the listener's queue.
const MOST_CONNECTIONS: usize = 8192;
const QUEUE_LENGTH: u32 = 4096;
/// A connection that has shown no key or token by then is closed, so that strangers cannot hold all of them.
const TIME_TO_AUTHENTICATE: Duration = Duration::from_secs(10);
const LONGEST_SILENCE: Duration = Duration::from_secs(600);
const PAUSE_AFTER_AN_ERROR: Duration = Duration::from_millis(100);

pub(crate) struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub(crate) async fn bind(options: &ServerOptions) -> Result<Self> {
        let address = options.address;
        if !address.ip().is_loopback() && options.tls.is_none() && !options.waives_tls {
            return Err(Error::Unavailable {
                reason: format!("on {address}, keys and files would cross the network in the clear"),
                fix: "give --tls-certificate and --tls-key, or --waive-tls behind a proxy that has TLS".into(),
            });
        }
        let tls = options.tls.as_ref().map(|(chain, key)| acceptor(chain, key)).transpose()?;
        let listen = || {
            let socket =
                if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(QUEUE_LENGTH)?;
            Ok::<_, std::io::Error>(Self { address: socket.local_addr()?, socket, tls })
        };
        listen().map_err(|error| Error::io("listen on", address.to_string(), error))
    }

    pub(crate) fn url(&self) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    /// It never returns. Dropping it closes every connection.
    pub(crate) async fn serve(self, routes: Arc<Routes>) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = self.socket.accept(), if connections.len() < MOST_CONNECTIONS => match accepted {
                    Ok((client, _)) => _ = connections.spawn(welcome(client, self.tls.clone(), routes.clone())),
                    Err(_) => tokio::time::sleep(PAUSE_AFTER_AN_ERROR).await,
                },
            }
        }
    }
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let refuse = |file: &Path, cause: &dyn std::fmt::Display| {
        Error::invalid("file for TLS", format!("{}: {cause}", file.display()))
    };
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    let certificates = certificates.map_err(|error| refuse(chain, &error))?;
    let private = PrivateKeyDer::from_pem_file(key).map_err(|error| refuse(key, &error))?;
    let builder =
        ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(Error::other)?;
    let config = builder.with_no_client_auth().with_single_cert(certificates, private);
    let mut config = config.map_err(|error| refuse(chain, &error))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}

async fn welcome(client: TcpStream, tls: Option<TlsAcceptor>, routes: Arc<Routes>) {
    // Without this option, the connection is only slower.
    client.set_nodelay(true).ok();
    let is_known = Arc::new(AtomicBool::new(false));
    let serve = async {
        let Some(tls) = tls else { return converse(client, routes, is_known.clone()).await };
        if let Ok(client) = tls.accept(client).await {
            converse(client, routes, is_known.clone()).await;
        }
    };
    let stays_a_stranger = async {
        tokio::time::sleep(TIME_TO_AUTHENTICATE).await;
        if is_known.load(Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        () = serve => {}
        () = stays_a_stranger => {}
    }
}

async fn converse(
    client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    routes: Arc<Routes>,
    is_known: Arc<AtomicBool>,
) {
    let service = hyper::service::service_fn(
        move |request: hyper::Request<hyper::body::Incoming>| {
            let routes = routes.clone();
            let is_known = is_known.clone();
            async move { Ok::<_, Infallible>(routes.answer(request.map(Body::new), &is_known).await) }
        },
    );
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(LONGEST_SILENCE);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(LONGEST_SILENCE);
    // An SDK has one connection for all of its commands.
    builder.http2().max_concurrent_streams(1024);
    // A connection that breaks is its client's concern.
    builder.serve_connection_with_upgrades(TokioIo::new(client), service).await.ok();
}
