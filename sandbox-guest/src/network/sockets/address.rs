//! Socket addresses, as commands pass them to the kernel. No I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::{Errno, Result};

/// The size of `sockaddr_storage`, which is the most that the kernel reads.
pub(super) const LONGEST: usize = 128;
const LONGEST_UNIX_NAME: usize = 108;
/// The kernel takes an IPv6 address without its last field, the scope.
const SHORTEST_IPV6: usize = 24;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Address {
    /// `AF_UNSPEC`, which undoes the connection of a datagram socket.
    Nowhere,
    Inet(SocketAddr),
    /// A Unix socket that is a file.
    Path(Vec<u8>),
    /// A Unix socket with a name that is no file.
    Abstract(Vec<u8>),
    /// A Unix socket with no name.
    Unnamed,
}

impl Address {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
        let port = || rest.first_chunk().map(|port| u16::from_be_bytes(*port));
        let inet = |address: Option<IpAddr>| {
            let (address, port) = address.zip(port()).ok_or(Errno::INVAL)?;
            Ok(Self::Inet(SocketAddr::new(address, port)))
        };
        match i32::from(u16::from_ne_bytes(*family)) {
            libc::AF_UNSPEC => Ok(Self::Nowhere),
            libc::AF_INET if bytes.len() >= size_of::<libc::sockaddr_in>() => {
                inet(bytes[4..].first_chunk::<4>().map(|octets| IpAddr::from(*octets)))
            }
            libc::AF_INET6 if bytes.len() >= SHORTEST_IPV6 => {
                inet(bytes[8..].first_chunk::<16>().map(|octets| IpAddr::from(*octets)))
            }
            libc::AF_UNIX if rest.len() <= LONGEST_UNIX_NAME => Ok(match rest {
                [] => Self::Unnamed,
                [0, name @ ..] => Self::Abstract(name.into()),
                _ => Self::Path(rest.iter().copied().take_while(|&byte| byte != 0).collect()),
            }),
            libc::AF_INET | libc::AF_INET6 | libc::AF_UNIX => Err(Errno::INVAL),
            _ => Err(Errno::AFNOSUPPORT),
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let family = |family: i32| (family as u16).to_ne_bytes();
        match self {
            Self::Nowhere => family(libc::AF_UNSPEC).into(),
            Self::Inet(SocketAddr::V4(address)) => {
                let port = address.port().to_be_bytes();
                [&family(libc::AF_INET)[..], &port, &address.ip().octets(), &[0; 8]].concat()
            }
            Self::Inet(SocketAddr::V6(address)) => {
                let port = address.port().to_be_bytes();
                let octets = address.ip().octets();
                [&family(libc::AF_INET6)[..], &port, &[0; 4], &octets, &[0; 4]].concat()
            }
            Self::Path(path) => [&family(libc::AF_UNIX)[..], path, &[0]].concat(),
            Self::Abstract(name) => [&family(libc::AF_UNIX)[..], &[0], name].concat(),
            Self::Unnamed => family(libc::AF_UNIX).into(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Ipv4,
    Ipv6,
    Unix,
}

impl Family {
    /// The address as a socket of this family sees it, if it can.
    pub(super) fn spell(self, address: SocketAddr) -> Option<SocketAddr> {
        let ip = match (self, address.ip().to_canonical()) {
            (Self::Ipv6, IpAddr::V4(ip)) => ip.to_ipv6_mapped().into(),
            (Self::Ipv6, ip) | (Self::Ipv4, ip @ IpAddr::V4(_)) => ip,
            _ => return None,
        };
        Some(SocketAddr::new(ip, address.port()))
    }

    /// The name of a socket that has not been bound.
    pub(super) fn unbound(self) -> Address {
        match self {
            Self::Ipv4 => Address::Inet((Ipv4Addr::UNSPECIFIED, 0).into()),
            Self::Ipv6 => Address::Inet((Ipv6Addr::UNSPECIFIED, 0).into()),
            Self::Unix => Address::Unnamed,
        }
    }
}

/// Where a packet for this address goes. As a destination, the wildcard means loopback.
pub(super) fn destination(address: SocketAddr) -> SocketAddr {
    let ip = match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    SocketAddr::new(ip, address.port())
}

/// What a bound socket is found by.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Name {
    Inet {
        address: SocketAddr,
        /// Whether the IPv6 wildcard also stands for every IPv4 address.
        is_dual: bool,
    },
    /// The device and the inode of its file, which any number of paths may lead to.
    File(u64, u64),
    Abstract(Vec<u8>),
}

impl Name {
    pub(super) fn inet(address: SocketAddr, is_dual: bool) -> Self {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        Self::Inet { address, is_dual }
    }

    /// Whether a socket with this name receives what is sent to the other.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let (Self::Inet { address: own, is_dual }, Self::Inet { address: other, .. }) =
            (self, other)
        else {
            return self == other;
        };
        let has_family = own.is_ipv4() == other.is_ipv4() || (own.is_ipv6() && *is_dual);
        own == other || (own.port() == other.port() && own.ip().is_unspecified() && has_family)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_wildcard_covers_its_own_family_and_the_other_only_if_it_is_dual() {
        let name = |text: &str, is_dual| Name::inet(text.parse().unwrap(), is_dual);
        let asked = ["127.0.0.1:80", "[::ffff:127.0.0.1]:80", "[::1]:80", "127.0.0.1:81"];
        for (bound, is_dual, expected) in [
            ("127.0.0.1:80", false, [true, true, false, false]),
            ("127.0.0.2:80", false, [false, false, false, false]),
            ("0.0.0.0:80", true, [true, true, false, false]),
            ("[::]:80", false, [false, false, true, false]),
            ("[::]:80", true, [true, true, true, false]),
        ] {
            let covered = asked.map(|asked| name(bound, is_dual).covers(&name(asked, false)));
            assert_eq!(covered, expected, "{bound}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 5000, ..ProptestConfig::default() })]

        #[test]
        fn what_is_parsed_is_encoded_to_the_same_address(family in 0u16..12, rest in vec(any::<u8>(), 0..107)) {
            if let Ok(address) = Address::parse(&[&family.to_ne_bytes()[..], &rest].concat()) {
                prop_assert_eq!(Address::parse(&address.encode()), Ok(address));
            }
        }
    }
}
