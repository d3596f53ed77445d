//! Gives each permitted name an address of its own on the sandbox's loopback. Nothing is looked up.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use cofferdam_runtime::network::Host;
use parking_lot::Mutex;

const FIRST: Ipv4Addr = Ipv4Addr::new(127, 128, 0, 1);
pub(crate) const MOST_NAMES: usize = 4096;

#[derive(Default)]
pub(crate) struct Names(Mutex<(Vec<String>, HashMap<String, Ipv4Addr>)>);

impl Names {
    pub(crate) fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        let (list, addresses) = &mut *self.0.lock();
        if !addresses.contains_key(name) && list.len() < MOST_NAMES {
            addresses.insert(name.into(), (FIRST.to_bits() + list.len() as u32).into());
            list.push(name.into());
        }
        addresses.get(name).copied()
    }

    pub(crate) fn host_at(&self, address: IpAddr) -> Host {
        let name = match address.to_canonical() {
            IpAddr::V4(address) => self
                .0
                .lock()
                .0
                .get(address.to_bits().wrapping_sub(FIRST.to_bits()) as usize)
                .cloned(),
            IpAddr::V6(_) => None,
        };
        name.map_or(Host::Address(address.to_canonical()), Host::Name)
    }
}
