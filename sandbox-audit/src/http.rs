//! Sends records to a collector, in batches.

use std::time::Duration;

use cofferdam_core::{
    AuditRecord, AuditSink, BoxError, Error, ExposeSecret, Result, SecretString, async_trait,
};
use cofferdam_service::Service;
use parking_lot::Mutex;
use reqwest::{Client, Url};
use tokio::sync::oneshot;

use crate::otlp;

const LARGEST_BATCH: usize = 500;
const COLLECTOR: Service<'static> = Service {
    name: "the collector",
    retries: 4,
    longest_pause: Duration::from_secs(300),
    is_busy: |answer| matches!(answer.status.as_u16(), 408 | 429 | 500..),
    takes_repeats: true,
};

/// Posts records as JSON Lines, or as OpenTelemetry's logs. An action waits until the collector has accepted its record.
///
/// Records that arrive while a request is under way go out together in the next. A request is tried
/// five times, so the collector may see a record twice: `sandbox` and `step` identify it.
#[derive(Debug)]
pub struct HttpSink {
    client: Client,
    url: Url,
    is_otlp: bool,
    token: Option<SecretString>,
    queue: Mutex<Vec<Queued>>,
    turn: tokio::sync::Mutex<()>,
}

#[derive(Debug)]
struct Queued {
    text: String,
    done: oneshot::Sender<Result<(), String>>,
}

impl HttpSink {
    /// A sink that posts to this URL.
    pub fn new(url: &str) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| url.scheme().starts_with("http"));
        let url = url.ok_or_else(|| {
            Error::invalid("collector URL", "it must start with https:// or http://")
        })?;
        let client = cofferdam_service::client().timeout(Duration::from_secs(10)).build();
        Ok(Self {
            client: client.map_err(Error::other)?,
            url,
            is_otlp: false,
            token: None,
            queue: Mutex::default(),
            turn: Default::default(),
        })
    }

    /// A sink that posts to a receiver of OTLP over HTTP. A URL with no path gets the usual one, `/v1/logs`.
    pub fn otlp(url: &str) -> Result<Self> {
        let mut sink = Self { is_otlp: true, ..Self::new(url)? };
        if sink.url.path() == "/" {
            sink.url.set_path(otlp::PATH);
        }
        Ok(sink)
    }

    /// Sends this bearer token with each request.
    #[must_use]
    pub fn with_token(self, token: impl Into<SecretString>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    async fn post(&self, batch: &[Queued]) -> Result<(), String> {
        let records: Vec<&str> = batch.iter().map(|queued| &*queued.text).collect();
        let (kind, body) = if self.is_otlp {
            ("application/json", otlp::request(&records))
        } else {
            ("application/x-ndjson", records.join("\n") + "\n")
        };
        let mut request = self.client.post(self.url.clone()).header("content-type", kind);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose_secret());
        }
        let answer = COLLECTOR.send(request.body(body)).await.map_err(|error| error.to_string())?;
        match answer.status {
            _ if self.is_otlp && otlp::rejects_any(&answer.body) => {
                Err("the collector rejected a record".into())
            }
            status if status.is_success() => Ok(()),
            status => Err(format!("the collector answered {status}")),
        }
    }
}

#[async_trait]
impl AuditSink for HttpSink {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        let queue = || self.queue.lock();
        let text = if self.is_otlp {
            otlp::log_record(record).to_string()
        } else {
            serde_json::to_string(record)?
        };
        loop {
            let (done, mut outcome) = oneshot::channel();
            queue().push(Queued { text: text.clone(), done });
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
                        let result = self.post(&batch).await;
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
