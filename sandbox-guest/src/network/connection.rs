//! One client's socket, joined to one stream.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use cofferdam_wire::{Event, Lane, Window};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::sockopt;

use crate::channel::Outbox;
use crate::error::{Result, bad_frame};
use crate::sys::exempt;

pub(super) struct Connection {
    socket: TcpStream,
    /// Frames for the client, and how much of the first one it has taken.
    queue: (VecDeque<Vec<u8>>, usize),
    from_host: Window,
    to_host: Window,
    host_has_ended: bool,
    client_has_ended: bool,
    is_closing: bool,
    is_broken: bool,
    registered: EventFlags,
}

impl Connection {
    pub(super) fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            queue: Default::default(),
            from_host: Window::default(),
            to_host: Window::default(),
            host_has_ended: false,
            client_has_ended: false,
            is_closing: false,
            is_broken: false,
            registered: EventFlags::empty(),
        }
    }

    /// On loopback, a refusal comes at once.
    pub(super) fn dial(to: SocketAddr, key: Option<[u8; 16]>) -> rustix::io::Result<Self> {
        let family = if to.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let socket = exempt::socket(family, libc::SOCK_STREAM | libc::SOCK_NONBLOCK)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        if let Some(key) = key {
            exempt::require_signature(&socket, &key)?;
        }
        match exempt::connect(&socket, &super::sockets::Address::Inet(to).encode()) {
            Ok(()) | Err(Errno::INPROGRESS) => sockopt::socket_error(&socket)??,
            Err(error) => return Err(error),
        }
        Ok(Self::new(socket.into()))
    }

    pub(super) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub(super) fn refund(&mut self, credit: u32) -> Result<()> {
        self.to_host.refund(credit).map_err(bad_frame)
    }

    pub(super) fn end_input(&mut self) {
        self.host_has_ended = true;
    }

    pub(super) fn close(&mut self) {
        self.is_closing = true;
    }

    /// The client must not take a stream that was cut off for a whole one.
    pub(super) fn reset(self) {
        // Without this option, the client sees an ordinary close instead of a reset.
        sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO)).ok();
    }

    /// Whether the connection ended well, once it is over.
    pub(super) fn outcome(&self) -> Option<bool> {
        (self.is_broken || (self.is_closing && self.queue.0.is_empty())).then_some(!self.is_broken)
    }

    pub(super) fn deliver(&mut self, stream: u32, data: &[u8], outbox: &mut Outbox) -> Result<()> {
        self.from_host.spend(data.len()).map_err(bad_frame)?;
        // Most frames go straight through, uncopied.
        if self.queue.0.is_empty() {
            match self.socket.write(data).unwrap_or(0) {
                count if count == data.len() => {
                    self.acknowledge(stream, count, outbox);
                    return Ok(());
                }
                count => self.queue.1 = count,
            }
        }
        self.queue.0.push_back(data.into());
        Ok(())
    }

    fn acknowledge(&mut self, stream: u32, length: usize, outbox: &mut Outbox) {
        if let Some(credit) = self.from_host.consume(length) {
            outbox.event(stream, &Event::Credit(credit));
        }
    }

    pub(super) fn flush(&mut self, stream: u32, outbox: &mut Outbox) {
        while let Some(frame) = self.queue.0.front() {
            match self.socket.write(&frame[self.queue.1..]) {
                Ok(count) if self.queue.1 + count < frame.len() => self.queue.1 += count,
                Ok(_) => {
                    self.acknowledge(stream, frame.len(), outbox);
                    self.queue.0.pop_front();
                    self.queue.1 = 0;
                }
                Err(error) => return self.is_broken |= error.kind() != ErrorKind::WouldBlock,
            }
        }
        if std::mem::take(&mut self.host_has_ended) {
            // The client may have closed already.
            self.socket.shutdown(Shutdown::Write).ok();
        }
    }

    fn can_read(&self) -> bool {
        !self.client_has_ended && (self.is_closing || self.to_host.is_open())
    }

    pub(super) fn read(&mut self, stream: u32, outbox: &mut Outbox, buffer: &mut [u8]) {
        if !self.can_read() {
            return;
        }
        match self.socket.read(buffer) {
            Ok(0) => {
                self.client_has_ended = true;
                outbox.event(stream, &Event::EndOfOutput);
            }
            Ok(count) if !self.is_closing && self.to_host.spend(count).is_ok() => {
                outbox.data(stream, Lane::Content, &buffer[..count]);
            }
            Ok(_) => {}
            Err(error) => self.is_broken |= error.kind() != ErrorKind::WouldBlock,
        }
    }

    /// A socket with nothing to wait for must leave the set, because a hang-up is reported in any
    /// case.
    pub(super) fn register(&mut self, epoll: &OwnedFd, stream: u32) {
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN, self.can_read());
        wanted.set(EventFlags::OUT, !self.queue.0.is_empty());
        let key = EventData::new_u64(stream.into());
        let changed = match std::mem::replace(&mut self.registered, wanted) {
            before if before == wanted => Ok(()),
            before if before.is_empty() => epoll::add(epoll, &self.socket, key, wanted),
            _ if wanted.is_empty() => epoll::delete(epoll, &self.socket),
            _ => epoll::modify(epoll, &self.socket, key, wanted),
        };
        self.is_broken |= changed.is_err();
    }
}
