//! Serves a client whose requests the gateway reads.

mod exchange;
mod executor;
mod head;
mod response;
mod tap;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use exchange::Service;
use executor::Executor;
use futures_util::FutureExt;
use head::LARGEST_HEAD;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
pub(crate) use response::refusal;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;
pub(crate) use upstream::Upstream;

use crate::dial::DIAL_TIMEOUT;
use crate::duplex::pump;
use crate::preface::Hello;
use crate::refusal::{Refusal, explain};
use crate::{Duplex, body};

const MOST_STREAMS: u32 = 128;
/// How long to wait for the head of a request, counted from the end of the request before.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) async fn serve_tls(
    service: Arc<Service>,
    stream: impl Duplex,
    hello: &Hello,
    is_version_2: bool,
) -> Result<(), Refusal> {
    let wanted: &[u8] = if is_version_2 { b"h2" } else { b"http/1.1" };
    let link = &service.link;
    let protocol = hello.protocols.iter().any(|offered| offered == wanted).then_some(wanted);
    let config = link.state.authority.server_config(&link.endpoint.host, protocol);
    let config = config.map_err(Refusal::upstream)?;
    let accepted = timeout(DIAL_TIMEOUT, TlsAcceptor::from(config).accept(stream)).await;
    let untrusted = |error| {
        Refusal::upstream(format_args!(
            "the client broke off TLS, and may not trust the sandbox's CA: {error}"
        ))
    };
    let mut stream = accepted.unwrap_or_else(|late| Err(late.into())).map_err(untrusted)?;
    stream.get_mut().1.set_buffer_limit(Some(128 << 10));
    serve(service, stream, is_version_2).await
}

pub(crate) async fn serve(
    service: Arc<Service>,
    stream: impl Duplex,
    is_version_2: bool,
) -> Result<(), Refusal> {
    let tap = service.tap.clone();
    let tapped = InspectReader::new(stream, move |read: &[u8]| tap.note(read));
    let link = service.link.clone();
    let stream = TokioIo::new(Box::new(tapped) as Box<dyn Duplex>);
    let handler = service_fn({
        let service = service.clone();
        move |request| service.clone().handle(request).boxed()
    });
    let served = if is_version_2 {
        let mut builder = http2::Builder::new(Executor(link.clone()));
        builder
            .max_concurrent_streams(MOST_STREAMS)
            .max_header_list_size(LARGEST_HEAD as u32)
            .auto_date_header(false);
        builder.serve_connection(stream, handler).await
    } else {
        service.tap.open();
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(4 * LARGEST_HEAD);
        builder.half_close(true).preserve_header_case(true).auto_date_header(false);
        builder.serve_connection(stream, handler).with_upgrades().await
    };
    match served {
        Err(error) if error.is_parse() => {
            Err(link.refuse("gateway.protocol", format!("its request is malformed: {error}")).await)
        }
        Err(error) => Err(Refusal::upstream(explain(&error))),
        Ok(()) => {
            let Some(response::Upgrade { client, server, scrubber }) = service.take_upgrade()
            else {
                return Ok(());
            };
            let (client, server) = tokio::try_join!(client, server).map_err(Refusal::upstream)?;
            let [(from_client, mut to_client), (from_server, mut to_server)] =
                [client, server].map(|it| tokio::io::split(TokioIo::new(it)));
            let up = pump(from_client, &mut to_server, Vec::with_capacity(4096));
            tokio::try_join!(up, body::pump_scrubbed(from_server, &mut to_client, scrubber))
                .map(drop)
        }
    }
}
