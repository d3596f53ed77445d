//! What the brokers on HTTP share.

use std::path::Path;
use std::time::{Duration, SystemTime};

use cofferdam_core::{BoxError, Error, LeaseRequest, Result, SecretString};
use cofferdam_service::{Answer, Service, is_local, private_url};
use reqwest::{Certificate, Client, Method, RequestBuilder, Url};
use serde_json::Value;

/// A provider's address, and a client for it.
#[derive(Debug, Clone)]
pub(crate) struct Api {
    pub(crate) url: Url,
    client: Client,
}

impl Api {
    pub(crate) fn new(address: &str, ca: Option<&Path>) -> Result<Self> {
        let url = private_url("address of a provider", address)?;
        let builder = cofferdam_service::client()
            .tls_certs_merge(ca.map(roots).transpose()?.unwrap_or_default())
            .timeout(Duration::from_secs(10))
            // A lease may have to be revoked after the runtime that issued it has gone.
            .pool_max_idle_per_host(0);
        let builder = if is_local(&url) { builder.no_proxy() } else { builder };
        Ok(Self { url, client: builder.build().map_err(Error::other)? })
    }

    /// The address without any login, so that it can stand in a message.
    pub(crate) fn address(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path().trim_end_matches('/')
    }

    /// `path` is empty, or starts with a slash.
    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let base = if path.is_empty() {
            self.url.as_str()
        } else {
            self.url.as_str().trim_end_matches('/')
        };
        self.client.request(method, format!("{base}{path}"))
    }
}

fn roots(file: &Path) -> Result<Vec<Certificate>> {
    let pem = std::fs::read(file).map_err(|error| Error::io("read the roots in", file, error))?;
    let roots = Certificate::from_pem_bundle(&pem).ok().filter(|roots| !roots.is_empty());
    roots.ok_or_else(|| {
        Error::invalid("roots", format!("{} holds no PEM certificate", file.display()))
    })
}

/// Tries again where the provider cannot have acted. Any status but success is an error.
pub(crate) async fn send(name: &str, request: RequestBuilder) -> Result<Vec<u8>, BoxError> {
    let longest_pause = Duration::from_secs(5);
    let service = Service { name, retries: 2, longest_pause, is_busy, takes_repeats: false };
    let Answer { status, body, .. } = service.send(request).await?;
    if !status.is_success() {
        return Err(format!("{name} answered {status}{}", error_message(&body)).into());
    }
    Ok(body)
}

/// STS says that it throttles with status 400.
fn is_busy(answer: &Answer) -> bool {
    let body = String::from_utf8_lossy(&answer.body);
    let is_throttled = xml_field(&body, "Code").is_some_and(|code| code.starts_with("Throttl"));
    matches!(answer.status.as_u16(), 429 | 503) || (answer.status.is_client_error() && is_throttled)
}

pub(crate) async fn send_json(
    provider: &str,
    request: RequestBuilder,
    body: Option<Value>,
) -> Result<Value, BoxError> {
    let request = match body {
        Some(body) => request.header("content-type", "application/json").body(body.to_string()),
        None => request,
    };
    match &send(provider, request).await?[..] {
        [] => Ok(Value::Null),
        bytes => serde_json::from_slice(bytes)
            .map_err(|_| format!("{provider} did not answer in JSON").into()),
    }
}

/// Takes only the fields in which providers explain themselves, because the rest could repeat our
/// own login.
fn error_message(body: &[u8]) -> String {
    let json = serde_json::from_slice(body).unwrap_or(Value::Null);
    let text = String::from_utf8_lossy(body);
    let in_json = ["/errors/0", "/warnings/0", "/message", "/error"]
        .iter()
        .find_map(|key| json.pointer(key)?.as_str());
    // After its first line, STS's message about a wrong signature quotes the request.
    let in_xml =
        [xml_field(&text, "Code"), xml_field(&text, "Message").and_then(|it| it.lines().next())];
    let said = if in_json.is_some() { [in_json, None] } else { in_xml };
    said.into_iter().flatten().map(|said| format!(": {:.300}", said.trim())).collect()
}

fn xml_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}

pub(crate) fn field<'a>(answer: &'a Value, pointer: &str) -> Result<&'a str, BoxError> {
    let found = answer.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
    found.ok_or_else(|| format!("the provider's answer has no {}", &pointer[1..]).into())
}

pub(crate) fn timestamp(text: &str) -> Result<SystemTime, BoxError> {
    humantime::parse_rfc3339_weak(text.trim_end_matches("+00:00"))
        .map_err(|_| "the provider's answer has no readable expiry".into())
}

pub(crate) fn in_seconds(seconds: Option<u64>) -> Option<SystemTime> {
    SystemTime::now().checked_add(Duration::from_secs(seconds?))
}

/// A misspelt key would otherwise leave a lease wider than its writer meant.
pub(crate) fn check_scope(request: &LeaseRequest, known: &[&str]) -> Result<(), BoxError> {
    match request.scope.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(format!(
            "its scope has the unknown key \"{key}\"; choose from {}",
            known.join(", ")
        )
        .into()),
        None => Ok(()),
    }
}

/// A name that goes into a URL's path.
pub(crate) fn segment(name: &str) -> Result<&str, BoxError> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && !name.trim_matches('.').is_empty() && !name.starts_with('-') {
        Ok(name)
    } else {
        Err(format!("\"{name}\" is no name").into())
    }
}

pub(crate) fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(crate) fn required(provider: &str, name: &str) -> Result<SecretString> {
    crate::local::variable(name).map_err(|error| Error::Unavailable {
        reason: format!("cannot use {provider}: {error}"),
        fix: "set it, or give the builder a broker".into(),
    })
}
