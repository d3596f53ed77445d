//! Brings a connection to an address, which no interface here has, to our own listener instead.
//!
//! This is a convenience and no guard: a call that is left alone finds only loopback.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use cofferdam_wire::NAME_SERVER;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, getxattr};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, getsockname, socket_with, sockopt};

use crate::monitor::read_small;
use crate::seccomp::caller::{Caller, read_memory};
use crate::sys::exempt;
use crate::sys::seccomp::{Answer, Call, Listener};

pub(super) struct Redirects {
    named: Vec<(RangeInclusive<IpAddr>, u16)>,
    /// Where each client meant to go, by its own port.
    intended: BTreeMap<u16, SocketAddr>,
}

impl Redirects {
    pub(super) fn new(named: Vec<(RangeInclusive<IpAddr>, u16)>) -> Self {
        Self { named, intended: BTreeMap::new() }
    }

    pub(super) fn take(&mut self, client_port: u16) -> Option<SocketAddr> {
        self.intended.remove(&client_port)
    }

    pub(super) fn redirect(&mut self, call: &Call, listener: &Listener, our_port: u16) -> Answer {
        let mut attempt = || {
            let dialled = destination(call)?;
            let to = SocketAddr::new(dialled.ip().to_canonical(), dialled.port());
            let is_named = self
                .named
                .iter()
                .any(|(range, port)| *port == to.port() && range.contains(&to.ip()));
            let is_local = to.ip().is_loopback() || to.ip().is_unspecified();
            let socket = (is_named || !is_local).then(|| {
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
            Some(
                connect(&socket, (ours, our_port).into())
                    .map(|port| _ = self.intended.insert(port, to)),
            )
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

/// Returns the socket's own port. We must not block, since we are the one to accept.
fn connect(socket: &OwnedFd, to: SocketAddr) -> Result<u16, Errno> {
    let flags = fcntl_getfl(socket)?;
    fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
    let connected = exempt::connect(socket, to);
    fcntl_setfl(socket, flags)?;
    match connected {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(SocketAddr::try_from(getsockname(socket)?)?.port()),
        Err(error) => Err(error),
    }
}

fn destination(call: &Call) -> Option<SocketAddr> {
    let mut bytes = [0; 24];
    let length = bytes.len().min(call.arguments[2] as u32 as usize);
    read_memory(call.thread, call.arguments[1], &mut bytes[..length]).ok()?;
    let address = match (u16::from_ne_bytes(*bytes.first_chunk()?).into(), length) {
        (libc::AF_INET, 16..) => IpAddr::from(*bytes[4..].first_chunk::<4>()?),
        (libc::AF_INET6, 24) => IpAddr::from(*bytes[8..].first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes([bytes[2], bytes[3]])))
}
