//! Which addresses a name may lead to. No I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Exposure {
    Public,
    /// Somebody's own network.
    Private,
    /// The host itself, its link, or a cloud's metadata service.
    Local,
}

/// The metadata services that are not link-local: those of Alibaba, Azure and Oracle, and of AWS
/// and Google on IPv6.
const METADATA: [IpAddr; 6] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

pub(crate) fn exposure(address: IpAddr) -> Exposure {
    let within = |high: u16, low: u16| {
        exposure(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
    };
    match address.to_canonical() {
        address if METADATA.contains(&address) => Exposure::Local,
        IpAddr::V4(address) => match address.octets() {
            [0 | 127 | 224.., ..] | [169, 254, ..] => Exposure::Local,
            [10, ..]
            | [172, 16..=31, ..]
            | [192, 168, ..]
            | [100, 64..=127, ..]
            | [198, 18..=19, ..]
            | [192, 0, 0, _] => Exposure::Private,
            _ => Exposure::Public,
        },
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4 lead on to an IPv4 address.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => within(high, low),
            [0x2000..=0x3fff, ..] => Exposure::Public,
            [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => Exposure::Private,
            _ => Exposure::Local,
        },
    }
}

/// What the policy says of one name and one of its addresses.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct AddressGrant {
    pub(crate) is_exact_name: bool,
    pub(crate) is_pinned_or_named: bool,
}

/// Says why an address may not be dialled.
pub(crate) fn objection(address: IpAddr, grant: AddressGrant) -> Option<&'static str> {
    match exposure(address) {
        _ if grant.is_pinned_or_named => None,
        Exposure::Public => None,
        Exposure::Private if grant.is_exact_name => None,
        Exposure::Private => {
            Some("a private address, which needs a rule on the exact name or on the address")
        }
        Exposure::Local => {
            Some("a local address, which needs a pin in network.hosts or a rule on the address")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_reaches_public_addresses_an_exact_name_private_ones_and_a_pin_all() {
        let leaves = [(false, false), (true, false), (false, true)].map(
            |(is_exact_name, is_pinned_or_named)| AddressGrant {
                is_exact_name,
                is_pinned_or_named,
            },
        );
        for (addresses, reached) in [
            ("203.0.113.7 172.32.0.1 2001:db8::1 64:ff9b::cb00:7107", [true, true, true]),
            (
                "10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 fd12::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::",
                [false, true, true],
            ),
            (
                "127.0.0.1 0.0.0.0 169.254.169.254 ::1 :: fe80::1 ::ffff:127.0.0.1 ::ffff:169.254.169.254 fd00:ec2::254 224.0.0.1",
                [false, false, true],
            ),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(
                    leaves.map(|grant| objection(address.parse().unwrap(), grant).is_none()),
                    reached,
                    "{address}"
                );
            }
        }
    }
}
