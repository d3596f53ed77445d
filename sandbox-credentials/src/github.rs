//! Installation tokens of a GitHub App.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cofferdam_core::{
    BoxError, CredentialBroker, Error, ExposeSecret, Lease, LeaseRequest, Result, SecretString,
    async_trait,
};
use reqwest::Method;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use crate::api::{Api, check_scope, field, required, segment, send_json, setting, timestamp};

const PUBLIC_API: &str = "https://api.github.com";

/// Issues a token of the installation on an account: `github-app:acme`.
///
/// `scope.repositories` and `scope.permissions` narrow it, and must both be set. It is really revoked.
#[derive(Debug, Clone)]
pub struct GitHubAppBroker {
    api: Api,
    app: String,
    key: Arc<RsaKeyPair>,
}

impl GitHubAppBroker {
    /// The app with this id or client id, and this private key in PEM.
    pub fn new(app: impl Into<String>, key: impl Into<SecretString>) -> Result<Self> {
        let key = match PrivateKeyDer::from_pem_slice(key.into().expose_secret().as_bytes()) {
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            _ => None,
        };
        let key = key.ok_or_else(|| {
            Error::invalid("key of the GitHub App", "it is no RSA private key in PEM")
        })?;
        Ok(Self { api: Api::new(PUBLIC_API, None)?, app: app.into(), key: Arc::new(key) })
    }

    /// Sets the broker up from `GITHUB_APP_ID` and `GITHUB_APP_PRIVATE_KEY`, and from
    /// `GITHUB_API_URL` if it is set.
    pub fn from_env() -> Result<Self> {
        let app = required("a GitHub App", "GITHUB_APP_ID")?;
        let broker =
            Self::new(app.expose_secret(), required("a GitHub App", "GITHUB_APP_PRIVATE_KEY")?)?;
        setting("GITHUB_API_URL")
            .into_iter()
            .try_fold(broker, |broker, url| broker.with_api_url(&url))
    }

    /// Uses the API of a GitHub Enterprise Server.
    pub fn with_api_url(self, url: &str) -> Result<Self> {
        Ok(Self { api: Api::new(url, None)?, ..self })
    }

    /// The app's own token is valid from a minute ago, in case the clocks differ. GitHub allows it
    /// ten minutes.
    fn own_token(&self) -> Result<String, BoxError> {
        let now = UNIX_EPOCH.elapsed()?.as_secs();
        let parts = [
            json!({ "alg": "RS256", "typ": "JWT" }),
            json!({ "iat": now - 60, "exp": now + 300, "iss": self.app }),
        ];
        let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.key.public_modulus_len()];
        (self.key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature))
            .map_err(|_| "cannot sign with the app's key")?;
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        token: &str,
        body: Option<Value>,
    ) -> Result<Value, BoxError> {
        let request = self.api.request(method, path).bearer_auth(token);
        let request = request
            .header("accept", "application/vnd.github+json")
            .header("x-github-api-version", "2022-11-28");
        send_json("GitHub", request, body).await
    }
}

#[async_trait]
impl CredentialBroker for GitHubAppBroker {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        check_scope(request, &["repositories", "permissions"])?;
        let scope = Value::Object(request.scope.clone());
        let has_permissions = scope["permissions"].as_object().is_some_and(|it| !it.is_empty());
        let first = scope["repositories"][0].as_str().filter(|_| has_permissions);
        let first =
            first.ok_or("its scope must have a list of repositories and a table of permissions")?;
        let own = self.own_token()?;
        let path = format!("/repos/{}/{}/installation", segment(&request.target)?, segment(first)?);
        let id = self.call(Method::GET, &path, &own, None).await?["id"].as_u64();
        let path = format!(
            "/app/installations/{}/access_tokens",
            id.ok_or("GitHub named no installation")?
        );
        let answer = self.call(Method::POST, &path, &own, Some(scope)).await?;
        let mut lease = Lease::new(field(&answer, "/token")?);
        lease.expires = Some(timestamp(field(&answer, "/expires_at")?)?);
        Ok(lease)
    }

    async fn revoke(&self, _request: &LeaseRequest, lease: &Lease) -> Result<bool, BoxError> {
        self.call(Method::DELETE, "/installation/token", lease.secret.expose_secret(), None)
            .await
            .map(|_| true)
    }

    fn revocable_at(&self, _request: &LeaseRequest, _lease: &Lease) -> Option<String> {
        Some(self.api.address())
    }
}
