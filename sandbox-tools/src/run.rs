//! Runs a command to its end.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::excerpt::Excerpt;
use crate::reply::{Answer, Failure, fail, with_exit, with_status};
use crate::tool::Tool;
use crate::toolbox::Context;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RunCommand {
    /// A shell script.
    command: String,
    /// When to stop it. The sandbox may have a lower limit.
    #[serde(default = "default_timeout")]
    #[schemars(range(min = 1))]
    timeout_seconds: u32,
}

pub(crate) fn default_timeout() -> u32 {
    120
}

impl Tool for RunCommand {
    const NAME: &'static str = "run_command";
    const DESCRIPTION: &'static str = "Runs a shell command in the sandbox, with no input, and returns \
        its output and exit code. The directory and variables carry over to later commands. The middle \
        of long output is left out. For servers and interactive programs, use start_process.";

    async fn run(self, Context { sandbox, session, budget, .. }: Context<'_>) -> Answer {
        if self.timeout_seconds == 0 {
            return fail("timeout_seconds must be at least 1");
        }
        let wanted = Duration::from_secs(self.timeout_seconds.into());
        let timeout = sandbox.limits().command_timeout().map_or(wanted, |most| most.min(wanted));
        let turn = session.spawn(sandbox, &self.command, |shell| shell.timeout(timeout)).await?;
        let mut output = Excerpt::new(budget);
        let ending = turn.finish(|data| output.push(data)).await;
        output.close();
        let output = output.take();
        let (exit, state) =
            ending.map_err(|error| Failure(with_status(&output, &error.to_string())))?;
        if let Some(state) = state {
            session.adopt(state);
        }
        let text = with_exit(&output, &exit);
        if exit.success() { Ok(text) } else { fail(text) }
    }
}
