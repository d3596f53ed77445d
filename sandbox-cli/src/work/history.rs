//! `cofferdam history`, `rewind` and `revert`.

use std::path::PathBuf;

use clap::Args;
use cofferdam::storage::Store;
use cofferdam::{Error, Result, Rewound, Sandbox};

use super::lookup::{Found, in_workspace};
use crate::output::{print, say};

#[derive(Args)]
pub(crate) struct HistoryCommand {
    /// An id, the start of one, or the name of a sandbox [default: the newest work of the current directory]
    work: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write a self-contained page to this file, or else print it
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true, conflicts_with_all = ["json", "paths"])]
    html: Option<Option<PathBuf>>,
    /// Only the steps that have changed these files and directories
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub(crate) struct StepCommand {
    /// An id, the start of one, or the name of a sandbox [default: the newest work of the current directory]
    work: Option<String>,
    /// The step, as "cofferdam history" lists it
    #[arg(required = true)]
    step: u64,
}

pub(crate) async fn history(command: &HistoryCommand) -> Result<u8> {
    let found = Found::with_steps(&Store::of_user()?, command.work.as_deref()).await?;
    // This also has a running sandbox make its newest step.
    let mut history = found.history().await?;
    history.notes.iter().for_each(say);
    if let Some(file) = &command.html {
        let page = found.work.report().await?;
        match file {
            Some(file) => std::fs::write(file, page.to_string())
                .map_err(|error| Error::io("write", file, error))?,
            None => print(page)?,
        }
        return Ok(0);
    }
    if !command.paths.is_empty() {
        let paths: Result<Vec<_>> =
            command.paths.iter().map(|path| in_workspace(&found.work, path)).collect();
        history.keep_only(&paths?);
    }
    if command.json {
        return print(format_args!("{:#}\n", serde_json::json!(history.steps))).map(|()| 0);
    }
    if history.steps.is_empty() {
        say(if command.paths.is_empty() {
            "there is no step yet"
        } else {
            "no step has changed that"
        });
    }
    for step in &history.steps {
        print(format_args!("{step}\n"))?;
    }
    Ok(0)
}

pub(crate) async fn rewind(&StepCommand { ref work, step }: &StepCommand) -> Result<u8> {
    let found = Found::with_steps(&Store::of_user()?, work.as_deref()).await?;
    let rewound = match &found.live {
        Some(sandbox) => sandbox.rewind(step).await?,
        None => found.work.rewind(step).await?,
    };
    report(&found, &rewound, &format!("the files are as they were at step {step}"))
}

pub(crate) async fn revert(&StepCommand { ref work, step }: &StepCommand) -> Result<u8> {
    let found = Found::with_steps(&Store::of_user()?, work.as_deref()).await?;
    let rewound = match &found.live {
        Some(sandbox) => sandbox.revert(step).await?,
        None => found.work.revert(step).await?,
    };
    report(&found, &rewound, &format!("step {step} is taken out"))
}

fn report(found: &Found, rewound: &Rewound, outcome: &str) -> Result<u8> {
    match &rewound.step {
        Some(step) => {
            print(format_args!("{step}\n"))?;
            say(format_args!(
                "{outcome}; \"cofferdam rewind {} {}\" takes that back",
                found.word,
                step.step - 1
            ));
        }
        None if rewound.notes.is_empty() => say(format_args!("{outcome} already")),
        None => say(outcome),
    }
    rewound.notes.iter().for_each(say);
    Ok(0)
}
