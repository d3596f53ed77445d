//! One client connection: decided, then passed through, inspected or refused, and recorded.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cofferdam_runtime::backend::Approved;
use cofferdam_runtime::network::{Endpoint, Host, HttpRequest, UNLISTED_HOST};
use cofferdam_runtime::{Action, Outcome};
use serde_json::json;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::dial::{DIAL_TIMEOUT, Dialled};
use crate::duplex::pump;
use crate::http::{self, Service, Upstream};
use crate::link::Link;
use crate::meter::{ConnectionPermit, Metered};
use crate::preface::{Preface, classify, replayed, sniff};
use crate::refusal::Refusal;
use crate::state::GatewayState;
use crate::{Client, Duplex, git};

/// How long a refused client has to show that it could read an explanation.
const SNIFF_TIMEOUT: Duration = Duration::from_secs(2);
/// A fatal TLS alert: access denied.
const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
/// How many of a client's first messages may turn out to start TLS, as in STARTTLS.
const MOST_MESSAGES_BEFORE_TLS: usize = 8;

type Stream = Box<dyn Duplex>;

pub(crate) async fn serve(
    state: Arc<GatewayState>,
    to: SocketAddr,
    stream: Stream,
    client: Box<dyn Client>,
    mut connection_permit: ConnectionPermit,
) {
    let host = state.names.host_at(to.ip());
    let answer = tokio::select! {
        biased;
        answer = ask_if_unlisted(&state, state.endpoint(host.clone(), to.port()), &*client) => answer,
        () = client.gone() => return,
        () = state.stop.cancelled() => return,
    };
    let endpoint = state.endpoint(host, to.port());
    let link = Link::new(state, endpoint, client);
    let began = Instant::now();
    let mut permit = None;
    let work = async {
        let remotes = link.state.remotes_at(&link.endpoint.host);
        let admitted = match (connection_permit.breach.take(), remotes) {
            (Some((rule, reason)), _) => Err(link.refuse(rule, reason).await),
            // The rules on git decide on each fetch and push.
            (None, Some(remotes)) => return git::serve(&link, remotes, stream).await,
            (None, None) => match answer {
                Ok(approved) => {
                    link.admit(&Action::Connect(link.endpoint.clone()), approved.as_ref()).await
                }
                Err(refusal) => Err(refusal),
            },
        };
        match admitted {
            Ok((granted, approved)) => {
                permit = Some(granted);
                link.rest_on(Action::Connect(link.endpoint.clone()));
                forward(&link, stream, approved).await
            }
            Err(refusal) => explain(&link, stream, refusal).await,
        }
    };
    let result = tokio::select! {
        // This comes first, so that it watches for a new policy before the old one is asked.
        biased;
        refusal = link.outlawed() => Err(refusal),
        result = Box::pin(work) => result,
        () = link.client.gone() => Ok(()),
        () = link.stop.cancelled() => Err(Refusal::upstream("the gateway ended it")),
    };
    link.stop.cancel();
    if link.counts.is_cut_off.load(Relaxed) {
        let (rule, reason) = link.state.meter.spent();
        link.refuse(rule, reason).await;
    }
    if let Some(permit) = permit {
        let details = json!({
            "address": *link.address.lock(),
            "sent": link.counts.sent.load(Relaxed),
            "received": link.counts.received.load(Relaxed),
            "duration_ms": began.elapsed().as_millis() as u64,
            "error": result.as_ref().err().map(|refusal| &refusal.message),
        });
        let outcome = if result.is_ok() { Outcome::Success } else { Outcome::Failure };
        // The connection is over, so a failed record can no longer stop it.
        link.state.traffic.finish(permit, outcome, details).await.ok();
    }
    link.state.stop.run_until_cancelled(link.client.close()).await;
}

/// The answer may change the rules, and with them how the connection is served. So this comes before all else.
async fn ask_if_unlisted(
    state: &GatewayState,
    endpoint: Endpoint,
    client: &dyn Client,
) -> Result<Option<Approved>, Refusal> {
    let is_for_git = state.remotes_at(&endpoint.host).is_some();
    let action = Action::Connect(endpoint);
    if is_for_git || state.traffic.gate().decide(&action).rule() != UNLISTED_HOST {
        return Ok(None);
    }
    client.set_waiting(true);
    let admitted = state.traffic.admit(&action, None).await;
    client.set_waiting(false);
    let (permit, approved) = admitted?;
    permit.finish(Outcome::Success).await?;
    Ok(approved)
}

async fn forward(
    link: &Arc<Link>,
    mut stream: Stream,
    approved: Option<Approved>,
) -> Result<(), Refusal> {
    let is_inspected = link.is_inspected();
    let is_web = [80, 443].contains(&link.endpoint.port);
    let mut seen = Vec::with_capacity(2048);
    let mut dialled = None;
    let mut was_greeted = false;
    // On any other port, the server may be the one to speak first.
    if !is_web {
        match link.dial(false).await {
            Err(refusal) if !is_inspected => return explain(link, stream, refusal).await,
            result => dialled = Some(result),
        }
    }
    let preface = if let Some(Ok(Dialled { stream: server, .. })) = &mut dialled {
        let (mut from_client, mut to_client) = io::split(&mut stream);
        let (preface, greeted) =
            sniff_beside_greeting(sniff(&mut from_client, &mut seen), server, &mut to_client)
                .await?;
        was_greeted = greeted;
        preface
    } else {
        let stalled = |_| Refusal::upstream("the client sent nothing for 30 seconds");
        timeout(DIAL_TIMEOUT, sniff(&mut stream, &mut seen))
            .await
            .map_err(stalled)?
            .map_err(Refusal::upstream)?
    };
    if seen.is_empty() && (is_web || is_inspected) {
        return stream.shutdown().await.map_err(Refusal::upstream);
    }
    let mut stream = replayed(seen, stream);
    let is_opened = is_inspected || link.state.leases.go_to(&link.endpoint);
    let service = |upstream| {
        Service::new(link.clone(), Ok(upstream), approved.clone().filter(|_| !is_inspected))
    };
    if let Err(refusal) = check_hello(link, &preface, is_opened).await {
        // The client is refused whether or not it gets the alert.
        stream.write_all(&ACCESS_DENIED).await.and(stream.shutdown().await).ok();
        return Err(refusal);
    }
    match preface {
        Preface::Tls(hello) if is_opened && !was_greeted => {
            let upstream = Upstream::secure(link.clone(), dialled, &hello).await;
            let is_version_2 = upstream.is_version_2();
            return http::serve_tls(service(upstream), stream, &hello, is_version_2).await;
        }
        Preface::Http { is_version_2 } if !was_greeted => {
            return http::serve(
                service(Upstream::plain(link.clone(), dialled, is_version_2)),
                stream,
                is_version_2,
            )
            .await;
        }
        // What might be a request to some server must not pass unread.
        Preface::Unknown if (is_web || is_inspected) && !was_greeted => {
            return http::serve(
                service(Upstream::plain(link.clone(), dialled, false)),
                stream,
                false,
            )
            .await;
        }
        Preface::Tls(_) | Preface::Http { .. } if is_inspected => {
            return Err(link.refuse("gateway.protocol", "its server spoke out of turn").await);
        }
        _ if is_inspected => {
            let tunnel = Action::Request(HttpRequest::new("CONNECT", link.endpoint.clone(), ""));
            link.admit(&tunnel, None).await?.0.finish(Outcome::Success).await?;
            link.rest_on(tunnel);
        }
        _ => {}
    }
    let dialled = match dialled {
        Some(dialled) => dialled,
        None => link.dial(false).await,
    };
    match dialled {
        Ok(Dialled { stream: server, .. }) => relay(link, stream, server).await,
        Err(refusal) => explain(link, Box::new(stream), refusal).await,
    }
}

/// Passes on what the server says unasked, until the client's protocol is clear. Returns whether
/// there was any. An HTTP/2 server's settings wait, since we may be the one to answer them.
async fn sniff_beside_greeting(
    sniffing: impl Future<Output = io::Result<Preface>>,
    server: &mut Metered,
    client: &mut (impl io::AsyncWrite + Unpin),
) -> Result<(Preface, bool), Refusal> {
    tokio::pin!(sniffing);
    let mut buffer = Vec::new();
    let mut was_greeted = false;
    let mut listens = true;
    loop {
        let mut start = [0; 9];
        let length = tokio::select! {
            biased;
            preface = &mut sniffing => return Ok((preface.map_err(Refusal::upstream)?, was_greeted)),
            length = server.socket.peek(&mut start), if listens => length.map_err(Refusal::upstream)?,
        };
        if !was_greeted && matches!(start[..length], [0, _, _, 4, 0, 0, 0, 0, 0]) {
            listens = false;
            continue;
        }
        buffer.resize(64 << 10, 0);
        let passed = match server.read(&mut buffer).await.map_err(Refusal::upstream)? {
            0 => client.shutdown().await.map(|()| listens = false),
            count => client.write_all(&buffer[..count]).await,
        };
        was_greeted = true;
        passed.map_err(Refusal::upstream)?;
    }
}

/// An address that is only passed through has no name to differ from.
async fn check_hello(link: &Link, preface: &Preface, is_opened: bool) -> Result<(), Refusal> {
    let is_named = is_opened || matches!(link.endpoint.host, Host::Name(_));
    match preface {
        Preface::BadTls(cause) => Err(link
            .refuse("gateway.protocol", format!("its ClientHello is malformed: {cause}"))
            .await),
        Preface::Tls(hello) => match &hello.name {
            Some(name) if is_named && name.parse().ok().as_ref() != Some(&link.endpoint.host) => {
                Err(link
                    .refuse("gateway.server-name", format!("its TLS server name is {name}"))
                    .await)
            }
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}

async fn relay(link: &Link, client: impl Duplex, server: Metered) -> Result<(), Refusal> {
    let (mut from_client, mut to_client) = io::split(client);
    let (from_server, mut to_server) = io::split(server);
    let up = async {
        let mut buffer = Vec::with_capacity(16 << 10);
        for _ in 0..MOST_MESSAGES_BEFORE_TLS {
            if from_client.read_buf(&mut buffer).await.map_err(Refusal::upstream)? == 0 {
                break;
            }
            if let Some(hello @ Preface::Tls(_)) = classify(&buffer) {
                check_hello(link, &hello, false).await?;
            }
            to_server.write_all(&buffer).await.map_err(Refusal::upstream)?;
            buffer.clear();
        }
        pump(from_client, &mut to_server, buffer).await
    };
    tokio::try_join!(up, pump(from_server, &mut to_client, Vec::with_capacity(4096))).map(drop)
}

/// Tells an HTTP client why it is refused. Any other is reset.
async fn explain(link: &Arc<Link>, mut stream: Stream, refusal: Refusal) -> Result<(), Refusal> {
    let mut seen = Vec::with_capacity(2048);
    let preface = timeout(SNIFF_TIMEOUT, sniff(&mut stream, &mut seen)).await;
    let stream = replayed(seen, stream);
    let service = Service::new(link.clone(), Err(refusal.clone()), None);
    let told = async {
        match preface {
            Ok(Ok(Preface::Tls(hello))) => {
                http::serve_tls(service, stream, &hello, hello.protocols == [b"h2"]).await
            }
            Ok(Ok(Preface::Http { is_version_2 })) => {
                http::serve(service, stream, is_version_2).await
            }
            _ => Ok(()),
        }
    };
    // The client is refused whether or not it reads why.
    timeout(DIAL_TIMEOUT, told).await.ok();
    Err(refusal)
}
