//! A receipt for each lease that can be revoked, so that none outlives a process that is killed.
//!
//! A receipt may hold a secret, so it is kept in memory, in a directory that only its user can enter.

mod abandoned;
mod recording;

use std::path::Path;
use std::time::{Duration, SystemTime};

pub use abandoned::revoke_abandoned;
use cofferdam_core::{
    Credential, ExposeSecret, Identity, Lease, LeaseRequest, Result, SecretString,
};
pub use recording::broker;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const FILE: &str = "receipt.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Receipt {
    v: u32,
    broker: String,
    /// Another provider would not know the lease, and must not be shown its secret.
    provider: String,
    sandbox: u64,
    agent: String,
    task: String,
    name: String,
    target: String,
    scope: Map<String, Value>,
    ttl: Duration,
    id: Option<String>,
    secret: Option<String>,
    expires: Option<SystemTime>,
}

impl Receipt {
    fn new(broker: &str, provider: String, request: &LeaseRequest, lease: &Lease) -> Self {
        let LeaseRequest { identity, name, target, scope, ttl, .. } = request.clone();
        Self {
            v: VERSION,
            broker: broker.into(),
            provider,
            sandbox: identity.sandbox().as_u64(),
            agent: identity.agent().into(),
            task: identity.task().into(),
            name,
            target,
            scope,
            ttl,
            id: lease.id.clone(),
            secret: lease.id.is_none().then(|| lease.secret.expose_secret().into()),
            expires: lease.expires,
        }
    }

    /// Returns `None` if its owner died before writing it.
    fn read(directory: &Path) -> Result<Option<Self>, String> {
        let bytes = match std::fs::read(directory.join(FILE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
            other => other.map_err(|error| error.to_string())?,
        };
        if bytes.is_empty() {
            return Ok(None);
        }
        // The parser's own words could quote the secret.
        let receipt = serde_json::from_slice::<Self>(&bytes).ok().filter(|it| it.v == VERSION);
        receipt.map(Some).ok_or_else(|| "its receipt is damaged, or from a later release".into())
    }

    fn request(&self) -> Result<LeaseRequest> {
        let mut credential =
            Credential::new(&self.name, format!("{}:{}", self.broker, self.target));
        credential.scope = self.scope.clone();
        credential.ttl = self.ttl;
        let identity = Identity::new(&self.agent, &self.task)?.in_sandbox(self.sandbox);
        Ok(LeaseRequest::new(identity, &credential))
    }

    fn lease(&self) -> Lease {
        let mut lease = Lease::new(SecretString::from(self.secret.as_deref().unwrap_or_default()));
        lease.id = self.id.clone();
        lease.expires = self.expires;
        lease
    }
}

fn has_expired(lease: &Lease) -> bool {
    lease.expires.is_some_and(|end| end.elapsed().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receipt_has_the_secret_only_if_the_lease_has_no_id() {
        let identity = Identity::new("agent", "task").unwrap();
        let request = LeaseRequest::new(identity.clone(), &Credential::new("db", "vault:a/b"));
        let mut lease = Lease::new("HUSH");
        let text = |lease: &Lease| {
            serde_json::to_string(&Receipt::new("vault", "there".into(), &request, lease)).unwrap()
        };
        let receipt: Receipt = serde_json::from_str(&text(&lease)).unwrap();
        let again = receipt.request().unwrap();
        assert_eq!((again.identity, &*again.target), (identity, "a/b"));
        assert_eq!(receipt.lease().secret.expose_secret(), "HUSH");
        lease.id = Some("7".into());
        assert!(!text(&lease).contains("HUSH"));
    }
}
