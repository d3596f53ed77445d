//! The sandbox's end of the gateway. It only carries bytes: the host decides everything.

mod connection;
mod redirect;
pub(crate) mod sockets;
mod waiting;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use cofferdam_wire::{CONTROL, Event, Fault, NAME_SERVER, Request};
use connection::Connection;
pub(crate) use redirect::{Redirects, connect_at_once};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::ioctl_fionbio;
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use sockets::Sockets;
use waiting::Waiting;

use crate::channel::Outbox;
use crate::command::Commands;
use crate::error::{Context, Result, failure};
use crate::landlock_tier::writable::Writable;
use crate::sys::exempt;
use crate::sys::seccomp::{Answer, Call, Listener};

/// What `epoll` reports: a stream's number, this for datagrams, or this plus one plus a listener's index.
const NAMES: u64 = 1 << 32;
const LARGEST_QUERY: usize = 512;
/// Connections leave this many descriptors for commands, and for measuring the disk.
const SPARE_DESCRIPTORS: u64 = 48;

pub(crate) struct Network {
    epoll: OwnedFd,
    names: Option<UdpSocket>,
    /// This is set if no namespace confines commands. It takes the place of `names`, and of all listeners but the first.
    sockets: Option<Sockets>,
    /// The first takes the redirected connections.
    listeners: Vec<(SocketAddr, TcpListener)>,
    /// This is set if there is a gateway.
    redirects: Option<Redirects>,
    /// Announced, and not yet taken by the host.
    offered: BTreeMap<u64, TcpStream>,
    last_id: u64,
    connections: BTreeMap<u32, Connection>,
    waiting: BTreeMap<u32, Waiting>,
}

impl Network {
    /// `gateway` has the addresses that rules name. Without it, only the host's connections are served.
    /// `writable` is given if we are to confine the sockets of commands ourselves.
    pub(crate) fn new(
        gateway: Option<Vec<(RangeInclusive<IpAddr>, u16)>>,
        writable: Option<Writable>,
        shares_loopback: bool,
    ) -> Result<Self> {
        let sockets =
            writable.map(|writable| Sockets::new(writable, gateway.is_some(), shares_loopback));
        let mut network = Self {
            epoll: epoll::create(CreateFlags::CLOEXEC).bare()?,
            names: None,
            sockets: sockets.transpose().bare()?,
            listeners: Vec::new(),
            redirects: None,
            offered: BTreeMap::new(),
            last_id: 0,
            connections: BTreeMap::new(),
            waiting: BTreeMap::new(),
        };
        let key = EventData::new_u64(NAMES);
        if let Some(sockets) = &network.sockets {
            epoll::add(&network.epoll, sockets, key, EventFlags::IN).bare()?;
        } else if gateway.is_some() {
            let names = UdpSocket::bind((NAME_SERVER, 53)).cannot("listen for DNS on port 53")?;
            names.set_nonblocking(true).bare()?;
            epoll::add(&network.epoll, &names, key, EventFlags::IN).bare()?;
            network.names = Some(names);
        }
        if let Some(named) = gateway {
            network.listen((NAME_SERVER, 0).into()).cannot("listen on loopback")?;
            network.redirects = Some(Redirects::new(named, network.listeners[0].0));
        }
        Ok(network)
    }

    pub(crate) fn dial(&mut self, stream: u32, port: u16, outbox: &mut Outbox) -> Result<()> {
        let mut attempt = |address: IpAddr| {
            let to = SocketAddr::new(address, port);
            let real = self.sockets.as_mut().map_or(Ok(to), |sockets| sockets.real_address_of(to));
            Connection::dial(real?, self.sockets.as_ref().and_then(Sockets::key))
        };
        // A server on `localhost` may have taken either family.
        let connection = attempt(Ipv4Addr::LOCALHOST.into())
            .or_else(|error| attempt(Ipv6Addr::LOCALHOST.into()).or(Err(error)));
        self.connections.insert(stream, connection.bare()?);
        self.settle(stream, outbox);
        Ok(())
    }

    fn listen(&mut self, address: SocketAddr) -> rustix::io::Result<()> {
        if self.listeners.iter().all(|(known, _)| *known != address) {
            let listener = exempt::socket(libc::AF_INET, libc::SOCK_STREAM)?;
            sockopt::set_socket_reuseaddr(&listener, true)?;
            ioctl_fionbio(&listener, true)?;
            exempt::bind(&listener, &sockets::Address::Inet(address).encode())?;
            exempt::listen(&listener, 4096)?;
            let key = EventData::new_u64(NAMES + 1 + self.listeners.len() as u64);
            epoll::add(&self.epoll, &listener, key, EventFlags::IN)?;
            self.listeners.push((exempt::local_address(&listener)?, listener.into()));
        }
        Ok(())
    }

    pub(crate) fn redirect(&mut self, call: &Call, listener: &Listener) -> Answer {
        let redirects = self.redirects.as_mut();
        redirects.map_or(Answer::Continue, |redirects| redirects.redirect(call, listener))
    }

    pub(crate) fn handles(&self, call: &Call) -> bool {
        self.sockets.is_some() && Sockets::handles(call)
    }

    pub(crate) fn serve_socket_call(&mut self, call: Call, listener: &Listener, buffer: &mut [u8]) {
        if let Some(sockets) = &mut self.sockets {
            sockets.serve(call, listener, self.redirects.as_mut(), buffer);
        }
    }

    /// Goes on with the socket calls that have blocked, and passes on the DNS queries of commands.
    pub(crate) fn review_sockets(
        &mut self,
        listener: &Listener,
        outbox: &mut Outbox,
        buffer: &mut [u8],
    ) {
        let Some(sockets) = &mut self.sockets else { return };
        sockets.retry(listener, buffer);
        for (client, packet) in sockets.take_queries() {
            // A client whose query is dropped asks again.
            if self.redirects.is_some() && packet.len() <= LARGEST_QUERY && outbox.has_room() {
                outbox.event(CONTROL, &Event::Query { client, packet });
            }
        }
    }

    pub(crate) fn is_for_us(&self, stream: u32, request: &Request) -> bool {
        matches!(request, Request::Answer { .. } | Request::Accept(_) | Request::Addresses(_))
            || self.connections.contains_key(&stream)
    }

    pub(crate) fn handle(
        &mut self,
        stream: u32,
        request: Request,
        commands: &Commands,
        outbox: &mut Outbox,
    ) -> Result<()> {
        match (request, self.connections.get_mut(&stream)) {
            (Request::Answer { client, packet, listen }, _) => {
                for (address, ports) in listen.iter() {
                    for &port in ports.iter() {
                        self.open_port((*address, port).into());
                    }
                }
                if let Some(sockets) = &mut self.sockets {
                    sockets.deliver_answer(client, &packet);
                } else if let Some(names) = &self.names {
                    // A client that gets no answer asks again.
                    names.send_to(&packet, client).ok();
                }
            }
            (Request::Addresses(named), _) => {
                if let Some(redirects) = &mut self.redirects {
                    redirects.replace_named(named);
                }
                outbox.event(stream, &Event::Done);
            }
            (Request::Accept(id), _) => match self.offered.remove(&id) {
                Some(socket) => _ = self.connections.insert(stream, Connection::new(socket)),
                None => outbox.event(stream, &gone()),
            },
            (Request::Credit(credit), Some(connection)) => connection.refund(credit)?,
            (Request::EndOfInput, Some(connection)) => connection.end_input(),
            (Request::Close, Some(connection)) => connection.close(),
            (Request::Cancel, _) => {
                if let Some(connection) = self.connections.remove(&stream) {
                    connection.reset();
                }
            }
            (Request::Waiting(true), Some(connection)) => {
                self.waiting.insert(stream, Waiting::begin(connection.socket(), commands));
            }
            (Request::Waiting(false), _) => _ = self.waiting.remove(&stream),
            _ => {}
        }
        self.settle(stream, outbox);
        Ok(())
    }

    /// Brings the connections to the address of a name that was looked up to the gateway.
    fn open_port(&mut self, address: SocketAddr) {
        match &mut self.redirects {
            Some(redirects) if self.sockets.is_some() || address.port() == 0 => {
                redirects.add(address)
            }
            // A server inside may have this port on every address, and then keeps it.
            _ => _ = self.listen(address),
        }
    }

    pub(crate) fn deliver(&mut self, stream: u32, data: &[u8], outbox: &mut Outbox) -> Result<()> {
        let Some(connection) = self.connections.get_mut(&stream) else { return Ok(()) };
        connection.deliver(stream, data, outbox)?;
        self.settle(stream, outbox);
        Ok(())
    }

    /// Moves what can be moved without blocking.
    pub(crate) fn pump(&mut self, outbox: &mut Outbox, buffer: &mut [u8]) {
        let mut space = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()));
        // Each socket gets one read even if the channel fills up, since `epoll` always reports them
        // in one order.
        let share = (4 * buffer.len() / ready.as_ref().map_or(1, |(ready, _)| ready.len().max(4)))
            .min(buffer.len());
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            match { event.data }.u64() {
                NAMES => match &mut self.sockets {
                    Some(sockets) => sockets.pump(buffer),
                    None => self.forward_query(outbox),
                },
                key @ ..NAMES => {
                    if let Some(connection) = self.connections.get_mut(&(key as u32)) {
                        connection.read(key as u32, outbox, &mut buffer[..share]);
                    }
                    self.settle(key as u32, outbox);
                }
                key => self.accept((key - NAMES - 1) as usize, outbox),
            }
        }
    }

    fn forward_query(&self, outbox: &mut Outbox) {
        let mut packet = vec![0; LARGEST_QUERY];
        if let Some(Ok((length, client))) =
            self.names.as_ref().map(|names| names.recv_from(&mut packet))
        {
            packet.truncate(length);
            outbox.event(CONTROL, &Event::Query { client, packet });
        }
    }

    fn accept(&mut self, index: usize, outbox: &mut Outbox) {
        let (address, listener) = &self.listeners[index];
        let Ok((socket, client)) = listener.accept() else { return };
        let to = match &mut self.redirects {
            Some(redirects) if index == 0 => redirects.take(client),
            _ => Some(*address),
        };
        let for_commands = self.sockets.as_ref().map_or(0, Sockets::descriptors);
        let held = self.listeners.len() + self.offered.len() + self.connections.len();
        if !has_descriptors_for(held + for_commands) {
            return;
        }
        if let (Some(to), Ok(()), Ok(())) =
            (to, socket.set_nonblocking(true), socket.set_nodelay(true))
        {
            self.last_id += 1;
            self.offered.insert(self.last_id, socket);
            outbox.event(CONTROL, &Event::Connection { id: self.last_id, to });
        }
    }

    /// Writes what is queued, and then ends the connection or waits for what it needs next.
    fn settle(&mut self, stream: u32, outbox: &mut Outbox) {
        let Some(connection) = self.connections.get_mut(&stream) else { return };
        connection.flush(stream, outbox);
        match connection.outcome() {
            None => return connection.register(&self.epoll, stream),
            Some(true) => outbox.event(stream, &Event::Done),
            Some(false) => outbox.event(stream, &gone()),
        }
        self.connections.remove(&stream);
    }

    pub(crate) fn next_review(&self) -> Option<Instant> {
        let retry = self.sockets.as_ref().and_then(Sockets::next_retry);
        self.waiting.values().map(Waiting::next_check).chain(retry).min()
    }

    /// Stops the clocks of commands that wait for a person, and withdraws what nobody waits for.
    pub(crate) fn review(&mut self, commands: &mut Commands, outbox: &mut Outbox) {
        self.waiting.retain(|stream, waiting| {
            let Some(connection) = self.connections.get(stream) else { return false };
            let goes_on = waiting.review(connection.socket(), commands);
            if !goes_on {
                self.connections.remove(stream);
                outbox.event(*stream, &gone());
            }
            goes_on
        });
    }
}

/// Whether the network may hold one more descriptor than this many.
pub(crate) fn has_descriptors_for(held: usize) -> bool {
    held as u64 + SPARE_DESCRIPTORS < getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

fn gone() -> Event {
    Event::Failed(failure(Fault::Errno(libc::ECONNRESET), "the client has gone"))
}

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
