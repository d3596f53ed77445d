//! Gives sockets their names.
//!
//! Only a Unix socket's file is real. Ports and abstract names exist in our table alone, so they
//! clash with nothing on the host, and no command can pose as one of the host's services.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, open, statat};
use rustix::io::{Errno, Result};
use rustix::net::sockopt;
use rustix::process::{fchdir, umask};

use super::Sockets;
use super::address::{Address, Name};
use super::table::{Kind, Socket};
use crate::seccomp::caller::Caller;
use crate::sys::exempt;

/// The ports that Linux picks from by default.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

impl Sockets {
    pub(super) fn bind(&mut self, caller: &Caller, inode: u64, mut address: Address) -> Result<()> {
        let socket = self.held(inode)?;
        if socket.name.is_some() {
            return Err(Errno::INVAL);
        }
        if address == Address::Unnamed {
            address = Address::Abstract(format!("{:05x}", inode & 0xf_ffff).into());
        }
        let name = match (&mut address, socket.family.unbound()) {
            (Address::Inet(wanted), Address::Inet(own)) if own.is_ipv4() == wanted.is_ipv4() => {
                self.bind_port(inode, wanted)?
            }
            (Address::Path(path), Address::Unnamed) => self.bind_file(caller, inode, path)?,
            (Address::Abstract(name), Address::Unnamed) => {
                let name = Name::Abstract(name.clone());
                self.refuse_if_taken(inode, &name)?;
                let socket = self.held(inode)?;
                if !socket.is_datagram() {
                    // The kernel picks a name that is free on the host.
                    exempt::bind(&socket.file, &Address::Unnamed.encode())?;
                }
                name
            }
            _ => return Err(Errno::AFNOSUPPORT),
        };
        let socket = self.held(inode)?;
        socket.name = Some(name);
        socket.shown.local = Some(address);
        Ok(())
    }

    /// Gives an Internet socket that has no port yet any that is free, as the kernel would.
    pub(super) fn ensure_port(&mut self, caller: &Caller, inode: u64) -> Result<()> {
        let socket = self.held(inode)?;
        match socket.family.unbound() {
            any @ Address::Inet(_) if socket.name.is_none() => self.bind(caller, inode, any),
            _ => Ok(()),
        }
    }

    pub(super) fn listen(&mut self, caller: &Caller, inode: u64, backlog: i32) -> Result<()> {
        self.ensure_port(caller, inode)?;
        if !matches!(self.held(inode)?.kind, Kind::Stream) {
            return Err(Errno::OPNOTSUPP);
        }
        self.sign(inode)?;
        exempt::listen(&self.held(inode)?.file, backlog)
    }

    fn bind_port(&mut self, inode: u64, wanted: &mut SocketAddr) -> Result<Name> {
        let ip = wanted.ip().to_canonical();
        if !ip.is_loopback() && !ip.is_unspecified() {
            return Err(Errno::ADDRNOTAVAIL);
        }
        let is_dual = !self.held(inode)?.is_ipv6_only;
        if wanted.port() != 0 {
            self.refuse_if_taken(inode, &Name::inet(*wanted, is_dual))?;
        }
        let socket = self.held(inode)?;
        let mut real_port = None;
        if !socket.is_datagram() {
            let any = socket.family.spell((Ipv4Addr::LOCALHOST, 0).into()).ok_or(Errno::INVAL)?;
            exempt::bind(&socket.file, &Address::Inet(any).encode())?;
            real_port = Some(exempt::local_address(&socket.file)?.port());
        }
        if wanted.port() == 0 {
            // Each socket starts elsewhere, so that a late reply to one does not reach the next.
            let turned = EPHEMERAL_PORTS.cycle().skip(inode as usize % EPHEMERAL_PORTS.len());
            let mut ports = real_port.into_iter().chain(turned.take(EPHEMERAL_PORTS.len()));
            let is_free = |port: &u16| {
                let name = Name::inet((ip, *port).into(), is_dual);
                !self.table.held.values().any(|other| has_name_like(other, &name))
            };
            wanted.set_port(ports.find(is_free).ok_or(Errno::ADDRINUSE)?);
        }
        Ok(Name::inet(*wanted, is_dual))
    }

    fn refuse_if_taken(&mut self, inode: u64, name: &Name) -> Result<()> {
        let socket = self.held(inode)?;
        let is_datagram = socket.is_datagram();
        let shares_port = socket.shares_port;
        let reuses = |socket: &Socket| sockopt::socket_reuseaddr(&socket.file) == Ok(true);
        let reuses_address = reuses(socket);
        let is_in_the_way = |other: &Socket| {
            let is_shared = (shares_port && other.shares_port)
                || (reuses_address && reuses(other) && !other.is_listening());
            other.is_datagram() == is_datagram && has_name_like(other, name) && !is_shared
        };
        self.table.find(is_in_the_way).map_or(Ok(()), |_| Err(Errno::ADDRINUSE))
    }

    /// We open the directory, look at where it is, and bind within what we have opened.
    fn bind_file(&mut self, caller: &Caller, inode: u64, path: &[u8]) -> Result<Name> {
        let whole = caller.as_seen_by_us(libc::AT_FDCWD, path);
        let (parent, name) = whole.parent().zip(whole.file_name()).ok_or(Errno::ADDRINUSE)?;
        let parent = open_directory(parent)?;
        if !self.writable.holds(&parent) {
            return Err(Errno::ACCESS);
        }
        let socket = self.held(inode)?;
        let bound = match &socket.kind {
            Kind::Datagram(mailbox) => mailbox.as_fd(),
            _ => socket.file.as_fd(),
        };
        bind_within(bound, &parent, name, caller.umask().ok_or(Errno::SRCH)?)?;
        let file = statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(Name::File(file.st_dev, file.st_ino))
    }
}

fn has_name_like(socket: &Socket, name: &Name) -> bool {
    socket.name.as_ref().is_some_and(|own| own.covers(name) || name.covers(own))
}

fn open_directory(path: &Path) -> Result<OwnedFd> {
    open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// There is no `bindat`. The guest has one thread, so it can enter the directory for a moment.
fn bind_within(socket: BorrowedFd<'_>, parent: &OwnedFd, name: &OsStr, mask: Mode) -> Result<()> {
    let before = open_directory(".".as_ref())?;
    fchdir(parent)?;
    let own_mask = umask(mask);
    let bound = exempt::bind(socket, &Address::Path(name.as_bytes().into()).encode());
    umask(own_mask);
    fchdir(before).and(bound)
}
