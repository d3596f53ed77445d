//! HashiCorp Vault, and OpenBao.

use std::path::Path;

use cofferdam_core::{
    BoxError, CredentialBroker, ExposeSecret, Lease, LeaseRequest, Result, SecretString,
    async_trait,
};
use reqwest::Method;
use serde_json::{Map, Value, json};

use crate::api::{Api, check_scope, in_seconds, required, send_json, setting};

/// Reads a path of Vault's API: `vault:secret/data/web` or `vault:database/creds/reader`.
///
/// `scope.field` picks one of several values. A dynamic secret is renewed, and really revoked.
#[derive(Debug, Clone)]
pub struct VaultBroker {
    api: Api,
    token: SecretString,
    namespace: Option<String>,
}

impl VaultBroker {
    /// The Vault at this address.
    pub fn new(address: &str, token: impl Into<SecretString>) -> Result<Self> {
        Ok(Self { api: Api::new(address, None)?, token: token.into(), namespace: None })
    }

    /// Sets the broker up from `VAULT_ADDR` and `VAULT_TOKEN`, and from `VAULT_NAMESPACE` and
    /// `VAULT_CACERT` if they are set.
    pub fn from_env() -> Result<Self> {
        let address = required("Vault", "VAULT_ADDR")?;
        let ca = setting("VAULT_CACERT");
        let api = Api::new(address.expose_secret(), ca.as_deref().map(Path::new))?;
        Ok(Self {
            api,
            token: required("Vault", "VAULT_TOKEN")?,
            namespace: setting("VAULT_NAMESPACE"),
        })
    }

    /// Also trusts the roots in this PEM file.
    pub fn with_ca(self, file: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { api: Api::new(self.api.url.as_str(), Some(file.as_ref()))?, ..self })
    }

    async fn call(&self, path: &str, body: Option<Value>) -> Result<Value, BoxError> {
        let method = if body.is_some() { Method::PUT } else { Method::GET };
        let request = self.api.request(method, &format!("/v1/{}", path.trim_matches('/')));
        let mut request = request.header("x-vault-token", self.token.expose_secret());
        if let Some(namespace) = &self.namespace {
            request = request.header("x-vault-namespace", namespace);
        }
        send_json("Vault", request, body).await
    }

    /// Returns the seconds that the lease has left.
    async fn extend(&self, id: &str, request: &LeaseRequest) -> Result<u64, BoxError> {
        let body = json!({ "lease_id": id, "increment": request.ttl.as_secs() });
        Ok(self.call("sys/leases/renew", Some(body)).await?["lease_duration"].as_u64().unwrap_or(0))
    }
}

fn pick<'a>(data: &'a Map<String, Value>, wanted: Option<&str>) -> Result<&'a str, BoxError> {
    let usual = || ["password", "secret_key", "token"].iter().find_map(|key| data.get(*key));
    let found = match wanted {
        Some(key) => data.get(key),
        None => usual().or(data.values().next().filter(|_| data.len() == 1)),
    };
    found.and_then(Value::as_str).ok_or_else(|| {
        let keys = data.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        format!("set scope.field to one of the secret's fields: {keys}").into()
    })
}

#[async_trait]
impl CredentialBroker for VaultBroker {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        check_scope(request, &["field"])?;
        let answer = self.call(&request.target, None).await?;
        let data = &answer["data"];
        // Version 2 of the KV engine wraps it once more.
        let data = if data["metadata"].is_object() { &data["data"] } else { data };
        let id = answer["lease_id"].as_str().filter(|id| !id.is_empty());
        let fields = data.as_object().ok_or_else(|| {
            let warning = answer["warnings"][0].as_str().map(|warning| format!(": {warning:.300}"));
            format!("Vault's answer has no data{}", warning.unwrap_or_default())
        })?;
        let secret = pick(fields, request.scope.get("field").and_then(Value::as_str));
        let mut lease = Lease::new(*secret.as_ref().unwrap_or(&""));
        lease.id = id.map(Into::into);
        if let Err(error) = secret {
            // If this fails too, the lease ends when it expires.
            self.revoke(request, &lease).await.ok();
            return Err(error);
        }
        lease.user = data["username"].as_str().or(data["access_key"].as_str()).map(Into::into);
        lease.session_token = data["security_token"].as_str().map(Into::into);
        if let Some(id) = id
            && let Some(mut seconds) = answer["lease_duration"].as_u64()
        {
            // Shorten the lease, so that it ends on time even if this process dies.
            if seconds > request.ttl.as_secs() && answer["renewable"] == true {
                seconds = self.extend(id, request).await.unwrap_or(seconds);
            }
            lease.expires = in_seconds(Some(seconds));
        }
        Ok(lease)
    }

    async fn renew(
        &self,
        request: &LeaseRequest,
        lease: &Lease,
    ) -> Result<Option<Lease>, BoxError> {
        let Some(id) = &lease.id else { return Ok(None) };
        let seconds = self.extend(id, request).await?;
        let mut renewed = lease.clone();
        renewed.expires = in_seconds(Some(seconds));
        // Near the end of its longest life, it is time for another.
        Ok((2 * seconds >= request.ttl.as_secs()).then_some(renewed))
    }

    async fn revoke(&self, _request: &LeaseRequest, lease: &Lease) -> Result<bool, BoxError> {
        let Some(id) = &lease.id else { return Ok(false) };
        self.call("sys/leases/revoke", Some(json!({ "lease_id": id, "sync": true })))
            .await
            .map(|_| true)
    }

    fn revocable_at(&self, _request: &LeaseRequest, lease: &Lease) -> Option<String> {
        let namespace = self.namespace.as_ref().map(|name| format!(" in {name}"));
        lease.id.as_ref().map(|_| self.api.address() + &namespace.unwrap_or_default())
    }
}
