//! A port of the sandbox on the host's loopback.

use std::fmt;
use std::net::SocketAddr;

/// A port of the sandbox that the host's programs can reach. Dropping it closes it, with all of its
/// connections.
#[must_use = "dropping it closes the port"]
pub struct ForwardedPort {
    address: SocketAddr,
    _listener: Box<dyn Send + Sync>,
}

impl ForwardedPort {
    /// Where it listens, and a value that stops it when dropped. This is for backends.
    pub fn new(address: SocketAddr, listener: impl Send + Sync + 'static) -> Self {
        Self { address, _listener: Box::new(listener) }
    }

    /// Where it listens on the host.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl fmt::Debug for ForwardedPort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("ForwardedPort").field(&self.address).finish()
    }
}
