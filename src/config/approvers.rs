//! The settings that send requests for approval to somebody who is not at the terminal.

use std::sync::Arc;

use super::{Config, usage};
use crate::approval::{SlackApprover, WebhookApprover};
use crate::{Approver, Result};

impl Config {
    pub(crate) fn names_an_approver(&self) -> bool {
        self.slack_channel.is_some() || self.webhook.is_some()
    }

    /// The approver that the settings name, if they name one.
    pub(super) fn approver(&self) -> Result<Option<Arc<dyn Approver>>> {
        if self.slack_channel.is_some() == self.slack_approver.is_empty() {
            return Err(usage("--slack-channel and --slack-approver need each other"));
        }
        match (&self.webhook, &self.slack_channel) {
            (None, None) => Ok(None),
            (Some(_), Some(_)) => Err(usage("--webhook cannot be used with --slack-channel")),
            (Some(url), None) => {
                let secret = secret_for("--webhook", "COFFERDAM_WEBHOOK_SECRET")?;
                Ok(Some(Arc::new(WebhookApprover::new(url, secret)?)))
            }
            (None, Some(channel)) => {
                let bot_token = secret_for("--slack-channel", "SLACK_BOT_TOKEN")?;
                let app_token = secret_for("--slack-channel", "SLACK_APP_TOKEN")?;
                let mut slack =
                    SlackApprover::new(bot_token, app_token, channel, &self.slack_approver)?;
                if let Ok(url) = std::env::var("SLACK_API_URL") {
                    slack = slack.with_api_url(&url)?;
                }
                Ok(Some(Arc::new(slack)))
            }
        }
    }
}

fn secret_for(flag: &str, variable: &str) -> Result<String> {
    let value = std::env::var(variable).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| usage(format!("{flag} needs the variable {variable}")))
}
