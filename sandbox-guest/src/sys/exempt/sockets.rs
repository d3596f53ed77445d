//! The guest's own calls on sockets. Addresses are the bytes of a `sockaddr`.

use std::net::SocketAddr;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use rustix::io::Result;
use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrStorage;

use super::{call, raw};

const SO_BINDTOIFINDEX: i32 = 62;
/// Linux gives loopback this number in every network namespace.
const LOOPBACK_INDEX: i32 = 1;

/// Makes a socket, close-on-exec, with the first protocol of its kind.
pub(crate) fn socket(domain: i32, type_and_flags: i32) -> Result<OwnedFd> {
    let arguments = [domain as usize, (type_and_flags | libc::SOCK_CLOEXEC) as usize, 0, 0, 0];
    // SAFETY: no memory is involved, and the result is a new descriptor.
    unsafe { call(libc::SYS_socket, arguments).map(|opened| OwnedFd::from_raw_fd(opened as i32)) }
}

fn bytes_of(address: &SocketAddrAny) -> Vec<u8> {
    // SAFETY: the address has the length that it gives, and all of that is initialized.
    unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.addr_len() as usize) }
        .into()
}

fn with_address(number: i64, socket: impl AsFd, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel only reads the address, which outlives the call and has the length given.
    unsafe { call(number, [raw(&socket), address.as_ptr() as usize, address.len(), 0, 0]) }
        .map(drop)
}

pub(crate) fn bind(socket: impl AsFd, address: &[u8]) -> Result<()> {
    with_address(libc::SYS_bind, socket, address)
}

pub(crate) fn connect(socket: impl AsFd, address: &[u8]) -> Result<()> {
    with_address(libc::SYS_connect, socket, address)
}

/// Has the kernel give a netlink socket a number, and subscribes it to nothing.
pub(crate) fn bind_netlink(socket: impl AsFd) -> Result<()> {
    bind(socket, &[&(libc::AF_NETLINK as u16).to_ne_bytes()[..], &[0; 10]].concat())
}

pub(crate) fn listen(socket: impl AsFd, backlog: i32) -> Result<()> {
    // SAFETY: no memory is involved.
    unsafe { call(libc::SYS_listen, [raw(&socket), backlog as usize, 0, 0, 0]) }.map(drop)
}

fn name(number: i64, socket: impl AsFd) -> Result<SocketAddrAny> {
    let mut storage = std::mem::MaybeUninit::<SocketAddrStorage>::zeroed();
    let mut length = size_of::<SocketAddrStorage>() as u32;
    let arguments = [raw(&socket), storage.as_mut_ptr() as usize, &raw mut length as usize, 0, 0];
    // SAFETY: the kernel writes an address of at most `length` bytes, and then its length.
    unsafe { call(number, arguments).map(|_| SocketAddrAny::new(storage, length)) }
}

pub(crate) fn local_name(socket: impl AsFd) -> Result<Vec<u8>> {
    name(libc::SYS_getsockname, socket).map(|name| bytes_of(&name))
}

pub(crate) fn local_address(socket: impl AsFd) -> Result<SocketAddr> {
    name(libc::SYS_getsockname, socket)?.try_into()
}

pub(crate) fn peer_address(socket: impl AsFd) -> Result<SocketAddr> {
    name(libc::SYS_getpeername, socket)?.try_into()
}

fn set_option(socket: impl AsFd, level: i32, option: i32, value: i32) -> Result<()> {
    let pointer = &raw const value as usize;
    let arguments = [raw(&socket), level as usize, option as usize, pointer, size_of_val(&value)];
    // SAFETY: the kernel reads one integer, which outlives the call.
    unsafe { call(libc::SYS_setsockopt, arguments) }.map(drop)
}

/// Keeps a socket from every other interface. Undoing this takes a capability.
pub(crate) fn confine_to_loopback(socket: impl AsFd) -> Result<()> {
    set_option(socket, libc::SOL_SOCKET, SO_BINDTOIFINDEX, LOOPBACK_INDEX)
}

/// Has the kernel sign each segment to or from any IPv4 peer with this key, and drop those that are not.
pub(crate) fn require_signature(socket: impl AsFd, key: &[u8; 16]) -> Result<()> {
    /// The kernel's `struct tcp_md5sig`.
    #[repr(C, align(8))]
    struct Signature {
        peer: [u8; 128],
        flags: u8,
        prefix_length: u8,
        key_length: u16,
        interface: i32,
        key: [u8; 80],
    }
    const HAS_PREFIX: u8 = 1;

    let any = std::net::Ipv4Addr::UNSPECIFIED;
    let is_ipv4 = rustix::net::sockopt::socket_domain(&socket)? == rustix::net::AddressFamily::INET;
    let peer = SocketAddr::new(if is_ipv4 { any.into() } else { any.to_ipv6_mapped().into() }, 0);
    let peer = bytes_of(&peer.into());
    let mut signature = Signature {
        peer: [0; 128],
        flags: HAS_PREFIX,
        prefix_length: 0,
        key_length: 16,
        interface: 0,
        key: [0; 80],
    };
    signature.peer[..peer.len()].copy_from_slice(&peer);
    signature.key[..key.len()].copy_from_slice(key);
    let option = [libc::IPPROTO_TCP as usize, libc::TCP_MD5SIG_EXT as usize];
    let arguments = [
        raw(&socket),
        option[0],
        option[1],
        &raw const signature as usize,
        size_of_val(&signature),
    ];
    // SAFETY: the kernel reads one structure, which outlives the call.
    unsafe { call(libc::SYS_setsockopt, arguments) }.map(drop)
}

pub(crate) fn allow_ipv4(socket: impl AsFd) -> Result<()> {
    set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, 0)
}
