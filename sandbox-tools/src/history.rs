//! Lets a model look at its own steps, and go back.

use cofferdam_runtime::{ApplyOptions, Rewound};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::changes::{read_patch, within_workspace};
use crate::excerpt::Excerpt;
use crate::reply::Answer;
use crate::tool::Tool;
use crate::toolbox::Context;

/// The tools that only a sandbox with steps offers.
pub(crate) const NAMES: [&str; 3] = [ShowHistory::NAME, Rewind::NAME, RevertStep::NAME];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShowHistory {
    /// Show the diff of this step, and not the list.
    step: Option<u64>,
    /// Only this file or directory.
    path: Option<String>,
}

impl Tool for ShowHistory {
    const NAME: &'static str = "show_history";
    const DESCRIPTION: &'static str = "Lists the steps so far: each command or edit that has changed the workspace, with its files.";
    const IS_READ_ONLY: bool = true;

    async fn run(self, Context { sandbox, budget, .. }: Context<'_>) -> Answer {
        let within = within_workspace(sandbox, self.path.as_deref())?;
        let mut shown = Excerpt::new(budget);
        let notes = if let Some(step) = self.step {
            let changes = sandbox.changes_in(step).await?;
            read_patch(&changes, &ApplyOptions::new().only([within]), &mut shown).await?;
            changes.notes().to_vec()
        } else {
            let mut history = sandbox.history().await?;
            history.keep_only(&[within]);
            for step in history.steps {
                shown.push(format!("{step}\n").as_bytes());
            }
            history.notes
        };
        for note in notes {
            shown.push(format!("[{note}]\n").as_bytes());
        }
        Ok(if shown.is_empty() { "No changes.".into() } else { shown.take() })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rewind {
    /// A step from show_history, or 0 for the start.
    step: u64,
}

impl Tool for Rewind {
    const NAME: &'static str = "rewind";
    const DESCRIPTION: &'static str = "Puts the workspace back as it was after a step, with .git. Files that git \
        ignores and running processes stay. This is a step itself, so it can be taken back.";

    async fn run(self, context: Context<'_>) -> Answer {
        Ok(describe(context.sandbox.rewind(self.step).await?))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RevertStep {
    /// A step from show_history.
    step: u64,
}

impl Tool for RevertStep {
    const NAME: &'static str = "revert_step";
    const DESCRIPTION: &'static str = "Takes one step's changes out of the files, and keeps the later ones. A conflict changes nothing.";

    async fn run(self, context: Context<'_>) -> Answer {
        Ok(describe(context.sandbox.revert(self.step).await?))
    }
}

fn describe(Rewound { step, notes, .. }: Rewound) -> String {
    let outcome = step.map_or_else(
        || "Nothing has changed.".into(),
        |step| format!("Done, as this step:\n{step}"),
    );
    let notes = notes.iter().map(|note| format!("\n[{note}]"));
    std::iter::once(outcome).chain(notes).collect()
}
