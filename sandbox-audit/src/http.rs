//! Sends records to a collector, in batches.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use cofferdam_core::{
    AuditRecord, AuditSink, BoxError, Error, ExposeSecret, Result, SecretString, async_trait,
};
use reqwest::{Client, StatusCode, Url};
use tokio::sync::oneshot;

const LARGEST_BATCH: usize = 500;
const RETRIES: usize = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Posts records as JSON Lines. An action waits until the collector has accepted its record.
///
/// Records that arrive while a request is under way go out together in the next. A request is tried
/// five times, so the collector may see a record twice: `sandbox` and `step` identify it.
#[derive(Debug)]
pub struct HttpSink {
    client: Client,
    url: Url,
    token: Option<SecretString>,
    queue: Mutex<Vec<Queued>>,
    turn: tokio::sync::Mutex<()>,
}

#[derive(Debug)]
struct Queued {
    line: Vec<u8>,
    done: oneshot::Sender<Result<(), String>>,
}

struct PostFailure {
    message: String,
    is_transient: bool,
    retry_after: Option<Duration>,
}

impl HttpSink {
    /// A sink that posts to this URL.
    pub fn new(url: &str) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| url.scheme().starts_with("http"));
        let url = url.ok_or_else(|| {
            Error::invalid("collector URL", "it must start with https:// or http://")
        })?;
        let client = Client::builder()
            .timeout(Duration::from_secs(10))
            .redirect(reqwest::redirect::Policy::none())
            .build();
        Ok(Self {
            client: client.map_err(|error| Error::Other(error.into()))?,
            url,
            token: None,
            queue: Mutex::default(),
            turn: Default::default(),
        })
    }

    /// Sends this bearer token with each request.
    #[must_use]
    pub fn with_token(self, token: impl Into<SecretString>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    async fn post(&self, body: Vec<u8>) -> Result<(), String> {
        let backoff = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(RETRIES);
        (|| self.post_once(&body))
            .retry(backoff)
            .when(|failure| failure.is_transient)
            .adjust(|failure, pause| Some(failure.retry_after.unwrap_or(pause?).min(LONGEST_PAUSE)))
            .await
            .map_err(|failure| failure.message)
    }

    async fn post_once(&self, body: &[u8]) -> Result<(), PostFailure> {
        let mut request = self
            .client
            .post(self.url.clone())
            .header("content-type", "application/x-ndjson")
            .body(body.to_vec());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose_secret());
        }
        let response = request.send().await.map_err(|error| PostFailure {
            message: format!("cannot reach the collector: {}", error.without_url()),
            is_transient: true,
            retry_after: None,
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let is_busy =
            [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
        let retry_after = response.headers().get("retry-after");
        let seconds = retry_after.and_then(|value| value.to_str().ok()?.parse().ok());
        Err(PostFailure {
            message: format!("the collector answered {status}"),
            is_transient: status.is_server_error() || is_busy,
            retry_after: seconds.map(Duration::from_secs),
        })
    }
}

#[async_trait]
impl AuditSink for HttpSink {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        let queue = || self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let line = [serde_json::to_vec(record)?, vec![b'\n']].concat();
        loop {
            let (done, mut outcome) = oneshot::channel();
            queue().push(Queued { line: line.clone(), done });
            // Whoever gets the turn sends for all who wait.
            let sending = async {
                loop {
                    let _turn = self.turn.lock().await;
                    let batch: Vec<_> = {
                        let mut queue = queue();
                        let count = queue.len().min(LARGEST_BATCH);
                        queue.drain(..count).collect()
                    };
                    if !batch.is_empty() {
                        let result = self
                            .post(batch.iter().flat_map(|queued| queued.line.clone()).collect())
                            .await;
                        for queued in batch {
                            drop(queued.done.send(result.clone()));
                        }
                    }
                    tokio::task::yield_now().await;
                }
            };
            tokio::select! {
                biased;
                // An error means that the sender was cancelled, with our record in its batch.
                outcome = &mut outcome => if let Ok(result) = outcome { return Ok(result?) },
                () = sending => {}
            }
        }
    }
}
