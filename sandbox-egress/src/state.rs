//! What all connections of one sandbox share.

use std::sync::Arc;

use cofferdam_runtime::backend::Traffic;
use cofferdam_runtime::network::{Endpoint, Host};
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
    pub(crate) tasks: TaskTracker,
    pub(crate) stop: CancellationToken,
    pub(crate) queries: Arc<Semaphore>,
}

impl GatewayState {
    pub(crate) fn endpoint(&self, host: Host, port: u16) -> Endpoint {
        let mut endpoint = Endpoint::new(host, port);
        endpoint.registry = self.registries.ecosystem_at(&endpoint);
        endpoint
    }
}
