//! The limits on connections, rate and bytes sent.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use cofferdam_runtime::ByteSize;
use cofferdam_runtime::network::TrafficLimits;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) const RATE_RULE: &str = "network.rate";
/// This many connections beyond the limit are told why they are refused. Further ones are reset.
const MOST_EXPLAINED_REFUSALS: usize = 64;
/// Connections leave this many descriptors for the refusals, and for all else that we and the guest do.
const SPARE_DESCRIPTORS: u64 = 192;

/// A limit's key in the policy, and the reason to give.
pub(crate) type Breach = (&'static str, String);

pub(crate) struct Meter {
    connections: u32,
    /// Whether the host's limit on open files, and not the policy, sets that number.
    is_short_of_descriptors: bool,
    connection_permits: Arc<Semaphore>,
    refusal_permits: Arc<Semaphore>,
    rate: u32,
    /// How many requests may go now, and since when.
    bucket: Mutex<(f64, Instant)>,
    most_sent: ByteSize,
    sent: AtomicU64,
}

/// A connection holds this for as long as it is open.
pub(crate) struct ConnectionPermit {
    _held: OwnedSemaphorePermit,
    pub(crate) breach: Option<Breach>,
}

impl Meter {
    pub(crate) fn new(limits: &TrafficLimits) -> Self {
        let of_policy = limits.connections.unwrap_or(1024);
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = descriptors.saturating_sub(SPARE_DESCRIPTORS).max(descriptors / 2);
        let connections = u64::from(of_policy).min(room) as u32;
        let rate = limits.rate.unwrap_or(50_000);
        Self {
            connections,
            is_short_of_descriptors: connections < of_policy,
            connection_permits: Arc::new(Semaphore::new(connections as usize)),
            refusal_permits: Arc::new(Semaphore::new(MOST_EXPLAINED_REFUSALS)),
            rate,
            bucket: Mutex::new((rate.into(), Instant::now())),
            most_sent: limits.sent.unwrap_or(ByteSize::gib(10)),
            sent: AtomicU64::new(0),
        }
    }

    pub(crate) fn admit_connection(&self) -> Option<ConnectionPermit> {
        if let Ok(held) = self.connection_permits.clone().try_acquire_owned() {
            return Some(ConnectionPermit { _held: held, breach: self.charge().err() });
        }
        let mut reason = format!("{} connections are open already", self.connections);
        if self.is_short_of_descriptors {
            reason += ", and the host's limit on open files (ulimit -n) has room for no more";
        }
        let breach = Some(("network.connections", reason));
        Some(ConnectionPermit {
            _held: self.refusal_permits.clone().try_acquire_owned().ok()?,
            breach,
        })
    }

    /// Counts one request.
    pub(crate) fn charge(&self) -> Result<(), Breach> {
        if self.sent.load(Relaxed) >= self.most_sent.as_u64() {
            return Err(self.spent());
        }
        let (tokens, since) = &mut *self.bucket.lock();
        let now = Instant::now();
        let rate = f64::from(self.rate);
        *tokens = rate.min(*tokens + rate * (now - std::mem::replace(since, now)).as_secs_f64());
        if *tokens < 1.0 {
            return Err((RATE_RULE, format!("the limit is {rate} requests in a second")));
        }
        *tokens -= 1.0;
        Ok(())
    }

    pub(crate) fn spent(&self) -> Breach {
        ("network.sent", format!("the sandbox has sent all of its {}", self.most_sent))
    }
}

/// One client connection's traffic with its server.
#[derive(Default)]
pub(crate) struct ByteCounts {
    pub(crate) sent: AtomicU64,
    pub(crate) received: AtomicU64,
    /// Whether the limit on bytes sent has stopped it.
    pub(crate) is_cut_off: AtomicBool,
}

/// A connection to a server.
pub(crate) struct Metered {
    pub(crate) socket: TcpStream,
    pub(crate) meter: Arc<Meter>,
    pub(crate) counts: Arc<ByteCounts>,
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        self.counts.received.fetch_add((buffer.filled().len() - before) as u64, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        // Reserved first, so that connections side by side cannot overshoot together.
        let wanted = data.len() as u64;
        let most = self.meter.most_sent.as_u64();
        let reserve = |sent: u64| (sent < most).then(|| most.min(sent + wanted));
        let Ok(before) = self.meter.sent.fetch_update(Relaxed, Relaxed, reserve) else {
            self.counts.is_cut_off.store(true, Relaxed);
            return Poll::Ready(Err(io::Error::other(self.meter.spent().1)));
        };
        let reserved = wanted.min(most - before);
        let result = Pin::new(&mut self.socket).poll_write(context, &data[..reserved as usize]);
        let written = if let Poll::Ready(Ok(count)) = result { count as u64 } else { 0 };
        self.meter.sent.fetch_sub(reserved - written, Relaxed);
        self.counts.sent.fetch_add(written, Relaxed);
        result
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
