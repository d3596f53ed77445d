//! Slack's Web API.

use std::time::Duration;

use cofferdam_core::{BoxError, ExposeSecret, SecretString};
use cofferdam_service::Service;
use reqwest::{Client, Url};
use serde_json::Value;

use crate::http;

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
        let token = if method.starts_with("apps.") { &self.app_token } else { &self.bot_token };
        let request = self.client.post(self.base.join(method)?).bearer_auth(token.expose_secret());
        let request = request.header("content-type", "application/json; charset=utf-8");
        let request = request.timeout(Duration::from_secs(30)).body(arguments.to_string());
        let answer = Service { name: "Slack", ..http::SERVICE }.send(request).await?;
        if !answer.status.is_success() {
            return Err(format!("Slack answered {method} with {}", answer.status).into());
        }
        let answer: Value = serde_json::from_slice(&answer.body)?;
        if answer["ok"] != true {
            return Err(format!("Slack refused {method}: {}", answer["error"]).into());
        }
        Ok(answer)
    }
}
