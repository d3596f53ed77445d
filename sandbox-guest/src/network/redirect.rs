//! Brings a connection to an address, which no interface here has, to our own listener instead.
//!
//! In a network namespace this is a convenience and no guard: a call that is left alone finds only loopback.

use super::sockets::{Address, read_address};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cofferdam_wire::NAME_SERVER;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, getxattr};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use crate::monitor::read_small;
use crate::seccomp::caller::Caller;
use crate::sys::seccomp::{Answer, Call, Listener};
use crate::sys::{exempt, signals};

/// A connection that has not arrived by now was lost to a full queue.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(30);
/// A `connect` that must not block is cut off after this long, if a command makes it block after all.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(20);

pub(crate) struct Redirects {
    named: Vec<(RangeInclusive<IpAddr>, u16)>,
    /// The addresses of names that were looked up, where we do not listen on those themselves. Port 0
    /// stands for all.
    looked_up: BTreeSet<SocketAddr>,
    listener: SocketAddr,
    /// The connections that are on their way, by the client's own address.
    expected: BTreeMap<SocketAddr, Expected>,
}

struct Expected {
    to: SocketAddr,
    since: Instant,
    /// While we hold the client's socket, no other process on the host can come from its address.
    _client: OwnedFd,
}

impl Redirects {
    pub(super) fn new(named: Vec<(RangeInclusive<IpAddr>, u16)>, listener: SocketAddr) -> Self {
        Self { named, looked_up: BTreeSet::new(), listener, expected: BTreeMap::new() }
    }

    pub(crate) fn listener(&self) -> SocketAddr {
        self.listener
    }

    pub(super) fn replace_named(&mut self, named: Vec<(RangeInclusive<IpAddr>, u16)>) {
        self.named = named;
    }

    pub(super) fn add(&mut self, address: SocketAddr) {
        self.looked_up.insert(address);
    }

    pub(crate) fn is_for_the_gateway(&self, to: SocketAddr) -> bool {
        let is_named =
            self.named.iter().any(|(range, port)| *port == to.port() && range.contains(&to.ip()));
        let is_local = to.ip().is_loopback() || to.ip().is_unspecified();
        let is_looked_up =
            [to, SocketAddr::new(to.ip(), 0)].iter().any(|it| self.looked_up.contains(it));
        is_named || !is_local || is_looked_up
    }

    /// Notes where a socket that has just been connected to our listener meant to go.
    pub(crate) fn expect(&mut self, client: OwnedFd, to: SocketAddr) -> Result<(), Errno> {
        self.expected.retain(|_, expected| expected.since.elapsed() < ARRIVAL_TIMEOUT);
        let from = exempt::local_address(&client)?;
        let from = SocketAddr::new(from.ip().to_canonical(), from.port());
        self.expected.insert(from, Expected { to, since: Instant::now(), _client: client });
        Ok(())
    }

    /// Where a client meant to go. One that we have not connected ourselves goes nowhere.
    pub(super) fn take(&mut self, client: SocketAddr) -> Option<SocketAddr> {
        self.expected.remove(&client).map(|expected| expected.to)
    }

    pub(super) fn redirect(&mut self, call: &Call, listener: &Listener) -> Answer {
        let mut attempt = || {
            let address = read_address(call.thread, call.arguments[1], call.arguments[2]);
            let Ok(Address::Inet(dialled)) = address else { return None };
            let to = SocketAddr::new(dialled.ip().to_canonical(), dialled.port());
            let socket = self.is_for_the_gateway(to).then(|| {
                Caller::new(call.thread)
                    .borrow(call.arguments[0] as i32)
                    .or_else(|| substitute(call, listener))
            })??;
            if sockopt::socket_type(&socket) != Ok(SocketType::STREAM) {
                return None;
            }
            let ours = match dialled {
                SocketAddr::V4(_) => IpAddr::V4(NAME_SERVER),
                SocketAddr::V6(_) => {
                    sockopt::set_ipv6_v6only(&socket, false).ok();
                    NAME_SERVER.to_ipv6_mapped().into()
                }
            };
            let ours = Address::Inet((ours, self.listener.port()).into()).encode();
            Some(match connect_at_once(&socket, &ours) {
                Ok(()) | Err(Errno::INPROGRESS) => self.expect(socket, to),
                Err(error) => Err(error),
            })
        };
        attempt().map_or(Answer::Continue, Answer::Return)
    }
}

/// Docker's filter forbids borrowing a socket, so the caller gets a new one, without its options.
fn substitute(call: &Call, listener: &Listener) -> Option<OwnedFd> {
    let descriptor = call.arguments[0] as u32;
    let mut protocol = [0; 8];
    let length = getxattr(
        format!("/proc/{}/fd/{descriptor}", call.thread),
        "system.sockprotoname",
        &mut protocol,
    )
    .ok()?;
    let family = match &protocol[..length] {
        b"TCP\0" => AddressFamily::INET,
        b"TCPv6\0" => AddressFamily::INET6,
        _ => return None,
    };
    let details = read_small(&format!("/proc/{}/fdinfo/{descriptor}", call.thread))?;
    let flags = OFlags::from_bits_retain(
        u32::from_str_radix(details.split_once("flags:")?.1.split_whitespace().next()?, 8).ok()?,
    );
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None).ok()?;
    fcntl_setfl(&socket, flags & OFlags::NONBLOCK)
        .and(sockopt::set_tcp_nodelay(&socket, true))
        .ok()?;
    listener
        .replace(call, descriptor, &socket, flags.contains(OFlags::CLOEXEC))
        .ok()
        .map(|()| socket)
}

/// Connects a command's socket without blocking, since we may be the one to accept.
pub(crate) fn connect_at_once(socket: &OwnedFd, address: &[u8]) -> Result<(), Errno> {
    let flags = fcntl_getfl(socket)?;
    fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
    // The command shares that flag, and could clear it again.
    let connected = signals::interrupt_after(CONNECT_TIMEOUT, || exempt::connect(socket, address));
    fcntl_setfl(socket, flags)?;
    connected
}
