//! Lending out secrets.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use secrecy::SecretString;
use serde_json::{Map, Value};

use crate::network::HostPattern;
use crate::{BoxError, Identity};

/// Issues credentials for one task, a scope and a limited time.
///
/// No error of its own may hold a secret: the sandbox gets to read it.
#[async_trait]
pub trait CredentialBroker: Send + Sync {
    /// Issues a lease.
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError>;

    /// Extends a lease, and returns what replaces it. With none, as by default, another is issued.
    async fn renew(
        &self,
        _request: &LeaseRequest,
        _lease: &Lease,
    ) -> Result<Option<Lease>, BoxError> {
        Ok(None)
    }

    /// Makes a lease worthless, and says whether the provider can. By default it cannot.
    async fn revoke(&self, _request: &LeaseRequest, _lease: &Lease) -> Result<bool, BoxError> {
        Ok(false)
    }

    /// Where a lease can be revoked, such as its provider's address. By default, nowhere.
    ///
    /// Such a lease is noted in a private file in memory, so that another process can revoke it if
    /// this one is killed. The note has the lease's id or, only if it has none, its secret.
    fn revocable_at(&self, _request: &LeaseRequest, _lease: &Lease) -> Option<String> {
        None
    }
}

#[async_trait]
impl<B: CredentialBroker + ?Sized> CredentialBroker for Arc<B> {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        B::issue(self, request).await
    }

    async fn renew(
        &self,
        request: &LeaseRequest,
        lease: &Lease,
    ) -> Result<Option<Lease>, BoxError> {
        B::renew(self, request, lease).await
    }

    async fn revoke(&self, request: &LeaseRequest, lease: &Lease) -> Result<bool, BoxError> {
        B::revoke(self, request, lease).await
    }

    fn revocable_at(&self, request: &LeaseRequest, lease: &Lease) -> Option<String> {
        B::revocable_at(self, request, lease)
    }
}

/// A credential that a policy lets a sandbox use: a `[credentials.NAME]` table.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Credential {
    /// The credential's name.
    pub name: String,
    /// A broker's name, and after a colon what to ask it for, as in `env:GITHUB_TOKEN`.
    pub source: String,
    /// What else the broker is told, such as the permissions to narrow it to.
    pub scope: Map<String, Value>,
    /// The only places where the real value goes. A pattern with no port covers all ports.
    pub hosts: Vec<HostPattern>,
    /// How it gets there.
    pub attach: Attach,
    /// The variable that holds its placeholder, or its value if it is exposed.
    pub env: Option<String>,
    /// The user that it belongs to, if its lease names none.
    pub user: Option<String>,
    /// The variable that holds the user's name, if it is exposed.
    pub user_env: Option<String>,
    /// How long one lease lasts.
    pub ttl: Duration,
    /// Whether its first use needs approval.
    pub ask: bool,
    /// Whether it may cross a network without TLS.
    pub plain_http: bool,
}

impl Credential {
    /// A credential that goes nowhere yet, in leases of fifteen minutes.
    pub fn new(name: impl Into<String>, source: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            source: source.into(),
            scope: Map::new(),
            hosts: Vec::new(),
            attach: Attach::Auto,
            env: None,
            user: None,
            user_env: None,
            ttl: Duration::from_secs(15 * 60),
            ask: false,
            plain_http: false,
        }
    }

    /// The two parts of its source.
    pub fn broker_and_target(&self) -> (&str, &str) {
        self.source.split_once(':').unwrap_or((&self.source, ""))
    }
}

/// How a credential's real value gets to its host.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attach {
    /// The secret replaces its placeholder in a header for keys or tokens. If the request has no
    /// placeholder, the secret is sent as basic authentication for git, and otherwise as a bearer
    /// token.
    Auto,
    /// The secret is sent as a bearer token.
    Bearer,
    /// The secret is the password of basic authentication.
    Basic,
    /// The secret is sent as the header of this name.
    Header(String),
    /// The secret is sent as the query parameter of this name.
    Query(String),
    /// The secret signs the request with AWS Signature Version 4.
    SigV4,
    /// The sandbox holds the real value, which is redacted from output and logs.
    Expose,
}

/// What a broker is asked for.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LeaseRequest {
    /// Who it is for.
    pub identity: Identity,
    /// The credential's name.
    pub name: String,
    /// What follows the broker's name in the credential's source.
    pub target: String,
    /// The credential's scope.
    pub scope: Map<String, Value>,
    /// How long it should last.
    pub ttl: Duration,
}

impl LeaseRequest {
    /// A request, as the gateway makes one. Useful for testing a broker.
    pub fn new(identity: Identity, credential: &Credential) -> Self {
        Self {
            identity,
            name: credential.name.clone(),
            target: credential.broker_and_target().1.into(),
            scope: credential.scope.clone(),
            ttl: credential.ttl,
        }
    }
}

/// A credential on loan.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Lease {
    /// The secret.
    pub secret: SecretString,
    /// The user that it belongs to; for AWS, the access key's id.
    pub user: Option<String>,
    /// AWS's session token.
    pub session_token: Option<SecretString>,
    /// When it stops working, if ever.
    pub expires: Option<SystemTime>,
    /// The provider's name for the lease, for renewing and revoking it.
    pub id: Option<String>,
}

impl Lease {
    /// A lease with no end and no name.
    pub fn new(secret: impl Into<SecretString>) -> Self {
        Self { secret: secret.into(), user: None, session_token: None, expires: None, id: None }
    }
}
