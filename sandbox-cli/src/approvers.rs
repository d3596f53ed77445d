//! The options that send requests for approval to somebody who is not at the terminal.

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use cofferdam::approval::{SlackApprover, WebhookApprover};
use cofferdam::{Approver, Error, Result, parse_duration};

#[derive(Args)]
#[command(next_help_heading = "Approvals")]
pub(crate) struct Approvers {
    /// Ask in this Slack channel, with the tokens in SLACK_BOT_TOKEN and SLACK_APP_TOKEN
    #[arg(long, value_name = "CHANNEL", requires = "slack_approver")]
    slack_channel: Option<String>,
    /// The id of a Slack member who may answer, such as U012AB3CD
    #[arg(long, value_name = "MEMBER", requires = "slack_channel")]
    slack_approver: Vec<String>,
    /// Ask this service, signing with the secret in COFFERDAM_WEBHOOK_SECRET
    #[arg(long, value_name = "URL", conflicts_with = "slack_channel")]
    webhook: Option<String>,
    /// How long to wait for an answer before taking it for no [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(crate) approval_timeout: Option<Duration>,
}

impl Approvers {
    pub(crate) fn are_named(&self) -> bool {
        self.slack_channel.is_some() || self.webhook.is_some()
    }

    /// The approver that the options name, if they name one.
    pub(crate) fn named(&self) -> Result<Option<Arc<dyn Approver>>> {
        if let Some(url) = &self.webhook {
            let secret = secret_for("--webhook", "COFFERDAM_WEBHOOK_SECRET")?;
            return Ok(Some(Arc::new(WebhookApprover::new(url, secret)?)));
        }
        let Some(channel) = &self.slack_channel else { return Ok(None) };
        let bot_token = secret_for("--slack-channel", "SLACK_BOT_TOKEN")?;
        let app_token = secret_for("--slack-channel", "SLACK_APP_TOKEN")?;
        let mut slack = SlackApprover::new(bot_token, app_token, channel, &self.slack_approver)?;
        if let Ok(url) = std::env::var("SLACK_API_URL") {
            slack = slack.with_api_url(&url)?;
        }
        Ok(Some(Arc::new(slack)))
    }
}

fn secret_for(flag: &str, variable: &str) -> Result<String> {
    let value = std::env::var(variable).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| Error::invalid("usage", format!("{flag} needs the variable {variable}")))
}
