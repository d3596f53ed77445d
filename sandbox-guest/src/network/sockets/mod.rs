//! A network of the sandbox's own, where no namespace gives it one: on the Landlock tier, and in a pod
//! that can reach its node.
//!
//! The filter refers to us each call that makes, names or connects a socket. We make the socket and
//! keep a copy, and we bind and connect that copy, with our own copy of the address. None of those
//! calls ever goes on to the kernel, so a race on its arguments gains nothing. The calls that do go
//! on cannot aim any socket that a command can have. Data on a stream never passes through here.

mod address;
mod bind;
mod connect;
mod create;
mod datagrams;
mod memory;
mod messages;
mod names;
mod table;

pub(super) use address::Address;
pub(super) use memory::read_address;

use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use memory::{read_integer, write_address};
use messages::{RECEIVING, SENDING};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};
use table::{Kind, Socket, Table};

use crate::landlock_tier::writable::Writable;
use crate::monitor::socket_at;
use crate::network::Redirects;
use crate::seccomp::caller::Caller;
use crate::sys::exempt;
use crate::sys::seccomp::{Answer, Call, Listener};

/// The calls that the guest makes with its pass, and that are referred to us from anybody else.
pub(crate) const ADDRESS_CALLS: [i64; 6] = [
    libc::SYS_socket,
    libc::SYS_bind,
    libc::SYS_listen,
    libc::SYS_connect,
    libc::SYS_getsockname,
    libc::SYS_getpeername,
];

/// These options could send a packet to another address than the socket's peer, put off its connection, or open
/// a server to the host's other users.
const REFUSED_OPTIONS: [(i32, i32); 7] = [
    (libc::IPPROTO_TCP, libc::TCP_MD5SIG),
    (libc::IPPROTO_TCP, libc::TCP_MD5SIG_EXT),
    (libc::IPPROTO_IP, libc::IP_OPTIONS),
    (libc::IPPROTO_IPV6, libc::IPV6_RTHDR),
    (libc::IPPROTO_IPV6, libc::IPV6_2292PKTOPTIONS),
    (libc::IPPROTO_IPV6, libc::IPV6_ADDRFORM),
    (libc::IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT),
];

/// How often a blocked call is tried again, and its thread checked for signals.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Sockets {
    table: Table,
    /// This reports the datagram sockets to which a command has written.
    epoll: OwnedFd,
    writable: Writable,
    hostname: String,
    has_gateway: bool,
    /// DNS queries for the gateway, each with its client.
    queries: Vec<(SocketAddr, Vec<u8>)>,
    /// Where loopback is the host's, only a client that signs with this key reaches a server inside.
    key: Option<[u8; 16]>,
    /// The calls that wait for a datagram or for room, each with its deadline.
    blocked: Vec<(Call, Option<Instant>)>,
}

impl Sockets {
    pub(crate) fn new(
        writable: Writable,
        has_gateway: bool,
        shares_loopback: bool,
    ) -> Result<Self> {
        let mut key = [0; 16];
        rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self {
            table: Table::new(),
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            writable,
            hostname: rustix::system::uname().nodename().to_string_lossy().into(),
            has_gateway,
            queries: Vec::new(),
            key: shares_loopback.then_some(key),
            blocked: Vec::new(),
        })
    }

    pub(crate) fn key(&self) -> Option<[u8; 16]> {
        self.key
    }

    /// Makes an Internet socket one of those that can talk to each other.
    fn sign(&mut self, inode: u64) -> Result<()> {
        let key = self.key;
        let socket = self.held(inode)?;
        match (key, socket.family.unbound()) {
            (Some(key), Address::Inet(_)) => exempt::require_signature(&socket.file, &key),
            _ => Ok(()),
        }
    }

    pub(crate) fn handles(call: &Call) -> bool {
        let mut calls = ADDRESS_CALLS.iter().chain(&SENDING).chain(&RECEIVING);
        call.number == libc::SYS_setsockopt || calls.any(|number| *number == call.number)
    }

    /// The most descriptors that we hold for commands.
    pub(crate) fn descriptors(&self) -> usize {
        2 * self.table.held.len()
    }

    /// Answers a call, now or in a later [`retry`](Self::retry). `gateway` is set if there is one.
    pub(crate) fn serve(
        &mut self,
        call: Call,
        listener: &Listener,
        gateway: Option<&mut Redirects>,
        buffer: &mut [u8],
    ) {
        if call.number == libc::SYS_socket {
            if let Err(error) = self.create(&call, listener) {
                listener.answer(call, Answer::Return(Err(error)));
            }
            return;
        }
        let answer = match self.attempt(&call, gateway, buffer) {
            Err(Errno::AGAIN) => match self.wait_allowed(&call) {
                Some(deadline) => return self.blocked.push((call, deadline)),
                None => Answer::Return(Err(Errno::AGAIN)),
            },
            result => result.unwrap_or_else(|error| Answer::Return(Err(error))),
        };
        listener.answer(call, answer);
    }

    /// Tries the blocked calls again. None of them is for the gateway.
    pub(crate) fn retry(&mut self, listener: &Listener, buffer: &mut [u8]) {
        for (call, deadline) in std::mem::take(&mut self.blocked) {
            if !listener.is_waiting(&call) {
                continue;
            }
            let answer = match self.attempt(&call, None, buffer) {
                Err(Errno::AGAIN) if Caller::new(call.thread).has_pending_signal() => {
                    Answer::Return(Err(Errno::INTR))
                }
                Err(Errno::AGAIN) if deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    self.blocked.push((call, deadline));
                    continue;
                }
                result => result.unwrap_or_else(|error| Answer::Return(Err(error))),
            };
            listener.answer(call, answer);
        }
    }

    pub(crate) fn next_retry(&self) -> Option<Instant> {
        (!self.blocked.is_empty()).then(|| Instant::now() + RETRY_INTERVAL)
    }

    /// Delivers what commands have written to their datagram sockets.
    pub(crate) fn pump(&mut self, buffer: &mut [u8]) {
        let mut space = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()));
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            let inode = { event.data }.u64();
            self.drain(inode, buffer);
            if { event.flags }.intersects(EventFlags::RDHUP | EventFlags::HUP) {
                self.stop_draining(inode);
            }
        }
    }

    pub(crate) fn take_queries(&mut self) -> Vec<(SocketAddr, Vec<u8>)> {
        std::mem::take(&mut self.queries)
    }

    fn held(&mut self, inode: u64) -> Result<&mut Socket> {
        self.table.held.get_mut(&inode).ok_or(Errno::INVAL)
    }

    /// `AGAIN` means that the call would block.
    fn attempt(
        &mut self,
        call: &Call,
        gateway: Option<&mut Redirects>,
        buffer: &mut [u8],
    ) -> Result<Answer> {
        let [descriptor, second, third, ..] = call.arguments;
        let caller = Caller::new(call.thread);
        let inode = socket_at(call.thread, descriptor as i32);
        let socket = inode.and_then(|inode| self.table.held.get_mut(&inode));
        let is_held = socket.is_some();
        let is_datagram = socket.as_ref().is_some_and(|socket| socket.is_datagram());
        let is_netlink = socket.is_some_and(|socket| {
            socket.holder = (call.thread, descriptor as i32);
            matches!(socket.kind, Kind::Netlink)
        });
        if let Some(inode) = inode.filter(|_| is_datagram) {
            // What it has sent so far must go out before this call changes anything.
            self.drain(inode, buffer);
        }

        let address = || read_address(call.thread, second, third);
        let done = |()| Answer::Return(Ok(()));
        match (call.number, inode) {
            (libc::SYS_setsockopt, _) => self.set_option(call, inode),
            (libc::SYS_getsockname | libc::SYS_getpeername, Some(inode)) => self.show(call, inode),
            (libc::SYS_bind | libc::SYS_listen | libc::SYS_connect, None) => Err(Errno::NOTSOCK),
            (libc::SYS_connect, Some(_)) if !is_held => Err(Errno::ISCONN),
            // A netlink socket talks to the kernel in any case, and gets a number from it.
            (libc::SYS_bind | libc::SYS_connect, Some(inode)) if is_netlink => {
                exempt::bind_netlink(&self.held(inode)?.file).map(done)
            }
            (libc::SYS_bind, Some(inode)) => self.bind(&caller, inode, address()?).map(done),
            (libc::SYS_listen, Some(inode)) => self.listen(&caller, inode, second as i32).map(done),
            (libc::SYS_connect, Some(inode)) if is_datagram => {
                self.connect_datagram(&caller, inode, address()?).map(done)
            }
            (libc::SYS_connect, Some(inode)) => {
                self.connect_stream(&caller, inode, address()?, gateway).map(done)
            }
            (number, Some(inode)) if is_datagram && SENDING.contains(&number) => {
                self.send_message(call, inode)
            }
            (_, Some(inode)) if is_datagram => self.receive_message(call, inode, buffer),
            _ => Ok(Answer::Continue),
        }
    }

    /// Returns the deadline, if there is one, of a call that may block.
    fn wait_allowed(&self, call: &Call) -> Option<Option<Instant>> {
        let socket = self.table.held.get(&socket_at(call.thread, call.arguments[0] as i32)?)?;
        let is_hurried =
            call.number != libc::SYS_connect && messages::flags_of(call) & libc::MSG_DONTWAIT != 0;
        if is_hurried || !socket.blocks() {
            return None;
        }
        let kind = if RECEIVING.contains(&call.number) { Timeout::Recv } else { Timeout::Send };
        let timeout = sockopt::socket_timeout(&socket.file, kind).ok()?;
        Some(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    /// Answers `getsockname` and `getpeername` with the address that the command has chosen.
    fn show(&mut self, call: &Call, inode: u64) -> Result<Answer> {
        let Some(shown) = self.table.shown(inode) else { return Ok(Answer::Continue) };
        let is_local = call.number == libc::SYS_getsockname;
        let chosen = if is_local { shown.local.clone() } else { shown.peer.clone() };
        let datagram = self.table.held.get(&inode).filter(|socket| socket.is_datagram());
        let address = match (chosen, datagram) {
            (Some(address), _) => address,
            (None, Some(socket)) if is_local => socket.family.unbound(),
            (None, Some(_)) => return Err(Errno::NOTCONN),
            (None, None) => return Ok(Answer::Continue),
        };
        write_address(call.thread, call.arguments[1], call.arguments[2], &address)?;
        Ok(Answer::Return(Ok(())))
    }

    /// The level and the name of the option are in registers, so they cannot change once we have looked.
    fn set_option(&mut self, call: &Call, inode: Option<u64>) -> Result<Answer> {
        let option = (call.arguments[1] as i32, call.arguments[2] as i32);
        if REFUSED_OPTIONS.contains(&option) {
            return Err(Errno::NOPROTOOPT);
        }
        let Some(socket) = inode.and_then(|inode| self.table.held.get_mut(&inode)) else {
            return Ok(Answer::Continue);
        };
        let is_on = || read_integer(call.thread, call.arguments[3]).map(|value| value != 0);
        match option {
            // These two concern the socket's name, which only our table has.
            (libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) => socket.is_ipv6_only = is_on()?,
            (libc::SOL_SOCKET, libc::SO_REUSEPORT) => socket.shares_port = is_on()?,
            _ if socket.is_datagram() => {}
            _ => return Ok(Answer::Continue),
        }
        Ok(Answer::Return(Ok(())))
    }
}

impl AsFd for Sockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
