//! What a policy says about the network, and the actions that happen on it.
//!
//! A [`Network`] tells the gateway how to prepare. Each name, connection and request is still put
//! to [`Policy::decide`](crate::Policy::decide).

mod host;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use async_trait::async_trait;
pub use host::{Host, HostPattern};
pub use traffic::{Ecosystem, Endpoint, HttpRequest, Package};

use crate::{ByteSize, Credential};

/// The name under which the gateway serves git remotes. No server has it.
pub const GIT_HOST: &str = "git.cofferdam.internal";

/// The rule that asks a person about a host which no other rule names. Its name is looked up freely, and the
/// question comes with the first connection, on whatever port.
pub const UNLISTED_HOST: &str = "network.unlisted";

/// The git remote that stands for the user's own repository.
pub const HOST_REMOTE: &str = "host";

/// How a sandbox reaches the network. The default one leads nowhere.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Network {
    /// The destinations that rules speak of.
    pub routes: Vec<Route>,
    /// Names whose address is not looked up.
    pub pins: BTreeMap<String, IpAddr>,
    /// The addresses of services, such as `kubernetes`, for setting up their clients.
    pub services: BTreeMap<String, String>,
    /// PEM files with more roots for upstream TLS.
    pub roots: Vec<PathBuf>,
    /// The credentials that the sandbox may use.
    pub credentials: Vec<Credential>,
    /// The addresses of each ecosystem's index. With none, the host's own client is asked.
    pub registries: BTreeMap<Ecosystem, Vec<String>>,
    /// The git remotes that rules open. The host talks to those in the sandbox's stead.
    pub remotes: BTreeSet<String>,
    /// How much traffic there may be.
    pub limits: TrafficLimits,
    /// Whether a policy that replaces this one may name addresses. The sandbox is then ready for that from its start.
    pub may_gain_addresses: bool,
}

impl Network {
    /// The routes to a host.
    pub fn routes_to<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = &'a Route> {
        self.routes.iter().filter(|route| route.to.matches_host(host))
    }

    /// What could lead past the ceiling counts only as the ceiling itself has it.
    pub(crate) fn beneath(mut self, mut ceiling: Self) -> Self {
        let private = |network: &Self| -> Vec<Host> {
            let routes = network.routes.iter().filter(|route| route.may_be_private);
            routes.filter_map(|route| route.to.exact()).collect()
        };
        let both = [private(&self), private(&ceiling)];
        self.routes.append(&mut ceiling.routes);
        for route in &mut self.routes {
            let is_in_both = |host| both.iter().all(|hosts| hosts.contains(&host));
            route.may_be_private &= route.to.exact().is_some_and(is_in_both);
        }
        self.credentials.retain(|credential| ceiling.credentials.contains(credential));
        self.remotes.retain(|remote| ceiling.remotes.contains(remote));
        self.registries.append(&mut ceiling.registries);
        let limits = self.limits.min(ceiling.limits);
        Self { pins: ceiling.pins, roots: ceiling.roots, limits, ..self }
    }
}

/// A destination that a rule speaks of.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Route {
    /// The hosts.
    pub to: HostPattern,
    /// Whether connections may be let through: to its port, or else to 80 and 443.
    pub is_open: bool,
    /// Whether each request must be seen: on its port, or else on all of them.
    pub is_inspected: bool,
    /// Whether its name may resolve to a private address.
    pub may_be_private: bool,
    /// Whether a rule must know if a request to it is a GraphQL query.
    pub has_graphql: bool,
}

impl Route {
    /// An open route that is not inspected. Only an exact name may be private.
    pub fn new(to: HostPattern) -> Self {
        Self {
            may_be_private: to.exact().is_some(),
            to,
            is_open: true,
            is_inspected: false,
            has_graphql: false,
        }
    }

    /// The ports that connections may be let through to.
    pub fn open_ports(&self) -> Vec<u16> {
        match self.to.port() {
            _ if !self.is_open => Vec::new(),
            Some(port) => vec![port],
            None => vec![80, 443],
        }
    }
}

/// Limits on all of a sandbox's traffic. One that is not set has its default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrafficLimits {
    /// Connections open at once: 1,024.
    pub connections: Option<u32>,
    /// Requests in a second, with a connection counting as its first: 50,000.
    pub rate: Option<u32>,
    /// Bytes sent in all: 10 GiB.
    pub sent: Option<ByteSize>,
}

impl TrafficLimits {
    /// Takes for each limit the lower of the values that were set.
    #[must_use]
    pub fn min(self, other: Self) -> Self {
        fn lower<T: Ord>(own: Option<T>, other: Option<T>) -> Option<T> {
            own.into_iter().chain(other).min()
        }
        Self {
            connections: lower(self.connections, other.connections),
            rate: lower(self.rate, other.rate),
            sent: lower(self.sent, other.sent),
        }
    }

    /// Takes each limit from this value if it was set, and otherwise from the other.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self {
            connections: self.connections.or(other.connections),
            rate: self.rate.or(other.rate),
            sent: self.sent.or(other.sent),
        }
    }
}

/// Looks up names for the gateway, in place of the system's resolver. It sees only permitted names.
#[async_trait]
pub trait Resolver: Send + Sync {
    /// The addresses of a name, best first.
    async fn resolve(&self, name: &str) -> std::io::Result<Vec<IpAddr>>;
}

#[async_trait]
impl<R: Resolver + ?Sized> Resolver for std::sync::Arc<R> {
    async fn resolve(&self, name: &str) -> std::io::Result<Vec<IpAddr>> {
        R::resolve(self, name).await
    }
}
