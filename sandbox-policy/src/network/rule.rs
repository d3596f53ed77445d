//! One rule: `[METHOD ]host[:port][/path][ Operation]`.

use std::collections::BTreeMap;

use cofferdam_core::network::{Endpoint, Host, HostPattern, HttpRequest, Route};
use cofferdam_core::{Action, Decision, Error, Verdict};

use super::kind::{Kind, mutation_in};
use super::path::Readings;
use crate::rule::{Written, nearest, word_matches};

const USUAL_METHODS: [&str; 7] = ["get", "head", "post", "put", "patch", "delete", "options"];
const RARE_METHODS: [&str; 11] = [
    "connect",
    "copy",
    "list",
    "lock",
    "mkcol",
    "move",
    "propfind",
    "proppatch",
    "query",
    "report",
    "unlock",
];

#[derive(Debug)]
pub(crate) struct NetworkRule {
    pub(super) decision: Decision,
    /// A rule on a service with no address opens nothing, and restricts every host.
    pub(super) unset_service: Option<String>,
    hosts: Option<HostPattern>,
    methods: Vec<String>,
    /// The path's pattern, and how many of its characters are literal.
    path: Option<(Readings, usize)>,
    /// A path that the pattern matches.
    example_path: String,
    operation: Option<String>,
    /// This is set if the operation names a kind of request.
    kind: Option<Kind>,
}

/// Splits `[scheme://]host[:port][/path]`.
pub(crate) fn parse_location(text: &str) -> Result<(HostPattern, &str), String> {
    let (usual_port, rest) =
        match text.split_once("://").filter(|(scheme, _)| !scheme.contains('/')) {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (Some(443), rest),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (Some(80), rest),
            Some(_) => return Err("write another protocol as host:port".into()),
            None => (None, text),
        };
    // The first slash may be that of a range.
    let cuts = || rest.match_indices('/').map(|(index, _)| index).chain([rest.len()]);
    let range = cuts().nth(1).filter(|&cut| rest[..cut].parse::<HostPattern>().is_ok());
    let (hosts, path) = rest.split_at(range.or(cuts().next()).unwrap_or(0));
    let mut hosts: HostPattern = hosts.parse().map_err(|error| match error {
        Error::Invalid { reason, .. } => reason,
        other => other.to_string(),
    })?;
    if hosts.port().is_none()
        && let Some(port) = usual_port
    {
        hosts = hosts.with_port(port);
    }
    let is_range_gone_wrong = hosts.addresses().is_some()
        && path
            .strip_prefix('/')
            .and_then(|rest| rest.split([':', '/']).next()?.parse::<u8>().ok())
            .is_some();
    match path {
        _ if is_range_gone_wrong => Err("it is no range like 10.0.0.0/8:5432".into()),
        _ if path.contains(['?', '#']) => Err("a rule cannot name a query".into()),
        _ => Ok((hosts, path)),
    }
}

fn parse_methods(text: &str) -> Result<Vec<String>, String> {
    let check = |method: &str| {
        let lower = method.to_lowercase();
        if USUAL_METHODS.iter().chain(&RARE_METHODS).any(|known| *known == lower) {
            return Ok(method.to_uppercase());
        }
        let near = nearest(method, USUAL_METHODS.into_iter());
        Err(near.map_or_else(
            || format!("\"{method}\" is no HTTP method; write [METHOD ]host[:port][/path]"),
            |near| format!("\"{method}\" is no HTTP method; did you mean {}?", near.to_uppercase()),
        ))
    };
    text.split(',').filter(|method| !method.is_empty() && *method != "*").map(check).collect()
}

impl NetworkRule {
    pub(crate) fn parse(
        written: &Written,
        services: &BTreeMap<String, String>,
    ) -> Result<Self, String> {
        let text = written.text.replace(", ", ",");
        let (methods, location, operation) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [location] => ("", location, None),
            [methods, location] => (methods, location, None),
            [methods, location, operation] => (methods, location, Some(operation)),
            _ => return Err("write [METHOD ]host[:port][/path]".into()),
        };
        let methods = parse_methods(methods)?;
        let service = location.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (hosts, path) = match service.map(|(name, path)| (services.get(name), path)) {
            Some((_, path)) if !path.is_empty() && !path.starts_with('/') => {
                return Err("only a path may follow a service".into());
            }
            Some((Some(address), path)) => {
                let (hosts, prefix) = parse_location(address)?;
                (Some(hosts), format!("{}{path}", prefix.trim_end_matches('/')))
            }
            Some((None, path)) => (None, path.into()),
            None => parse_location(location).map(|(hosts, path)| (Some(hosts), path.into()))?,
        };
        let is_any_path = ["", "/**"].contains(&&*path) || (path == "/" && methods.is_empty());
        Ok(Self {
            decision: written.decision(),
            unset_service: service.filter(|_| hosts.is_none()).map(|(name, _)| name.into()),
            hosts,
            methods,
            path: (!is_any_path).then(|| {
                (
                    Readings::of(&path),
                    2 * path.replace('*', "").len() + usize::from(!path.contains("**")),
                )
            }),
            example_path: format!("/{}", path.trim_start_matches('/').replace('*', "x")),
            operation: operation.map(Into::into),
            kind: operation.map(Kind::parse).transpose()?.flatten(),
        })
    }

    pub(super) fn routes(&self) -> Vec<Route> {
        let everywhere = ["*", "0.0.0.0/0", "::/0"].into_iter().filter(|_| self.restricts());
        let hosts = self
            .hosts
            .clone()
            .map_or_else(|| everywhere.flat_map(str::parse).collect(), |hosts| vec![hosts]);
        let route = |hosts| {
            let mut route = Route::new(hosts);
            route.is_open = self.is_open();
            route.is_inspected = self.is_on_requests();
            route.has_graphql = self.kind.is_some_and(Kind::is_graphql);
            route.may_be_private &= route.is_open;
            route
        };
        hosts.into_iter().map(route).collect()
    }

    /// Something that the rule lets through, unless it opens nothing.
    pub(super) fn example(&self) -> Option<Action> {
        if !self.is_open() {
            return None;
        }
        let hosts = self.hosts.as_ref()?;
        let endpoint = Endpoint::new(hosts.example(), hosts.port().unwrap_or(443));
        if !self.is_on_requests() || self.operation.is_some() {
            return Some(Action::Connect(endpoint));
        }
        let method = self.methods.first().map_or("GET", String::as_str);
        Some(Action::Request(HttpRequest::new(method, endpoint, &self.example_path)))
    }

    fn restricts(&self) -> bool {
        self.decision.verdict() != Verdict::Allow
    }

    pub(super) fn is_open(&self) -> bool {
        self.hosts.is_some() && self.decision.verdict() != Verdict::Deny
    }

    pub(super) fn is_on_requests(&self) -> bool {
        !self.methods.is_empty() || self.has_path() || self.operation.is_some()
    }

    pub(super) fn is_plain_denial(&self) -> bool {
        self.decision.verdict() == Verdict::Deny && !self.is_on_requests()
    }

    pub(super) fn has_path(&self) -> bool {
        self.path.is_some()
    }

    pub(super) fn port(&self) -> Option<u16> {
        self.hosts.as_ref()?.port()
    }

    /// A rule with no port opens 80 and 443, but restricts all ports.
    pub(super) fn opens(&self, port: u16) -> bool {
        self.is_open() && self.port().map_or([80, 443].contains(&port), |own| own == port)
    }

    pub(super) fn covers_host(&self, host: &Host) -> bool {
        self.hosts.as_ref().map_or(self.restricts(), |hosts| hosts.matches_host(host))
    }

    pub(super) fn covers(&self, host: &Host, port: u16) -> bool {
        self.covers_host(host) && self.port().is_none_or(|own| own == port)
    }

    /// With AWS, a GET can name any operation, so allowing a method allows no operation.
    pub(super) fn covers_method(
        &self,
        request: &HttpRequest,
        kind: impl Fn() -> Option<Kind>,
    ) -> bool {
        let is_method =
            |own: &String| *own == request.method || (own == "GET" && request.method == "HEAD");
        let is_operation = match (&self.operation, &request.operation) {
            _ if self.kind == Some(Kind::GraphqlQuery) => request.is_graphql_query,
            _ if self.kind == Some(Kind::GraphqlMutation) => self.covers_mutation(request),
            _ if self.kind.is_some() => self.kind == kind(),
            (Some(own), Some(name)) if self.restricts() => {
                word_matches(&own.to_lowercase(), &name.to_lowercase())
            }
            (Some(own), Some(name)) => word_matches(own, name),
            (Some(_), None) => false,
            (None, name) => name.is_none() || self.restricts() || self.methods.is_empty(),
        };
        is_operation && (self.methods.is_empty() || self.methods.iter().any(is_method))
    }

    /// A request whose mutations cannot be told could have any. So every denial covers it, but no other rule
    /// that names one.
    fn covers_mutation(&self, request: &HttpRequest) -> bool {
        match (self.operation.as_deref().and_then(mutation_in), &request.graphql_mutation) {
            _ if request.is_graphql_query => false,
            (None, _) => true,
            (Some(own), Some(name)) => word_matches(own, name),
            (Some(_), None) => self.decision.verdict() == Verdict::Deny,
        }
    }

    /// Many servers ignore letter case, so a rule that restricts does too.
    pub(super) fn covers_path(&self, text: &str, path: &Readings, reading: usize) -> bool {
        self.path
            .as_ref()
            .is_none_or(|(own, _)| !text.is_empty() && own.matches(path, reading, self.restricts()))
    }

    /// How narrow the rule is in its host, path, method and operation.
    pub(super) fn narrowness(&self) -> [usize; 4] {
        [
            self.hosts.as_ref().map_or(0, HostPattern::specificity),
            self.path.as_ref().map_or(0, |(_, literal)| *literal),
            if self.methods.is_empty() { 0 } else { usize::MAX - self.methods.len() },
            match &self.operation {
                None => 0,
                Some(word) if self.kind.is_some() => 1 + mutation_in(word).map_or(0, str::len),
                Some(name) => 1 + name.replace('*', "").len(),
            },
        ]
    }

    pub(super) fn is_narrower_than(&self, other: &Self) -> bool {
        let own = self.narrowness();
        let others = other.narrowness();
        let names_port = self.port().is_some() && other.port().is_none();
        (own != others || names_port) && own.iter().zip(others).all(|(own, other)| *own >= other)
    }
}
