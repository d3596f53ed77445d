//! The session as a tool.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::excerpt::Excerpt;
use crate::reply::{Answer, fail};
use crate::tool::Tool;
use crate::toolbox::Context;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RunPython {
    /// Python source.
    code: String,
    /// When to interrupt it. The sandbox may have a lower limit.
    #[serde(default = "crate::run::default_timeout")]
    #[schemars(range(min = 1))]
    timeout_seconds: u32,
    /// Whether to start a new session first, without the earlier variables.
    #[serde(default)]
    restart: bool,
}

impl Tool for RunPython {
    const NAME: &'static str = "run_python";
    const DESCRIPTION: &'static str = "Runs Python in a session that keeps its variables, as a notebook \
        does. Returns what it prints, the value of its last expression, and any exception. Data frames \
        come back as tables, and matplotlib's figures as pictures; display(x) shows one from the middle \
        of the code.";

    fn input(&self) -> Option<&str> {
        Some(&self.code)
    }

    async fn run(self, Context { sandbox, python, images, budget, .. }: Context<'_>) -> Answer {
        if self.timeout_seconds == 0 {
            return fail("timeout_seconds must be at least 1");
        }
        if self.restart {
            python.restart().await;
        }
        let timeout = Duration::from_secs(self.timeout_seconds.into());
        let cell = python.run(sandbox, super::Request::plain(&self.code), timeout, budget).await?;
        let text = match Excerpt::of(&cell.to_string(), budget) {
            text if text.is_empty() => "[no output]".into(),
            text => text,
        };
        let answer = if cell.success() { Ok(text) } else { fail(text) };
        images.get_or_init(|| cell.images);
        answer
    }
}
