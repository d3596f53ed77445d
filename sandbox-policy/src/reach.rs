//! All that a policy says about the network, beside its rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use cofferdam_core::network::{Ecosystem, Host, Network, Route, TrafficLimits};
use cofferdam_core::{Attach, Credential};
use serde_json::{Value, json};

use crate::network::parse_location;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Reach {
    pub(crate) services: BTreeMap<String, String>,
    pub(crate) pins: BTreeMap<String, IpAddr>,
    pub(crate) roots: Vec<PathBuf>,
    pub(crate) credentials: BTreeMap<String, Credential>,
    pub(crate) registries: BTreeMap<Ecosystem, Vec<String>>,
    pub(crate) limits: TrafficLimits,
}

impl Reach {
    /// What is set here stands.
    pub(crate) fn over(mut self, mut inherited: Self) -> Self {
        inherited.services.append(&mut self.services);
        inherited.pins.append(&mut self.pins);
        inherited.roots.append(&mut self.roots);
        inherited.credentials.append(&mut self.credentials);
        for (ecosystem, indexes) in self.registries {
            let known = inherited.registries.entry(ecosystem).or_default();
            if !indexes.is_empty() {
                *known = indexes;
            }
        }
        Self { limits: self.limits.or(inherited.limits), ..inherited }
    }

    /// Returns `None` if nothing can be reached, so that the sandbox pays for no gateway.
    pub(crate) fn network(
        &self,
        routes: Vec<Route>,
        remotes: BTreeSet<String>,
    ) -> Result<Option<Network>, String> {
        for credential in self.credentials.values() {
            check_credential(credential)?;
        }
        for index in self.registries.values().flatten() {
            check_index(index)?;
        }
        check_limits(&self.limits)?;
        let mut network = Network::default();
        for (name, address) in &self.pins {
            network.pins.insert(pinned_name(name)?, *address);
        }
        let is_used = routes.iter().any(|route| route.is_open)
            || !(self.credentials.is_empty() && self.registries.is_empty() && remotes.is_empty());
        network.remotes = remotes;
        network.routes = routes;
        network.roots = self.roots.clone();
        network.limits = self.limits;
        network.credentials = self.credentials.values().cloned().collect();
        network.registries = self.registries.clone();
        network.services = self.services.clone();
        Ok(is_used.then_some(network))
    }

    /// What goes into the policy's hash.
    pub(crate) fn summary(&self) -> Value {
        let credential = |it: &Credential| {
            let hosts: Vec<_> = it.hosts.iter().map(ToString::to_string).collect();
            let attach = format!("{:?}", it.attach);
            json!([
                it.name,
                it.source,
                it.scope,
                hosts,
                attach,
                it.env,
                it.user,
                it.user_env,
                it.ttl,
                it.ask,
                it.plain_http
            ])
        };
        let TrafficLimits { connections, rate, sent, .. } = self.limits;
        json!([
            self.services,
            self.pins,
            self.roots.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
            self.credentials.values().map(credential).collect::<Vec<_>>(),
            self.registries
                .iter()
                .map(|(name, indexes)| (name.to_string(), indexes))
                .collect::<Vec<_>>(),
            (connections, rate, sent.map(|size| size.as_u64())),
        ])
    }
}

pub(crate) fn pinned_name(text: &str) -> Result<String, String> {
    match text.trim().parse() {
        Ok(Host::Name(name)) => Ok(name),
        _ => Err(format!("\"{text}\" is no name that can be pinned")),
    }
}

pub(crate) fn check_limits(limits: &TrafficLimits) -> Result<(), String> {
    if [limits.connections, limits.rate].iter().flatten().all(|it| (1..=1_000_000).contains(it)) {
        Ok(())
    } else {
        Err("connections and rate must be from 1 to 1,000,000".into())
    }
}

/// The address is not quoted, since it may hold a login.
pub(crate) fn check_index(index: &str) -> Result<(), String> {
    let index = index.trim_start_matches("sparse+").to_lowercase();
    if index.starts_with("https://") || index.starts_with("http://") {
        Ok(())
    } else {
        Err("the address of an index must start with https:// or http://".into())
    }
}

pub(crate) fn check_service(address: &str) -> Result<(), String> {
    parse_location(address).map(drop)
}

pub(crate) fn check_credential(credential: &Credential) -> Result<(), String> {
    let Credential { name, source, hosts, attach, env, user_env, ttl, .. } = credential;
    let is_word = |text: &str, also: &[u8]| {
        !text.is_empty()
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || also.contains(&byte))
    };
    let is_exposed = *attach == Attach::Expose;
    let cause = match attach {
        _ if !is_word(name, b"-_.") => "its name may have letters, digits, dots and dashes",
        _ if source.is_empty() => "it needs a source, such as \"env:TOKEN\"",
        _ if is_exposed && env.is_none() => "an exposed credential needs env",
        _ if !is_exposed && hosts.is_empty() => "it needs hosts, the only places where it goes",
        _ if !is_exposed && user_env.is_some() => "user_env needs attach = \"expose\"",
        _ if hosts.iter().any(|hosts| hosts.specificity() == 0) => "it cannot go to every host",
        _ if env.iter().chain(user_env).any(|name| !is_word(name, b"_")) => {
            "a variable's name may have letters, digits and underscores"
        }
        _ if !(Duration::from_secs(1)..=Duration::from_secs(7 * 86400)).contains(ttl) => {
            "its ttl must be from a second to a week"
        }
        Attach::Header(name) | Attach::Query(name) if !is_word(name, b"-_.") => {
            "the name of its header or parameter may have letters, digits, dots and dashes"
        }
        _ => return Ok(()),
    };
    Err(format!("the credential \"{name}\" is wrong: {cause}"))
}
