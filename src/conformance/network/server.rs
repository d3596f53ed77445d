//! A web server on the host's loopback, with and without TLS, that remembers what it was sent.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use http_body_util::channel::{Channel, Sender};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::conformance::harness::{Harness, on_host};
use crate::{Bytes, Rules, Sandbox, SandboxBuilder};

pub(super) struct Server {
    pub(super) http: u16,
    pub(super) https: u16,
    /// The port of a server that greets, reads to the end, and then says how much it has read.
    pub(super) raw: u16,
    ca: PathBuf,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    heads: Mutex<Vec<String>>,
    go_on: Notify,
}

async fn listen<F: Future<Output: Send> + Send + 'static>(
    serve: impl Fn(tokio::net::TcpStream) -> F + Send + 'static,
) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            client.set_nodelay(true).ok();
            tokio::spawn(serve(client));
        }
    });
    port
}

impl Server {
    /// Returns `None` if the sandbox lacks the clients, so that the case cannot be run.
    pub(super) async fn for_case(harness: &Harness) -> Option<Self> {
        harness.with_program("curl").await?;
        harness.with_program("python3").await?;
        Some(Self::start(harness).await)
    }

    /// The server's certificate is for `*.example.test`.
    async fn start(harness: &Harness) -> Self {
        let mut root = CertificateParams::default();
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        root.distinguished_name.push(DnType::CommonName, "upstream root");
        let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new(["*.example.test".into()])
            .unwrap()
            .signed_by(&key, &root)
            .unwrap();
        let config =
            ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = config
            .with_single_cert(
                vec![leaf.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )
            .unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];

        let state = Arc::new(State::default());
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let plain = state.clone();
        let secure = state.clone();
        let http = listen(move |client| serve(plain.clone(), client)).await;
        let https = listen(move |client| {
            let state = secure.clone();
            let accepting = acceptor.accept(client);
            async move { serve(state, accepting.await.ok()?).await }
        });
        let raw = listen(|mut client| async move {
            client.write_all(b"hello\n").await?;
            let count = tokio::io::copy(&mut client, &mut tokio::io::sink()).await?;
            client.write_all(format!("{count}\n").as_bytes()).await
        });
        let ca = harness.directory(&format!("server-{http}"), "").join("ca.pem");
        std::fs::write(&ca, root.pem()).unwrap();
        Self { http, https: https.await, raw: raw.await, ca, state }
    }

    /// `HTTPS`, `HTTP` and `RAW` stand for the ports. The text continues the `[network]` table.
    pub(super) fn policy(&self, text: &str) -> Rules {
        let pins = ["a.example.test", "b.example.test", "other.test"]
            .map(|name| format!("'{name}' = '127.0.0.1'"))
            .join(", ");
        let text =
            format!("[network]\nhosts = {{ {pins} }}\nca = ['{}']\n{text}", self.ca.display());
        Rules::from_toml(&self.ports().iter().fold(text, |text, (name, port)| {
            text.replace(&format!(":{name}"), &format!(":{port}"))
        }))
        .unwrap()
    }

    /// Commands get the ports in variables of the same names.
    pub(super) fn builder(&self, harness: &Harness, policy: &str) -> SandboxBuilder {
        let builder = harness.builder().policy(self.policy(policy));
        self.ports()
            .iter()
            .fold(builder, |builder, (name, port)| builder.env(name, port.to_string()))
    }

    pub(super) async fn sandbox(&self, harness: &Harness, policy: &str) -> Box<dyn Sandbox> {
        self.builder(harness, policy).create().await.unwrap()
    }

    fn ports(&self) -> [(&str, u16); 3] {
        [("HTTPS", self.https), ("HTTP", self.http), ("RAW", self.raw)]
    }

    /// The head of each request since the last call.
    pub(super) fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.heads.lock().unwrap())
    }

    /// Lets `/events` send its second event.
    pub(super) fn go_on(&self) {
        self.state.go_on.notify_one();
    }
}

async fn serve(
    state: Arc<State>,
    client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Option<()> {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(respond(state.clone(), request)))
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().half_close(true);
    builder.serve_connection_with_upgrades(TokioIo::new(client), service).await.ok()
}

fn respond(state: Arc<State>, mut request: Request<Incoming>) -> Response<Channel<Bytes>> {
    let target = request.uri().path_and_query().unwrap().to_string();
    let headers = request
        .headers()
        .iter()
        .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()));
    let head = format!(
        "{} {target} {:?}\n{}",
        request.method(),
        request.version(),
        headers.collect::<String>()
    );
    state.heads.lock().unwrap().push(head.clone());

    let (sender, body) = Channel::new(2);
    let mut response = Response::builder().header(
        "x-echo",
        request.headers().get("authorization").map_or("", |it| it.to_str().unwrap()),
    );
    let mut whole = Bytes::from(head);
    match target.split('/').nth(1).unwrap_or_default() {
        "redirect" => {
            response =
                response.status(StatusCode::FOUND).header("location", &target["/redirect/".len()..])
        }
        "zipped" => {
            let digits = on_host(
                "/".as_ref(),
                &format!("printf %s '{}' | gzip | od -An -v -tu1", String::from_utf8_lossy(&whole)),
            );
            whole = digits.split_whitespace().map(|number| number.parse::<u8>().unwrap()).collect();
            response = response.header("content-encoding", "gzip");
        }
        "packed" => response = response.header("content-encoding", "br"),
        "socket" => {
            response = response
                .status(StatusCode::SWITCHING_PROTOCOLS)
                .header("connection", "upgrade")
                .header("upgrade", "websocket");
            let upgrading = hyper::upgrade::on(&mut request);
            let whole = std::mem::take(&mut whole);
            tokio::spawn(async move {
                let (from, mut to) = tokio::io::split(TokioIo::new(upgrading.await.ok()?));
                tokio::io::copy(&mut whole.as_ref().chain(from), &mut to)
                    .await
                    .and(to.shutdown().await)
                    .ok()
            });
        }
        "events" | "zeros" | "count" | "call" | "slowly" => {}
        _ => response = response.header("content-length", whole.len()),
    }
    tokio::spawn(write_body(state, target, whole, request.into_body(), sender));
    response.body(body).unwrap()
}

async fn write_body(
    state: Arc<State>,
    target: String,
    whole: Bytes,
    mut body: Incoming,
    mut sender: Sender<Bytes>,
) -> Option<()> {
    match target.split('/').collect::<Vec<_>>()[..] {
        [_, "events"] => {
            sender.send_data("data: first\n\n".into()).await.ok()?;
            state.go_on.notified().await;
            sender.send_data("data: second\n\n".into()).await.ok()
        }
        [_, "zeros", megabytes] => {
            let megabyte = Bytes::from(vec![0; 1_000_000]);
            for _ in 0..megabytes.parse().ok()? {
                sender.send_data(megabyte.clone()).await.ok()?;
            }
            Some(())
        }
        [_, "slowly"] => {
            for piece in whole.chunks(9) {
                sender.send_data(Bytes::copy_from_slice(piece)).await.ok()?;
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            }
            Some(())
        }
        [_, "count"] => {
            let mut count = 0;
            while let Some(frame) = body.frame().await {
                count += frame.ok()?.into_data().map_or(0, |data| data.len());
            }
            sender.send_data(count.to_string().into()).await.ok()
        }
        // Answer as gRPC does, with messages and then the status in a trailer.
        [_, "call"] => {
            while let Some(frame) = body.frame().await {
                sender.send(frame.ok()?).await.ok()?;
            }
            sender
                .send_trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]))
                .await
                .ok()
        }
        _ => {
            body.collect().await.ok()?;
            sender.send_data(whole).await.ok()
        }
    }
}
