//! Tokens of a Kubernetes service account.

use std::path::Path;
use std::sync::Arc;

use cofferdam_core::{
    BoxError, CredentialBroker, ExposeSecret, Lease, LeaseRequest, Result, SecretString,
    async_trait,
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::api::{Api, check_scope, field, segment, send_json, setting, timestamp};
use crate::local;

const OWN_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The API server refuses less.
const SHORTEST_SECONDS: u64 = 600;

/// Issues a token by TokenRequest: `kubernetes:NAMESPACE/SERVICE-ACCOUNT`.
///
/// `scope.audiences` may name whom it is for. It cannot be revoked, and lasts ten minutes or more.
#[derive(Debug, Clone)]
pub struct KubernetesBroker {
    api: Api,
    /// This is `None` in a pod, whose token is read anew each time because it rotates.
    token: Option<SecretString>,
}

impl KubernetesBroker {
    /// The API server at this address, with a token that may create `serviceaccounts/token`.
    pub fn new(server: &str, token: impl Into<SecretString>) -> Result<Self> {
        Ok(Self { api: Api::new(server, None)?, token: Some(token.into()) })
    }

    /// Also trusts the roots in this PEM file.
    pub fn with_ca(self, file: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { api: Api::new(self.api.url.as_str(), Some(file.as_ref()))?, ..self })
    }
}

/// In a pod, the broker uses the pod's account. Elsewhere it runs kubectl, which knows every way
/// that a kubeconfig can log in.
pub(crate) fn from_env() -> Result<Arc<dyn CredentialBroker>> {
    let Some(host) = setting("KUBERNETES_SERVICE_HOST").filter(|_| setting("KUBECONFIG").is_none())
    else {
        return Ok(Arc::new(Kubectl));
    };
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let server =
        format!("https://{host}:{}", setting("KUBERNETES_SERVICE_PORT").unwrap_or("443".into()));
    let api = Api::new(&server, Some(&Path::new(OWN_ACCOUNT).join("ca.crt")))?;
    Ok(Arc::new(KubernetesBroker { api, token: None }))
}

fn account(request: &LeaseRequest) -> Result<(&str, &str), BoxError> {
    check_scope(request, &["audiences"])?;
    let (namespace, name) =
        request.target.split_once('/').ok_or("write kubernetes:NAMESPACE/SERVICE-ACCOUNT")?;
    Ok((segment(namespace)?, segment(name)?))
}

fn seconds(request: &LeaseRequest) -> u64 {
    request.ttl.as_secs().max(SHORTEST_SECONDS)
}

fn lease(answer: &Value) -> Result<Lease, BoxError> {
    let mut lease = Lease::new(field(answer, "/status/token")?);
    lease.expires = Some(timestamp(field(answer, "/status/expirationTimestamp")?)?);
    Ok(lease)
}

#[async_trait]
impl CredentialBroker for KubernetesBroker {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        let (namespace, name) = account(request)?;
        let token = match &self.token {
            Some(token) => token.clone(),
            None => local::file(&format!("{OWN_ACCOUNT}/token")).await?,
        };
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let spec = json!({ "audiences": request.scope.get("audiences"), "expirationSeconds": seconds(request) });
        let body = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec });
        let call = self.api.request(Method::POST, &path).bearer_auth(token.expose_secret());
        lease(&send_json("Kubernetes", call, Some(body)).await?)
    }
}

struct Kubectl;

#[async_trait]
impl CredentialBroker for Kubectl {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        let (namespace, name) = account(request)?;
        let audiences: Vec<String> = request
            .scope
            .get("audiences")
            .cloned()
            .map_or(Ok(Vec::new()), serde_json::from_value)?;
        let mut kubectl = tokio::process::Command::new("kubectl");
        kubectl.args(["create", "token", "--output=json", &format!("--namespace={namespace}")]);
        kubectl.args(audiences.iter().map(|audience| format!("--audience={audience}")));
        kubectl.args([&format!("--duration={}s", seconds(request)), name]);
        let output =
            local::output(&mut kubectl).await.map_err(|error| format!("kubectl: {error}"))?;
        lease(
            &serde_json::from_str(output.expose_secret())
                .map_err(|_| "kubectl did not answer in JSON")?,
        )
    }
}
