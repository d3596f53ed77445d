//! Asks in a Slack channel, with buttons.

mod api;
mod message;
mod socket;

use std::sync::Arc;

use api::Api;
use cofferdam_core::{
    Approval, ApprovalRequest, Approver, BoxError, Error, Result, SecretString, async_trait,
};
use cofferdam_service::private_url;
use serde_json::{Value, json};
use socket::Clicks;

use crate::http;

/// Posts each request with buttons, and takes a click only from the listed people.
///
/// Clicks arrive by Socket Mode, so no public address is needed. Slack gives each click to only one
/// connection of an app: use one app for each process, and clone this approver within it.
#[derive(Debug, Clone)]
pub struct SlackApprover {
    api: Api,
    clicks: Arc<Clicks>,
    channel: String,
    approvers: Vec<String>,
}

impl SlackApprover {
    /// The bot token needs the scope `chat:write`, and the app-level token `connections:write`.
    /// Approvers are member ids, such as `U012AB3CD`, because anyone can change their name.
    pub fn new(
        bot_token: impl Into<SecretString>,
        app_token: impl Into<SecretString>,
        channel: impl Into<String>,
        approvers: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self> {
        let api = Api {
            client: http::client()?,
            base: private_url("URL", "https://slack.com/api/")?,
            bot_token: bot_token.into(),
            app_token: app_token.into(),
        };
        Self { api, clicks: Arc::default(), channel: String::new(), approvers: Vec::new() }
            .for_channel(channel, approvers)
    }

    /// An approver for another channel and other people, on the same connection.
    pub fn for_channel(
        &self,
        channel: impl Into<String>,
        approvers: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self> {
        let approvers: Vec<String> = approvers.into_iter().map(Into::into).collect();
        let is_id = |id: &String| {
            id.starts_with(['U', 'W'])
                && id.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
        };
        if approvers.is_empty() || !approvers.iter().all(is_id) {
            return Err(Error::invalid(
                "list of approvers",
                "it needs one or more Slack member ids, such as U012AB3CD",
            ));
        }
        Ok(Self { channel: channel.into(), approvers, ..self.clone() })
    }

    /// Uses another address for the Web API, such as GovSlack's.
    pub fn with_api_url(mut self, url: &str) -> Result<Self> {
        self.api.base = private_url("URL", &format!("{}/", url.trim_end_matches('/')))?;
        Ok(self)
    }
}

#[async_trait]
impl Approver for SlackApprover {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        let id = http::unique_id()?;
        let question = message::question(request)?;
        // Connected first, so that no click can be missed.
        let mut clicks = self.clicks.listen(&self.api, &id).await?;
        let posted = self
            .api
            .call(
                "chat.postMessage",
                message::body(&self.channel, &question, message::buttons(&id)),
            )
            .await?;
        let mut posted = Posted {
            api: self.api.clone(),
            posted,
            question,
            outcome: "No longer waited for.".into(),
        };
        loop {
            let click = clicks.next().await?;
            if !self.approvers.contains(&click.user) {
                let notice = json!({ "channel": posted.posted["channel"], "user": click.user, "text": "You are not an approver for this." });
                // The notice is a courtesy. The click is ignored whether or not it arrives.
                self.api.call("chat.postEphemeral", notice).await.ok();
                continue;
            }
            let by = format!("{} (Slack {})", click.name, click.user);
            let (approval, verb) = match click.button.as_str() {
                message::ONCE => (Approval::once(&by), "Allowed once"),
                message::SANDBOX => (Approval::for_sandbox(&by), "Allowed for this sandbox"),
                _ => (Approval::refused(&by), "Refused"),
            };
            posted.outcome = format!("{verb} by {by}.");
            return Ok(approval);
        }
    }
}

/// However the request ends, its buttons give way to the outcome.
struct Posted {
    api: Api,
    posted: Value,
    question: Vec<Value>,
    outcome: String,
}

impl Drop for Posted {
    fn drop(&mut self) {
        let mut update = message::body(
            self.posted["channel"].as_str().unwrap_or_default(),
            &self.question,
            message::text(&self.outcome),
        );
        update["ts"] = self.posted["ts"].clone();
        let api = self.api.clone();
        // The answer stands even if the message cannot be updated.
        tokio::runtime::Handle::try_current()
            .map(|runtime| runtime.spawn(async move { api.call("chat.update", update).await }))
            .ok();
    }
}
