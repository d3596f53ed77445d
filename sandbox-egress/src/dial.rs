//! From a permitted endpoint to a socket, directly or through the host's own proxy.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use cofferdam_runtime::network::{Endpoint, Host};
use cofferdam_runtime::{Action, Verdict};
use futures_util::future::select_ok;
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Intercept;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::address::{AddressGrant, Exposure, exposure, objection};
use crate::link::Link;
use crate::meter::Metered;
use crate::refusal::Refusal;

pub(crate) const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address is tried alone before the next is tried as well (RFC 8305).
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
const MOST_ADDRESSES: usize = 16;
const LONGEST_PROXY_ANSWER: usize = 16 << 10;

pub(crate) struct Dialled {
    pub(crate) stream: Metered,
    pub(crate) path: Path,
}

/// How a connection gets to its server.
#[derive(Clone)]
pub(crate) enum Path {
    Loopback,
    Network,
    /// The connection goes to a proxy that wants this login, and each request in absolute form.
    Forwarded(Option<HeaderValue>),
}

impl Link {
    /// `is_plain_http` says that nothing but HTTP requests will be sent.
    pub(crate) async fn dial(&self, is_plain_http: bool) -> Result<Dialled, Refusal> {
        let late = |_| Refusal::upstream(format_args!("{} did not answer in time", self.endpoint));
        let (socket, path) =
            timeout(DIAL_TIMEOUT, self.open(is_plain_http)).await.map_err(late)??;
        // Without this option, the connection is only slower.
        socket.set_nodelay(true).ok();
        Ok(Dialled {
            stream: Metered {
                socket,
                meter: self.state.meter.clone(),
                counts: self.counts.clone(),
            },
            path,
        })
    }

    async fn open(&self, is_plain_http: bool) -> Result<(TcpStream, Path), Refusal> {
        let endpoint = &self.endpoint;
        let dialler = &self.state.dialler;
        let failed =
            |error: io::Error| Refusal::upstream(format_args!("cannot reach {endpoint}: {error}"));
        let pin = match &endpoint.host {
            Host::Name(name) => self.state.traffic.network().pins.get(name).copied(),
            Host::Address(_) => None,
        };
        let found = match (&endpoint.host, pin) {
            (&Host::Address(address), _) | (_, Some(address)) => Ok(vec![address]),
            (Host::Name(name), None) => dialler.resolve(name).await,
        };
        let is_nearby = pin.is_some()
            || found.iter().flatten().any(|found| exposure(*found) == Exposure::Local);
        let proxy = dialler.proxy(endpoint).filter(|_| !is_nearby);
        // Behind a proxy, the host may be unable to look up any outside name.
        let found =
            if proxy.is_some() { found.unwrap_or_default() } else { found.map_err(failed)? };

        let mut permitted = Vec::new();
        let mut objected = None;
        for address in found.into_iter().take(MOST_ADDRESSES).map(|address| address.to_canonical())
        {
            match self.objection(address, pin.is_some()) {
                None => permitted.push(SocketAddr::new(address, endpoint.port)),
                some => objected = some,
            }
        }
        // A proxy picks the address itself, so there all of them must be permitted.
        if let Some((rule, reason)) = objected.filter(|_| permitted.is_empty() || proxy.is_some()) {
            return Err(self.refuse(&rule, reason).await);
        }
        if let Some(proxy) = proxy {
            return through(&proxy, endpoint, is_plain_http && endpoint.port == 80)
                .await
                .map_err(failed);
        }
        let socket = match race(permitted).await {
            Err(refused) if self.may_try_ipv6_loopback() => {
                let other = TcpStream::connect((Ipv6Addr::LOCALHOST, endpoint.port)).await;
                other.map_err(|_| failed(refused))?
            }
            dialled => dialled.map_err(failed)?,
        };
        let address = socket.peer_addr().map_err(failed)?.ip();
        *self.address.lock() = Some(address);
        Ok((socket, if address.is_loopback() { Path::Loopback } else { Path::Network }))
    }

    /// `localhost` in a rule is 127.0.0.1, but a server on "localhost" often listens only on ::1.
    fn may_try_ipv6_loopback(&self) -> bool {
        let mut other = self.endpoint.clone();
        other.address = Some(Ipv6Addr::LOCALHOST.into());
        self.endpoint.host == Host::Address(Ipv4Addr::LOCALHOST.into())
            && self.state.traffic.gate().decide(&Action::Connect(other)).verdict() != Verdict::Deny
    }

    /// The rule and the reason against dialling one of the endpoint's addresses.
    fn objection(&self, address: IpAddr, is_pinned: bool) -> Option<(String, String)> {
        let state = &self.state;
        let mut resolved = self.endpoint.clone();
        let decide = |endpoint| state.traffic.gate().decide(&Action::Connect(endpoint));
        resolved.address = Some(address);
        let decision = decide(resolved);
        if decision.verdict() == Verdict::Deny {
            return Some((
                decision.rule().into(),
                format!("it leads to {address}, which is denied"),
            ));
        }
        let host = Host::Address(address);
        let is_index = state.registries.is_index(&self.endpoint);
        let network = state.traffic.network();
        let is_named =
            network.routes_to(&host).any(|route| route.open_ports().contains(&self.endpoint.port));
        let is_dialled_as_such = host == self.endpoint.host;
        let by_address = decide(Endpoint::new(host, self.endpoint.port)).verdict();
        let is_let_through =
            by_address == Verdict::Allow || (by_address == Verdict::Ask && is_dialled_as_such);
        let grant = AddressGrant {
            is_exact_name: is_index
                || network.routes_to(&self.endpoint.host).any(|route| route.may_be_private),
            is_pinned_or_named: is_pinned
                || (is_named && is_let_through)
                || (is_index && is_dialled_as_such),
        };
        objection(address, grant)
            .map(|kind| ("gateway.addresses".into(), format!("it leads to {address}, {kind}")))
    }
}

async fn race(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let Some(first) = addresses.first() else {
        return Err(io::Error::other("the name has no address"));
    };
    let first = TcpStream::connect(first);
    tokio::pin!(first);
    let first_result = match timeout(NEXT_ADDRESS_DELAY, &mut first).await {
        Ok(result) if result.is_ok() || addresses.len() == 1 => return result,
        failed_or_slow => failed_or_slow.ok(),
    };
    let attempt = |(turn, address): (u32, SocketAddr)| {
        Box::pin(async move {
            sleep(NEXT_ADDRESS_DELAY * turn).await;
            TcpStream::connect(address).await
        })
    };
    let mut attempts: Vec<std::pin::Pin<Box<dyn Future<Output = _> + Send>>> = Vec::new();
    attempts.extend((0..).zip(addresses[1..].iter().copied()).map(|each| attempt(each) as _));
    attempts.extend(first_result.is_none().then(|| Box::pin(first) as _));
    select_ok(attempts).await.map(|(socket, _)| socket)
}

async fn through(
    proxy: &Intercept,
    endpoint: &Endpoint,
    forwards: bool,
) -> io::Result<(TcpStream, Path)> {
    let host = proxy.uri().host().filter(|_| proxy.uri().scheme_str() == Some("http"));
    let host = host.ok_or_else(|| io::Error::other("the host's proxy is not an http:// one"))?;
    let mut socket = TcpStream::connect(format!("{host}:{}", proxy.uri().port_u16().unwrap_or(80)))
        .await
        .map_err(|error| io::Error::other(format!("the host's proxy is unreachable: {error}")))?;
    if forwards {
        return Ok((socket, Path::Forwarded(proxy.basic_auth().cloned())));
    }
    let login = proxy.basic_auth().and_then(|login| login.to_str().ok());
    let login = login.map(|login| format!("Proxy-Authorization: {login}\r\n")).unwrap_or_default();
    socket
        .write_all(
            format!("CONNECT {endpoint} HTTP/1.1\r\nHost: {endpoint}\r\n{login}\r\n").as_bytes(),
        )
        .await?;
    // Byte by byte, since a server's greeting may follow at once.
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n\r\n") && answer.len() < LONGEST_PROXY_ANSWER {
        answer.push(socket.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    let is_whole = response.parse(&answer).is_ok_and(|parsed| parsed.is_complete());
    match response.code {
        Some(200) if is_whole => Ok((socket, Path::Network)),
        Some(status) if is_whole => {
            Err(io::Error::other(format!("the host's proxy answered {status}")))
        }
        _ => Err(io::Error::other("the host's proxy answered with no HTTP")),
    }
}
