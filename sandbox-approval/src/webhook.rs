//! Asks a service, with signatures both ways.

use std::time::UNIX_EPOCH;

use cofferdam_core::text::hex;
use cofferdam_core::{
    Approval, ApprovalRequest, Approver, BoxError, Error, ExposeSecret, Result, SecretString,
    async_trait,
};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{Client, StatusCode, Url};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::http;

const SIGNATURE: &str = "cofferdam-signature";

/// Posts each request to a URL, and takes only a signed answer to that very request.
///
/// `docs/approval.md` describes the exchange.
#[derive(Debug, Clone)]
pub struct WebhookApprover {
    client: Client,
    url: Url,
    secret: SecretString,
}

impl WebhookApprover {
    /// The secret, of at least 16 bytes, is shared with the service.
    pub fn new(url: &str, secret: impl Into<SecretString>) -> Result<Self> {
        let secret = secret.into();
        if secret.expose_secret().len() < 16 {
            return Err(Error::invalid("webhook secret", "it must have at least 16 bytes"));
        }
        Ok(Self { client: http::client()?, url: http::private_url(url)?, secret })
    }

    fn mac(&self, prefix: &str, body: &[u8]) -> Result<Hmac<Sha256>, BoxError> {
        let mac = Hmac::new_from_slice(self.secret.expose_secret().as_bytes())
            .map_err(|error| error.to_string())?;
        Ok(mac.chain_update(prefix).chain_update(body))
    }

    fn read_answer(&self, id: &str, signature: &str, body: &[u8]) -> Result<Approval, BoxError> {
        let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
        let signature: Option<Vec<_>> = signature
            .strip_prefix("v1=")
            .and_then(|digits| digits.as_bytes().chunks(2).map(byte).collect());
        self.mac(&format!("answer.{id}."), body)?
            .verify_slice(&signature.unwrap_or_default())
            .map_err(|_| "the answer's signature is wrong")?;
        let answer: Value = serde_json::from_slice(body)?;
        let by = answer["by"]
            .as_str()
            .filter(|by| !by.is_empty())
            .ok_or("the answer does not say who gave it")?;
        let approval = match answer["answer"].as_str() {
            Some("once") => Approval::once(by),
            Some("sandbox") => Approval::for_sandbox(by),
            Some("no") => Approval::refused(by),
            _ => return Err("the answer is none of once, sandbox and no".into()),
        };
        Ok(answer["comment"].as_str().into_iter().fold(approval, Approval::with_comment))
    }
}

#[async_trait]
impl Approver for WebhookApprover {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        let id = http::unique_id()?;
        let mut question = json!({ "v": 1, "id": id, "sandbox": request.identity.sandbox().to_string(), "timeout_seconds": request.timeout.as_secs() });
        for (label, value) in request.facts() {
            question[label.replace(' ', "_")] = value.into();
        }
        let question = question.to_string();
        loop {
            let now = UNIX_EPOCH.elapsed()?.as_secs();
            let signature = hex(&self
                .mac(&format!("request.{now}."), question.as_bytes())?
                .finalize()
                .into_bytes());
            let post = self
                .client
                .post(self.url.clone())
                .header("content-type", "application/json")
                .body(question.clone());
            let response = post
                .header(SIGNATURE, format!("t={now},v1={signature}"))
                .send()
                .await
                .map_err(reqwest::Error::without_url)?;
            match response.status() {
                StatusCode::ACCEPTED => tokio::time::sleep(http::retry_after(&response)).await,
                StatusCode::OK => {
                    let signature = response
                        .headers()
                        .get(SIGNATURE)
                        .and_then(|value| value.to_str().ok())
                        .unwrap_or_default()
                        .to_owned();
                    return self.read_answer(&id, &signature, &http::body(response).await?);
                }
                status => return Err(format!("the webhook answered {status}").into()),
            }
        }
    }
}
