//! `cofferdam diff`.

use std::io::{self, ErrorKind, IsTerminal};

use clap::Args;
use cofferdam::storage::Store;
use cofferdam::{ApplyOptions, Change, Changes, Result, WorkProgress};

use super::lookup::Selection;
use super::show::{self, Shown};
use super::summary::{self, count};
use super::watch::Watcher;
use crate::output::{print, say};
use crate::status;

#[derive(Args)]
pub(crate) struct DiffCommand {
    /// List the files, with the lines added and removed in each
    #[arg(long)]
    stat: bool,
    /// Show each new commit with its own patch
    #[arg(long, conflicts_with_all = ["stat", "paths", "ignored"])]
    commits: bool,
    /// Show only what this step has changed. "cofferdam history" lists them
    #[arg(long, value_name = "N", conflicts_with_all = ["commits", "ignored"])]
    step: Option<u64>,
    #[command(flatten)]
    selection: Selection,
}

pub(crate) async fn diff(command: &DiffCommand) -> Result<u8> {
    let mut watcher = Watcher::new(WorkProgress::new(), false)?;
    match show_diff(command, &mut watcher).await {
        Ok(()) => Ok(0),
        Err(error) if error.io_kind() == Some(ErrorKind::BrokenPipe) => Ok(status::of_signal(13)),
        Err(error) => Ok(watcher.fail(&error)),
    }
}

async fn show_diff(
    DiffCommand { stat, commits, step, selection }: &DiffCommand,
    watcher: &mut Watcher,
) -> Result<()> {
    let store = Store::of_user()?.with_progress(watcher.progress.clone());
    let Some(found) = watcher.run(selection.find(&store)).await? else { return Ok(()) };
    let changes = match step {
        Some(step) => watcher.run(found.changes_in(*step)).await?,
        None => watcher.run(found.changes(selection.ignored)).await?,
    };
    selection.check_paths(&found.work, &changes)?;
    let options = selection.options(&found.work)?;

    if *stat {
        print_stat(&changes, &options, watcher).await?;
    } else if io::stdout().is_terminal() {
        // The pager has the terminal, and Ctrl-C is its to answer.
        let shown = if *commits { Shown::Commits } else { Shown::Files };
        show::page(&changes, &options, shown, io::stdout).await?;
    } else if *commits {
        watcher.run(changes.write_commits(io::stdout())).await?;
    } else {
        watcher.run(changes.select(&options).write_patch(io::stdout())).await?;
        if !changes.refs().is_empty() {
            say("a patch does not hold commits; \"cofferdam diff --commits\" shows them");
        }
    }
    let withheld: Vec<&Change> =
        changes.withheld().filter(|change| options.selects_path(&change.path, false)).collect();
    if !withheld.is_empty() {
        say(summary::table("left out", &withheld, ""));
    }
    for note in changes.notes().iter() {
        say(note);
    }
    let ignored = changes
        .iter()
        .filter(|change| change.is_ignored && options.selects_path(&change.path, false));
    if let ignored @ 1.. = ignored.count()
        && !selection.ignored
    {
        say(format_args!(
            "{} not shown; add --ignored to see them",
            count(ignored, "ignored file")
        ));
    }
    Ok(())
}

async fn print_stat(
    changes: &Changes,
    options: &ApplyOptions,
    watcher: &mut Watcher,
) -> Result<()> {
    let counts = watcher.run(changes.select(options).line_counts()).await?;
    let selected = changes.iter().filter(|change| options.selects(change));
    let selected = summary::without_commits(selected, changes.refs());
    let mut text = String::new();
    for change in &selected {
        text += &summary::describe(change);
        if let Some(lines) = counts.get(&change.path) {
            text += &format!("  +{} -{}", lines.added, lines.removed);
        }
        text.push('\n');
    }
    let added: u64 = counts.values().map(|lines| lines.added).sum();
    let removed: u64 = counts.values().map(|lines| lines.removed).sum();
    text += &format!("{}, +{added} -{removed}\n", count(selected.len(), "change"));
    for changed in changes.refs() {
        text += &format!("{}\n", summary::commits(changed, changes));
    }
    print(text)
}
