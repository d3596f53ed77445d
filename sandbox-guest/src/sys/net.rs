//! The loopback interface.

use std::os::fd::AsRawFd;

use libc::__c_anonymous_ifr_ifru as Setting;
use rustix::io::Result;
use rustix::net::{AddressFamily, SocketType, socket};

use super::check;

pub(crate) fn raise_loopback() -> Result<()> {
    configure("lo", libc::SIOCSIFFLAGS as _, Setting { ifru_flags: libc::IFF_UP as i16 })
}

/// With `AI_ADDRCONFIG`, the C library finds no IPv4 name while 127.0.0.1 is the only address.
pub(crate) fn add_second_address() -> Result<()> {
    let mut address = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: [0; 14] };
    address.sa_data[2..6].copy_from_slice(&cofferdam_wire::NAME_SERVER.octets().map(|it| it as _));
    configure("lo:dns", libc::SIOCSIFADDR as _, Setting { ifru_addr: address })
}

fn configure(interface: &str, operation: libc::Ioctl, setting: Setting) -> Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: setting };
    for (slot, byte) in request.ifr_name.iter_mut().zip(interface.bytes()) {
        *slot = byte as _;
    }
    // SAFETY: both operations read one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), operation, &request) }).map(drop)
}
