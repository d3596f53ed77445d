//! Answers the sandbox's DNS queries. A permitted name gets an address on the sandbox's own loopback.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use cofferdam_runtime::network::{Host, Route, UNLISTED_HOST};
use cofferdam_runtime::{Action, Verdict};

use crate::dns::{Query, Reply};
use crate::names::MOST_NAMES;
use crate::packages::learn_hosts;
use crate::state::GatewayState;

const ANY_PORT: u16 = 0;

/// The answer to a DNS query.
#[derive(Debug)]
pub struct Answer {
    /// The DNS message.
    pub packet: Vec<u8>,
    /// The address that it names, and the ports to listen on there before it is delivered. Port 0 stands for all.
    pub listen: Option<(Ipv4Addr, Vec<u16>)>,
}

pub(crate) async fn answer(state: &Arc<GatewayState>, packet: &[u8]) -> Option<Answer> {
    let query = Query::parse(packet)?;
    let listen = match query.name.parse() {
        Ok(Host::Name(name)) if !name.ends_with(".arpa") => {
            permit(state, name, query.wants_ipv4()).await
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
async fn permit(
    state: &Arc<GatewayState>,
    name: String,
    is_recorded: bool,
) -> Option<(Ipv4Addr, Vec<u16>)> {
    let traffic = &state.traffic;
    let host = Host::Name(name.clone());
    if state.remotes_at(&host).is_some() {
        return Some((state.names.address_of(&name)?, vec![80]));
    }
    let action = Action::Resolve(name.clone());
    let decision = traffic.gate().decide(&action);
    let verdict = decision.verdict();
    if verdict != Verdict::Allow && state.registries.ports_at(&host).is_empty() {
        learn_hosts(state).await;
    }
    let mut ports: BTreeSet<_> = state.registries.ports_at(&host).into_iter().collect();
    match verdict {
        _ if !ports.is_empty() => {}
        Verdict::Allow => {}
        Verdict::Ask if decision.rule() == UNLISTED_HOST => drop(ports.insert(ANY_PORT)),
        Verdict::Ask if !is_recorded => {}
        Verdict::Deny if !is_recorded => return None,
        _ => traffic
            .admit(&action, None)
            .await
            .ok()?
            .0
            .finish(cofferdam_runtime::Outcome::Success)
            .await
            .ok()?,
    }
    // The usual ports are there in any case, so that a refusal on them is explained.
    ports.extend(traffic.network().routes_to(&host).flat_map(Route::open_ports).chain([80, 443]));
    let address = state.names.address_of(&name);
    if address.is_none() && is_recorded {
        traffic
            .refuse(&action, "gateway.names", format!("a sandbox can look up {MOST_NAMES} names"))
            .await;
    }
    Some((address?, ports.into_iter().collect()))
}
