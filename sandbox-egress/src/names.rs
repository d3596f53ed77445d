//! Gives each permitted name an address of its own on the sandbox's loopback. Nothing is looked up.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Mutex;

use cofferdam_core::network::{Host, Route};
use cofferdam_core::{Action, Verdict};

use crate::dns::{Query, Reply};
use crate::gateway::Shared;
use crate::{Answer, lock};

const FIRST: Ipv4Addr = Ipv4Addr::new(127, 128, 0, 1);
const MOST_NAMES: usize = 4096;

#[derive(Default)]
pub(crate) struct Names(Mutex<(Vec<String>, HashMap<String, Ipv4Addr>)>);

impl Names {
    fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        let (list, addresses) = &mut *lock(&self.0);
        if !addresses.contains_key(name) && list.len() < MOST_NAMES {
            addresses.insert(name.into(), (FIRST.to_bits() + list.len() as u32).into());
            list.push(name.into());
        }
        addresses.get(name).copied()
    }

    pub(crate) fn host_at(&self, address: IpAddr) -> Host {
        let name = match address.to_canonical() {
            IpAddr::V4(address) => lock(&self.0)
                .0
                .get(address.to_bits().wrapping_sub(FIRST.to_bits()) as usize)
                .cloned(),
            IpAddr::V6(_) => None,
        };
        name.map_or(Host::Address(address.to_canonical()), Host::Name)
    }
}

pub(crate) async fn answer(shared: &Shared, packet: &[u8]) -> Option<Answer> {
    let query = Query::parse(packet)?;
    let listen = match query.name.parse() {
        Ok(Host::Name(name)) if !name.ends_with(".arpa") => {
            permit(shared, name, query.wants_ipv4()).await
        }
        _ => None,
    };
    let reply = match &listen {
        Some((address, _)) if query.wants_ipv4() => Reply::Address(*address),
        Some(_) => Reply::NoRecord,
        None => Reply::NoName,
    };
    Some(Answer { packet: query.reply(&reply)?, listen })
}

/// Clients ask for both kinds of address at once, so only one of the two is recorded.
async fn permit(shared: &Shared, name: String, is_recorded: bool) -> Option<(Ipv4Addr, Vec<u16>)> {
    let (traffic, host, action) =
        (&shared.traffic, Host::Name(name.clone()), Action::Resolve(name.clone()));
    let verdict = traffic.gate().decide(&action).verdict();
    let mut ports: BTreeSet<_> = shared.registries.ports_at(&host).into_iter().collect();
    match verdict {
        _ if !ports.is_empty() => {}
        Verdict::Allow => {}
        Verdict::Ask if !is_recorded => {}
        Verdict::Deny if !is_recorded => return None,
        _ => traffic
            .admit(&action, None)
            .await
            .ok()?
            .0
            .finish(cofferdam_core::Outcome::Success)
            .await
            .ok()?,
    }
    // The usual ports are there in any case, so that a refusal on them is explained.
    ports.extend(traffic.network().routes_to(&host).flat_map(Route::open_ports).chain([80, 443]));
    let address = shared.names.address_of(&name);
    if address.is_none() && is_recorded {
        traffic
            .refuse(&action, "gateway.names", format!("a sandbox can look up {MOST_NAMES} names"))
            .await;
    }
    Some((address?, ports.into_iter().collect()))
}
