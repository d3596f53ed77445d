//! Rules on names, connections and requests.

mod aws;
mod kind;
mod path;
mod rule;
#[cfg(test)]
mod tests;

use std::cell::LazyCell;
use std::collections::BTreeMap;

use cofferdam_core::network::{Endpoint, Host, HttpRequest, Route};
use cofferdam_core::{Action, Decision, Verdict};
use kind::Kind;
use path::{READINGS, Readings};
pub(crate) use rule::{NetworkRule, parse_location};

use crate::rule::Written;

#[derive(Debug)]
pub(crate) struct NetworkRules {
    rules: Vec<NetworkRule>,
    /// Added to a denial, since it may be the cause.
    unset_services: String,
}

impl NetworkRules {
    pub(crate) fn new<'a>(
        written: impl Iterator<Item = &'a Written>,
        services: &BTreeMap<String, String>,
    ) -> Result<Self, String> {
        let rules: Vec<_> = written
            .map(|written| NetworkRule::parse(written, services))
            .collect::<Result<_, _>>()?;
        let mut unset: Vec<_> =
            rules.iter().filter_map(|rule| rule.unset_service.clone()).collect();
        unset.sort();
        unset.dedup();
        let unset_services =
            unset.iter().map(|name| format!(", or set network.services.{name}")).collect();
        Ok(Self { rules, unset_services })
    }

    pub(crate) fn routes(&self) -> Vec<Route> {
        self.rules.iter().flat_map(NetworkRule::routes).collect()
    }

    pub(crate) fn examples(&self) -> impl Iterator<Item = Action> {
        self.rules.iter().filter_map(NetworkRule::example)
    }

    fn by_default(&self, rule: impl std::fmt::Display) -> Decision {
        let rule = rule.to_string();
        let preset = if rule.contains('/') { None } else { preset_for_index(&rule) };
        let preset =
            preset.map(|name| format!("for packages, use the preset \"{name}\", or else "));
        Decision::deny("network.default").because(format!(
            "no rule allows it; {}add \"{rule}\" to network.allow{}",
            preset.unwrap_or_default(),
            self.unset_services
        ))
    }

    /// A name that asks is looked up freely: nothing leaves the host before the connection.
    pub(crate) fn resolve(&self, name: &str) -> Decision {
        let host = Host::Name(name.into());
        let mut rules = self.rules.iter().filter(|rule| rule.covers_host(&host));
        let forbids = |rule: &&NetworkRule| rule.is_plain_denial() && rule.port().is_none();
        match (rules.clone().find(forbids), rules.find(|rule| rule.is_open())) {
            (Some(rule), _) => rule.decision.clone(),
            (None, Some(rule)) => Decision::allow(rule.decision.rule()),
            (None, None) => self.by_default(host),
        }
    }

    /// `of_registry` is what the rules on packages say, if they speak of this endpoint.
    pub(crate) fn connect(&self, endpoint: &Endpoint, of_registry: Option<Decision>) -> Decision {
        let Endpoint { host, port, address, .. } = endpoint;
        let hosts = [Some(host.clone()), address.map(Host::Address)];
        let forbids = |rule: &&NetworkRule| {
            rule.is_plain_denial() && hosts.iter().flatten().any(|host| rule.covers(host, *port))
        };
        if let Some(rule) = self.rules.iter().find(forbids) {
            return rule.decision.clone();
        }
        let covering: Vec<_> = self.rules.iter().filter(|rule| rule.covers(host, *port)).collect();
        // Where each request is decided on, the connection needs no verdict of its own.
        let decision = match covering.iter().any(|rule| rule.is_on_requests()) {
            _ if of_registry.is_some() => of_registry,
            true => (covering.iter().find(|rule| rule.opens(*port)))
                .map(|rule| Decision::allow(rule.decision.rule())),
            false => choose(&covering, *port, None),
        };
        decision.unwrap_or_else(|| self.by_default(suggested(endpoint)))
    }

    /// Servers read an odd path in different ways, so the strictest reading counts.
    pub(crate) fn request(&self, request: &HttpRequest, of_registry: Option<Decision>) -> Decision {
        let Endpoint { host, port, .. } = &request.endpoint;
        let covering = self.rules.iter().filter(|rule| rule.covers(host, *port));
        let kind = LazyCell::new(|| Kind::of(request));
        let covering: Vec<_> =
            covering.filter(|rule| rule.covers_method(request, || *kind)).collect();
        let has_paths = covering.iter().any(|rule| rule.has_path());
        let path = Readings::of(if has_paths { &request.path } else { "" });
        let decide = |reading| {
            let matches = |rule: &&NetworkRule| rule.covers_path(&request.path, &path, reading);
            let matching: Vec<_> = covering.iter().copied().filter(matches).collect();
            choose(&matching, *port, of_registry.as_ref()).unwrap_or_else(|| {
                let operation = request.operation.iter().map(|name| format!(" {name}"));
                let place = suggested(&request.endpoint);
                let operation: String = operation.into_iter().collect();
                self.by_default(format_args!(
                    "{} {place}{}{operation}",
                    request.method, request.path
                ))
            })
        };
        (1..if has_paths { READINGS } else { 1 }).map(decide).fold(decide(0), stricter)
    }
}

/// The preset for the packages that a host seems to have. An index leads to further hosts, which only its
/// preset knows.
pub(crate) fn preset_for_index(host: &str) -> Option<&'static str> {
    let labels = [
        ("pypi", "pypi"),
        ("npm", "npm"),
        ("crates", "crates"),
        ("debian", "debian"),
        ("golang", "go"),
    ];
    let has_label = |start: &str| host.split('.').any(|label| label.starts_with(start));
    labels.into_iter().find(|(start, _)| has_label(start)).map(|(_, preset)| preset)
}

fn stricter(first: Decision, second: Decision) -> Decision {
    if second.verdict() > first.verdict() { second } else { first }
}

/// The endpoint, as a rule would name it.
pub(crate) fn suggested(endpoint: &Endpoint) -> String {
    match endpoint.port {
        80 | 443 => endpoint.host.to_string(),
        _ => endpoint.to_string(),
    }
}

/// Deny wins. A rule that asks yields only to one that is narrower in every respect.
fn choose(
    matching: &[&NetworkRule],
    port: u16,
    of_registry: Option<&Decision>,
) -> Option<Decision> {
    let with = |verdict| matching.iter().filter(move |rule| rule.decision.verdict() == verdict);
    if let Some(rule) = with(Verdict::Deny).next() {
        return Some(rule.decision.clone());
    }
    let allowing = || with(Verdict::Allow).filter(|rule| rule.opens(port));
    let asking =
        with(Verdict::Ask).filter(|ask| !allowing().any(|allow| allow.is_narrower_than(ask)));
    let is_open = of_registry.is_some() || matching.iter().any(|rule| rule.opens(port));
    let chosen = asking
        .max_by_key(|rule| rule.narrowness())
        .or_else(|| allowing().max_by_key(|rule| rule.narrowness()));
    let decision = chosen.filter(|_| is_open).map(|rule| rule.decision.clone());
    of_registry.cloned().into_iter().chain(decision).reduce(stricter)
}
