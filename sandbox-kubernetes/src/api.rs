//! Calls to the API server, with bounded retries.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use cofferdam_runtime::{Error, PlatformProblem, Result};
use http_body_util::{BodyExt, Limited};
use hyper::{Method, Request};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::Value;

use crate::KubernetesBackend;

const RETRIES: usize = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_CALL: Duration = Duration::from_secs(60);
const LARGEST_ANSWER: usize = 256 << 20;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) client: Client,
    pub(crate) namespace: String,
    server: String,
}

/// A call that failed. Its code is 0 if no answer came.
pub(crate) struct Refusal {
    pub(crate) code: u16,
    pub(crate) message: String,
    retry_after: Duration,
}

impl From<kube::Error> for Refusal {
    fn from(error: kube::Error) -> Self {
        let (code, message) = match error {
            kube::Error::Api(status) => (status.code, status.message),
            other => {
                let causes =
                    std::iter::successors(Some(&other as &dyn std::error::Error), |error| {
                        error.source()
                    });
                (0, causes.last().map(ToString::to_string).unwrap_or_default())
            }
        };
        Self { code, message, retry_after: Duration::ZERO }
    }
}

impl Refusal {
    fn unanswered(cause: impl ToString) -> Self {
        Self { code: 0, message: cause.to_string(), retry_after: Duration::ZERO }
    }

    /// Pods that are created together race for their quota's counter.
    fn is_transient(&self) -> bool {
        let is_about_quota = self.message.contains("status unknown for quota")
            || (self.code == 409 && self.message.contains("resourcequotas"));
        is_about_quota || matches!(self.code, 0 | 429 | 500 | 502..=504)
    }
}

pub(crate) fn check_name(what: &'static str, name: &str) -> Result<()> {
    let is_plain =
        name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    if is_plain && (1..=63).contains(&name.len()) && name.trim_matches('-') == name {
        Ok(())
    } else {
        Err(Error::invalid(
            what,
            format!("\"{name:.80}\" must be up to 63 lowercase letters, digits and inner dashes"),
        ))
    }
}

impl Api {
    pub(crate) async fn connect(backend: &KubernetesBackend) -> Result<Self> {
        check_name("namespace", &backend.namespace)?;
        let unusable = |error: &dyn std::fmt::Display| Error::Unavailable {
            reason: format!("there is no usable kubeconfig ({error})"),
            fix: "set KUBECONFIG to one, or run in a pod that has a service account".into(),
        };
        let options = KubeConfigOptions { context: backend.context.clone(), ..Default::default() };
        let mut config = match (&backend.kubeconfig, &backend.context) {
            (None, None) => Config::infer().await.map_err(|error| unusable(&error))?,
            (file, _) => {
                let read = file
                    .as_ref()
                    .map_or_else(Kubeconfig::read, Kubeconfig::read_from)
                    .map_err(|error| unusable(&error))?;
                Config::from_custom_kubeconfig(read, &options)
                    .await
                    .map_err(|error| unusable(&error))?
            }
        };
        // The client's own retries can go on for many minutes.
        config.default_retry = false;
        let server = config.cluster_url.to_string();
        let client = Client::try_from(config).map_err(|error| unusable(&error))?;
        Ok(Self { client, namespace: backend.namespace.clone(), server })
    }

    /// The path of a kind of the core group, such as `pods`, with whatever follows it.
    pub(crate) fn core(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.namespace)
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value, Refusal> {
        self.call(Method::GET, path, &Value::Null).await
    }

    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Value, Refusal> {
        retry(|| async {
            let request = Request::builder()
                .method(&method)
                .uri(path)
                .header("content-type", "application/json");
            let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
            let response =
                self.client.send(request.body(body.into()).map_err(Refusal::unanswered)?).await?;
            let (head, body) = response.into_parts();
            let body = Limited::new(body, LARGEST_ANSWER)
                .collect()
                .await
                .map_err(Refusal::unanswered)?
                .to_bytes();
            let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
            if head.status.is_success() {
                return Ok(answer);
            }
            let seconds =
                head.headers.get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
            let message = answer["message"]
                .as_str()
                .map_or_else(|| String::from_utf8_lossy(&body), Into::into);
            let message = format!("{:.2000}", message.trim());
            let retry_after = Duration::from_secs(seconds.unwrap_or(0));
            Err(Refusal { code: head.status.as_u16(), message, retry_after })
        })
        .await
    }

    /// Removes a pod at once. One that is gone already is no error.
    pub(crate) async fn delete(&self, pod: &str) -> Result<()> {
        let path = self.core(&format!("pods/{pod}?gracePeriodSeconds=0"));
        match self.call(Method::DELETE, &path, &Value::Null).await {
            Err(refusal) if refusal.code != 404 => Err(self.explain(refusal)),
            _ => Ok(()),
        }
    }

    pub(crate) fn explain(&self, Refusal { code, message, .. }: Refusal) -> Error {
        let server = &self.server;
        let unavailable = |reason, fix: &str| Error::Unavailable { reason, fix: fix.into() };
        let platform = |problem| Error::Platform { problem, reason: message.clone() };
        match code {
            0 => unavailable(
                format!("cannot reach the cluster at {server} ({message})"),
                "check the kubeconfig and the network",
            ),
            401 => unavailable(
                format!("the cluster at {server} does not accept our login"),
                "log in again",
            ),
            404 if message.starts_with("namespaces ") => {
                unavailable(message, "apply what \"cofferdam kubernetes manifests\" prints")
            }
            403 if message.contains("exceeded quota") => platform(PlatformProblem::QuotaFull),
            429 => platform(PlatformProblem::Throttled),
            _ => platform(PlatformProblem::Refused),
        }
    }
}

pub(crate) async fn retry<T, F: Future<Output = Result<T, Refusal>>>(
    call: impl Fn() -> F,
) -> Result<T, Refusal> {
    // With jitter, sandboxes that were refused together do not return together.
    let backoff =
        ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(RETRIES).with_jitter();
    let attempt = || async {
        match tokio::time::timeout(LONGEST_CALL, call()).await {
            Ok(result) => result.map(Ok),
            // A call that has hung is not made again.
            Err(elapsed) => Ok(Err(Refusal::unanswered(elapsed))),
        }
    };
    attempt
        .retry(backoff)
        .when(Refusal::is_transient)
        .adjust(|refusal, pause| Some(pause?.max(refusal.retry_after).min(LONGEST_PAUSE)))
        .await?
}

cofferdam_runtime::debug_shows!(Api, server);
