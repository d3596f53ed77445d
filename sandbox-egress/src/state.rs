//! What all connections of one sandbox share.

use std::sync::{Arc, OnceLock};

use cofferdam_runtime::backend::{GitRemotes, Traffic};
use cofferdam_runtime::network::{Endpoint, GIT_HOST, Host};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::dialler::Dialler;
use crate::leases::Leases;
use crate::meter::Meter;
use crate::names::Names;
use crate::packages::Registries;
use crate::tls::{Authority, Trust};

pub(crate) struct GatewayState {
    pub(crate) traffic: Traffic,
    pub(crate) names: Names,
    pub(crate) meter: Arc<Meter>,
    pub(crate) dialler: Dialler,
    pub(crate) authority: Authority,
    pub(crate) trust: Trust,
    pub(crate) leases: Arc<Leases>,
    pub(crate) registries: Registries,
    pub(crate) remotes: OnceLock<Arc<dyn GitRemotes>>,
    pub(crate) tasks: TaskTracker,
    pub(crate) stop: CancellationToken,
    pub(crate) queries: Arc<Semaphore>,
}

impl GatewayState {
    /// The git remotes, if this is the name under which they are served.
    pub(crate) fn remotes_at(&self, host: &Host) -> Option<&Arc<dyn GitRemotes>> {
        match host {
            Host::Name(name) if name == GIT_HOST => self.remotes.get(),
            _ => None,
        }
    }

    pub(crate) fn endpoint(&self, host: Host, port: u16) -> Endpoint {
        let mut endpoint = Endpoint::new(host, port);
        endpoint.registry = self.registries.ecosystem_at(&endpoint);
        endpoint
    }
}
