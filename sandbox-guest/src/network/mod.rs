//! The sandbox's end of the gateway. It only carries bytes: the host decides everything.

mod connection;
mod redirect;
mod waiting;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use cofferdam_wire::{CONTROL, Event, Fault, NAME_SERVER, Request};
use connection::Connection;
use redirect::Redirects;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::process::{Resource, getrlimit};
use waiting::Waiting;

use crate::channel::Outbox;
use crate::command::Commands;
use crate::error::{Context, Result, failure};
use crate::sys::seccomp::{Answer, Call, Listener};

/// What `epoll` reports: a stream's number, this for DNS, or this plus one plus a listener's index.
const NAMES: u64 = 1 << 32;
const LARGEST_QUERY: usize = 512;
/// Connections leave this many descriptors for commands, and for measuring the disk.
const SPARE_DESCRIPTORS: u64 = 48;

pub(crate) struct Network {
    epoll: OwnedFd,
    names: Option<UdpSocket>,
    /// The first takes the redirected connections.
    listeners: Vec<(SocketAddr, TcpListener)>,
    redirects: Redirects,
    /// Announced, and not yet taken by the host.
    offered: BTreeMap<u64, TcpStream>,
    last_id: u64,
    connections: BTreeMap<u32, Connection>,
    waiting: BTreeMap<u32, Waiting>,
}

impl Network {
    /// This network serves only the connections that the host makes.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC).bare()?,
            names: None,
            listeners: Vec::new(),
            redirects: Redirects::new(Vec::new()),
            offered: BTreeMap::new(),
            last_id: 0,
            connections: BTreeMap::new(),
            waiting: BTreeMap::new(),
        })
    }

    pub(crate) fn with_gateway(addresses: Vec<(RangeInclusive<IpAddr>, u16)>) -> Result<Self> {
        let mut network = Self { redirects: Redirects::new(addresses), ..Self::new()? };
        let names = UdpSocket::bind((NAME_SERVER, 53)).cannot("listen for DNS on port 53")?;
        names.set_nonblocking(true).bare()?;
        epoll::add(&network.epoll, &names, EventData::new_u64(NAMES), EventFlags::IN).bare()?;
        network.names = Some(names);
        network.listen((NAME_SERVER, 0).into()).cannot("listen on loopback")?;
        Ok(network)
    }

    pub(crate) fn dial(&mut self, stream: u32, port: u16, outbox: &mut Outbox) -> Result<()> {
        self.connections.insert(stream, Connection::dial(port)?);
        self.settle(stream, outbox);
        Ok(())
    }

    fn listen(&mut self, address: SocketAddr) -> std::io::Result<()> {
        if self.listeners.iter().all(|(known, _)| *known != address) {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, 4096)?;
            let key = EventData::new_u64(NAMES + 1 + self.listeners.len() as u64);
            epoll::add(&self.epoll, &listener, key, EventFlags::IN)?;
            self.listeners.push((listener.local_addr()?, listener));
        }
        Ok(())
    }

    pub(crate) fn redirect(&mut self, call: &Call, listener: &Listener) -> Answer {
        self.redirects.redirect(call, listener, self.listeners[0].0.port())
    }

    pub(crate) fn is_for_us(&self, stream: u32, request: &Request) -> bool {
        matches!(request, Request::Answer { .. } | Request::Accept(_))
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
                    // A server of the sandbox's own may have the port on every address.
                    for &port in ports.iter() {
                        // A server inside may have this port, and then keeps it.
                        self.listen((*address, port).into()).ok();
                    }
                }
                if let Some(names) = &self.names {
                    // A client that gets no answer asks again.
                    names.send_to(&packet, client).ok();
                }
            }
            (Request::Accept(id), _) => match self.offered.remove(&id) {
                Some(socket) => _ = self.connections.insert(stream, Connection::new(socket)),
                None => outbox.event(stream, &gone()),
            },
            (Request::Credit(credit), Some(connection)) => connection.refund(credit)?,
            (Request::EndOfInput, Some(connection)) => connection.end_input(),
            (Request::Close, Some(connection)) => connection.close(),
            (Request::Cancel, _) => {
                if let Some(item) = self.connections.remove(&stream) {
                    Connection::reset(item);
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
                NAMES => self.forward_query(outbox),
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
        let to = if index == 0 { self.redirects.take(client.port()) } else { Some(*address) };
        let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let held = self.listeners.len() + self.offered.len() + self.connections.len();
        if held as u64 + SPARE_DESCRIPTORS >= most {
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
        self.waiting.values().map(Waiting::next_check).min()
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

fn gone() -> Event {
    Event::Failed(failure(Fault::Errno(libc::ECONNRESET), "the client has gone"))
}

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
