//! Calls to a hosted service, such as Slack, a collector or a vault. It may use only the core crate.
//!
//! This crate serves cofferdam's other crates, and changes with them.
#![forbid(unsafe_code)]

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use cofferdam_core::{BoxError, Error, Result};
use reqwest::header::HeaderMap;
use reqwest::{Client, ClientBuilder, RequestBuilder, StatusCode, Url};

const LARGEST_ANSWER: usize = 1 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(100);

/// The start of a client. It follows no redirect, which could take a login elsewhere.
pub fn client() -> ClientBuilder {
    Client::builder().user_agent("cofferdam").redirect(reqwest::redirect::Policy::none())
}

/// Whether the address is on this machine.
pub fn is_local(url: &Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

/// Reads an address to which commands and tokens can go without crossing a network in the clear.
pub fn private_url(what: &'static str, text: &str) -> Result<Url> {
    let is_private =
        |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && is_local(url));
    let url = Url::parse(text.trim()).ok().filter(is_private);
    url.ok_or_else(|| Error::invalid(what, "it must start with https://, unless it is on loopback"))
}

/// All that a service has answered.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    /// The pause that the service asks for.
    pub fn retry_after(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.headers.get("retry-after")?.to_str().ok()?.parse().ok()?))
    }
}

/// A service, and when a request to it is sent again.
#[derive(Debug, Clone, Copy)]
pub struct Service<'a> {
    /// What messages call it.
    pub name: &'a str,
    /// How often a request is sent again.
    pub retries: usize,
    /// If the service asks for a longer pause, its answer stands.
    pub longest_pause: Duration,
    /// Whether an answer means that a later attempt may do.
    pub is_busy: fn(&Answer) -> bool,
    /// Whether a request that may have arrived can be sent again.
    pub takes_repeats: bool,
}

impl Service<'_> {
    /// Returns the last answer, whatever its status.
    pub async fn send(&self, request: RequestBuilder) -> Result<Answer, BoxError> {
        // A busy answer travels as a failure, and each failure with the least pause before another attempt.
        let attempt = || async {
            let unfit = || (None, Err("its secret cannot stand in a request".into()));
            match receive(request.try_clone().ok_or_else(unfit)?).await {
                Ok(Some(busy)) if (self.is_busy)(&busy) => {
                    Err((Some(busy.retry_after().unwrap_or_default()), Ok(busy)))
                }
                Ok(Some(answer)) => Ok(answer),
                Ok(None) => {
                    Err((None, Err(format!("the answer of {} exceeds 1 MiB", self.name).into())))
                }
                Err(error) => {
                    let pause =
                        (error.is_connect() || self.takes_repeats).then_some(Duration::ZERO);
                    let cause = root_cause(&error.without_url());
                    Err((pause, Err(format!("cannot reach {}: {cause}", self.name).into())))
                }
            }
        };
        let backoff =
            ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(self.retries);
        let attempts = attempt.retry(backoff).adjust(|(asked, _), pause| {
            Some(asked.filter(|asked| *asked <= self.longest_pause)?.max(pause?))
        });
        attempts.await.or_else(|(_, last)| last)
    }
}

/// Returns `None` if the answer is too large.
async fn receive(request: RequestBuilder) -> reqwest::Result<Option<Answer>> {
    let mut response = request.send().await?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > LARGEST_ANSWER {
            return Ok(None);
        }
    }
    Ok(Some(Answer { status: response.status(), headers: response.headers().clone(), body }))
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
