//! The host's resolver and proxy settings.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use cofferdam_runtime::network::{Endpoint, Resolver};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

pub(crate) struct Dialler {
    resolver: Option<Arc<dyn Resolver>>,
    proxies: OnceLock<Matcher>,
}

impl Dialler {
    pub(crate) fn new(resolver: Option<Arc<dyn Resolver>>) -> Self {
        Self { resolver, proxies: OnceLock::new() }
    }

    pub(crate) async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        match &self.resolver {
            Some(resolver) => resolver.resolve(name).await,
            None => Ok(tokio::net::lookup_host((name, 0)).await?.map(|found| found.ip()).collect()),
        }
    }

    pub(crate) fn proxy(&self, endpoint: &Endpoint) -> Option<Intercept> {
        let scheme = if endpoint.port == 80 { "http" } else { "https" };
        self.proxies
            .get_or_init(Matcher::from_env)
            .intercept(&format!("{scheme}://{endpoint}").parse().ok()?)
    }
}
