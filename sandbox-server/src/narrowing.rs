//! A client's own limit on the hosts that its sandbox reaches. It only takes away.

use std::sync::Arc;

use cofferdam::network::{Host, HostPattern};
use cofferdam::{Action, Decision, Policy, Result};

pub(crate) struct OnlyHosts {
    servers: Arc<dyn Policy>,
    hosts: Vec<HostPattern>,
}

impl OnlyHosts {
    pub(crate) fn new(servers: Arc<dyn Policy>, hosts: &[String]) -> Result<Self> {
        let hosts = hosts.iter().map(|host| host.parse()).collect::<Result<_>>()?;
        Ok(Self { servers, hosts })
    }

    fn covers(&self, action: &Action) -> bool {
        let endpoint = match action {
            Action::Connect(endpoint) => endpoint,
            Action::Request(request) => &request.endpoint,
            Action::Resolve(name) => {
                let is_covered =
                    |host: Host| self.hosts.iter().any(|pattern| pattern.matches_host(&host));
                return name.parse().is_ok_and(is_covered);
            }
            _ => return true,
        };
        self.hosts.iter().any(|pattern| pattern.matches(&endpoint.host, endpoint.port))
    }
}

impl Policy for OnlyHosts {
    fn decide(&self, action: &Action) -> Decision {
        if self.covers(action) {
            return self.servers.decide(action);
        }
        Decision::deny("client.network")
            .because("the client that made this sandbox has not allowed it")
    }

    fn base(&self) -> Option<&dyn Policy> {
        Some(&*self.servers)
    }

    fn fingerprint(&self) -> Option<String> {
        let hosts: Vec<_> = self.hosts.iter().map(ToString::to_string).collect();
        Some(format!("only [{}] within {}", hosts.join(" "), self.servers.fingerprint()?))
    }
}
