//! A small HTTP server on loopback.

use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::Place;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// The request line and the headers, in lower case.
    pub(crate) head: String,
    pub(crate) body: String,
}

pub(crate) struct Server {
    pub(crate) port: u16,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// `answer` returns the headers of the response, and its body.
    pub(crate) fn start(
        answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        Self::start_on("127.0.0.1:0", answer)
    }

    pub(crate) fn start_on(
        address: &str,
        answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        Self::listen(address, None, answer)
    }

    /// Stands in for hosted services under their real names, as the host's proxy. Returns the variables that
    /// lead there. With those, no name is looked up either.
    pub(crate) fn hosted(
        place: &Place,
        names: &[&str],
        answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + Sync + 'static,
    ) -> (Self, String) {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let own =
            CertificateParams::new(Vec::from_iter(names.iter().map(ToString::to_string))).unwrap();
        let chain = vec![own.signed_by(&key, &authority).unwrap().der().clone()];
        let tls = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key.into())
            .unwrap();
        let roots = place.path("roots.pem");
        std::fs::write(&roots, authority.pem()).unwrap();
        let server = Self::listen("127.0.0.1:0", Some(Arc::new(tls)), answer);
        let proxy = format!("http://127.0.0.1:{}", server.port);
        (
            server,
            format!("HTTPS_PROXY={proxy} SSL_CERT_FILE={} RES_OPTIONS=attempts:0", roots.display()),
        )
    }

    fn listen(
        address: &str,
        tls: Option<Arc<ServerConfig>>,
        answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };
        let requests = server.requests.clone();
        let answer = Arc::new(answer);
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let requests = requests.clone();
                let answer = answer.clone();
                let tls = tls.clone();
                std::thread::spawn(move || {
                    let respond = |client: &mut dyn Stream| {
                        let request = read_request(client)?;
                        requests.lock().unwrap().push(request.clone());
                        let (headers, body) = answer(&request);
                        let (status, headers) = match headers.strip_prefix("status: ") {
                            Some(status) => (status, "x: y"),
                            None => ("200 OK", &*headers),
                        };
                        let length = body.len();
                        write!(client, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n\r\n").ok()?;
                        client.write_all(&body).and(client.flush()).ok()
                    };
                    let Some(tls) = tls else { return respond(&mut client) };
                    read_request(&mut client)
                        .filter(|request| request.head.starts_with("connect "))?;
                    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").ok()?;
                    let mut secure = StreamOwned::new(ServerConnection::new(tls).ok()?, client);
                    respond(&mut secure)?;
                    secure.conn.send_close_notify();
                    secure.flush().ok()
                });
            }
        });
        server
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

trait Stream: Read + Write {}

impl<S: Read + Write> Stream for S {}

fn read_request(client: &mut dyn Stream) -> Option<Request> {
    let mut reader = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|count| *count > 0)?;
    }
    let head = head.to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = String::new();
    reader.take(length.unwrap_or(0)).read_to_string(&mut body).ok()?;
    Some(Request { head, body })
}

pub(crate) fn of_type(kind: &str, body: impl Into<Vec<u8>>) -> (String, Vec<u8>) {
    (format!("content-type: {kind}"), body.into())
}

pub(crate) fn with_status(status: &str) -> (String, Vec<u8>) {
    (format!("status: {status}"), Vec::new())
}

/// A port that was free a moment ago. It is below those that the kernel hands out, so no client takes it meanwhile.
pub(crate) fn free_port() -> u16 {
    let mut ports =
        std::iter::repeat_with(|| 10_000 + (RandomState::new().hash_one(()) % 20_000) as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
