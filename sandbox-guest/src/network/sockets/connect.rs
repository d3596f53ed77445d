//! Connects sockets, to the sandbox's own servers and to the gateway and to nothing else.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags, fstat, open};
use rustix::io::{Errno, Result};

use super::Sockets;
use super::address::{Address, Name, destination};
use super::table::Socket;
use crate::network::{Redirects, connect_at_once};
use crate::seccomp::caller::Caller;
use crate::sys::exempt;

impl Sockets {
    /// Connects a stream socket. `gateway` is set if the sandbox has one.
    pub(super) fn connect_stream(
        &mut self,
        caller: &Caller,
        inode: u64,
        address: Address,
        gateway: Option<&mut Redirects>,
    ) -> Result<()> {
        let family = self.held(inode)?.family;
        let mut through_gateway = None;
        let mut opened_file = None;
        let real = match (&address, family.unbound()) {
            (Address::Inet(dialled), Address::Inet(_)) => {
                let to = destination(*dialled);
                let real = match gateway.filter(|gateway| gateway.is_for_the_gateway(to)) {
                    Some(gateway) => through_gateway.insert((gateway, to)).0.listener(),
                    None if to.ip().is_loopback() => {
                        let real = self.real_address_of(to)?;
                        self.sign(inode)?;
                        real
                    }
                    None => return Err(Errno::NETUNREACH),
                };
                Address::Inet(family.spell(real).ok_or(Errno::AFNOSUPPORT)?).encode()
            }
            (Address::Path(path), Address::Unnamed) => {
                let (file, name) = open_socket_file(caller, path)?;
                self.listener_named(&name)?;
                // This leads to the very file that we have looked at, wherever the path leads by now.
                let link = format!("/proc/self/fd/{}", opened_file.insert(file).as_raw_fd());
                Address::Path(link.into()).encode()
            }
            (Address::Abstract(name), Address::Unnamed) => {
                exempt::local_name(&self.listener_named(&Name::Abstract(name.clone()))?.file)?
            }
            _ => return Err(Errno::AFNOSUPPORT),
        };

        let socket = self.held(inode)?;
        let connected = connect_at_once(&socket.file, &real);
        if !matches!(connected, Ok(()) | Err(Errno::INPROGRESS)) {
            return connected;
        }
        let blocks = socket.blocks();
        socket.shown.peer = Some(address);
        if let Some((file, (gateway, to))) = self.table.release(inode).zip(through_gateway) {
            gateway.expect(file, to)?;
        }
        // On loopback the handshake is over by now, unless the server's queue is full.
        if blocks { Ok(()) } else { connected }
    }

    /// Where on the host a server of the sandbox's really listens.
    pub(crate) fn real_address_of(&mut self, to: SocketAddr) -> Result<SocketAddr> {
        let listener = self.listener_named(&Name::inet(to, false))?;
        Ok((Ipv4Addr::LOCALHOST, exempt::local_address(&listener.file)?.port()).into())
    }

    /// While our copy listens, nothing else on the host can have its real address.
    fn listener_named(&mut self, name: &Name) -> Result<&mut Socket> {
        let inode = self.table.find(|socket| {
            socket.name.as_ref().is_some_and(|own| own.covers(name)) && socket.is_listening()
        });
        self.held(inode.ok_or(Errno::CONNREFUSED)?)
    }
}

pub(super) fn open_socket_file(caller: &Caller, path: &[u8]) -> Result<(OwnedFd, Name)> {
    let path = caller.as_seen_by_us(libc::AT_FDCWD, path);
    let file = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let status = fstat(&file)?;
    Ok((file, Name::File(status.st_dev, status.st_ino)))
}
