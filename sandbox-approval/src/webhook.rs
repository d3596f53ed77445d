//! Asks a service, with signatures both ways.

use std::time::{Duration, UNIX_EPOCH};

use cofferdam_core::{
    Approval, ApprovalRequest, Approver, BoxError, Error, ExposeSecret, Result, SecretString,
    async_trait,
};
use cofferdam_service::{Answer, private_url};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{Client, StatusCode, Url};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::http;

const SIGNATURE: &str = "cofferdam-signature";
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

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
        Ok(Self { client: http::client()?, url: private_url("URL", url)?, secret })
    }

    fn mac(&self, prefix: &str, body: &[u8]) -> Result<Hmac<Sha256>, BoxError> {
        let mac = Hmac::new_from_slice(self.secret.expose_secret().as_bytes())
            .map_err(|error| error.to_string())?;
        Ok(mac.chain_update(prefix).chain_update(body))
    }

    fn read_answer(
        &self,
        id: &str,
        Answer { headers, body, .. }: &Answer,
    ) -> Result<Approval, BoxError> {
        let digits = headers.get(SIGNATURE).and_then(|value| value.as_bytes().strip_prefix(b"v1="));
        let signature = hex::decode(digits.unwrap_or_default());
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
            let signature = hex::encode(
                self.mac(&format!("request.{now}."), question.as_bytes())?.finalize().into_bytes(),
            );
            let post =
                self.client.post(self.url.clone()).header("content-type", "application/json");
            let post = post.header(SIGNATURE, format!("t={now},v1={signature}"));
            let answer = http::SERVICE.send(post.body(question.clone())).await?;
            match answer.status {
                StatusCode::ACCEPTED => {
                    let pause = answer.retry_after().unwrap_or(Duration::from_secs(2));
                    tokio::time::sleep(pause.clamp(SHORTEST_PAUSE, http::SERVICE.longest_pause))
                        .await;
                }
                StatusCode::OK => return self.read_answer(&id, &answer),
                status => return Err(format!("the webhook answered {status}").into()),
            }
        }
    }
}
