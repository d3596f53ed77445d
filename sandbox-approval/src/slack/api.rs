//! Slack's Web API.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use cofferdam_core::{BoxError, ExposeSecret, SecretString};
use reqwest::{Client, Response, StatusCode, Url};
use serde_json::Value;

use crate::http;

const RETRIES: usize = 4;

enum CallFailure {
    /// Slack asks for this pause before the next call.
    RateLimited(Duration),
    Other(BoxError),
}

#[derive(Debug, Clone)]
pub(super) struct Api {
    pub(super) client: Client,
    pub(super) base: Url,
    pub(super) bot_token: SecretString,
    pub(super) app_token: SecretString,
}

impl Api {
    /// Slack reports most failures with status 200 and `ok: false`.
    pub(super) async fn call(&self, method: &str, arguments: Value) -> Result<Value, BoxError> {
        let sent = (|| self.send(method, &arguments))
            .retry(ConstantBuilder::new().with_max_times(RETRIES))
            .adjust(|failure, pause| match failure {
                CallFailure::RateLimited(asked) => pause.map(|_| *asked),
                CallFailure::Other(_) => None,
            });
        let response = sent.await.map_err(|failure| match failure {
            CallFailure::RateLimited(_) => {
                format!("Slack keeps limiting the rate of {method}").into()
            }
            CallFailure::Other(error) => error,
        })?;
        let answer: Value =
            serde_json::from_slice(&http::body(response.error_for_status()?).await?)?;
        if answer["ok"] != true {
            return Err(format!("Slack refused {method}: {}", answer["error"]).into());
        }
        Ok(answer)
    }

    async fn send(&self, method: &str, arguments: &Value) -> Result<Response, CallFailure> {
        let token = if method.starts_with("apps.") { &self.app_token } else { &self.bot_token };
        let url = self.base.join(method).map_err(|error| CallFailure::Other(error.into()))?;
        let request = self
            .client
            .post(url)
            .bearer_auth(token.expose_secret())
            .timeout(Duration::from_secs(30))
            .header("content-type", "application/json; charset=utf-8")
            .body(arguments.to_string());
        let response = request.send().await.map_err(|error| CallFailure::Other(error.into()))?;
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            return Err(CallFailure::RateLimited(http::retry_after(&response)));
        }
        Ok(response)
    }
}
