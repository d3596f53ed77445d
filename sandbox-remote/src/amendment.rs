//! Changes to what a served sandbox may do, which only its owner makes.

use cofferdam_runtime::{Result, async_trait};
use serde::{Deserialize, Serialize};

/// One change to a sandbox that exists already.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Amendment {
    /// Opens what a rule on the network names, or a preset of such rules.
    Allow(String),
    /// Closes what a rule on the network names, or takes back a preset that was allowed this way.
    Deny(String),
    /// Stops all use of the credential of this name.
    Revoke(String),
    /// Lets the host reach a port of the sandbox.
    Publish {
        /// The port on the host. With 0, a free one is picked.
        on_host: u16,
        /// The port in the sandbox.
        inside: u16,
    },
}

/// Carries out the amendments that a server's clients ask for.
#[async_trait]
pub trait Amender: Send + Sync {
    /// Returns once the amendment has taken effect.
    async fn amend(&self, amendment: Amendment) -> Result<()>;
}
