//! `cofferdam sync`.

use clap::Args;
use cofferdam::text::first_few;
use cofferdam::{Result, Sandbox, SyncOptions, Synced};

use super::connect;
use crate::output::say;
use crate::work::summary::count;

#[derive(Args)]
pub(crate) struct SyncCommand {
    /// The sandbox
    name: String,
    /// Keep running, and sync whenever the directory changes
    #[arg(long)]
    watch: bool,
    /// Include the files that git ignores
    #[arg(long)]
    ignored: bool,
}

pub(crate) async fn sync(command: &SyncCommand) -> Result<u8> {
    let SyncCommand { name, watch, ignored } = command;
    let connected = connect(name).await?;
    let sandbox: &dyn Sandbox = &connected;
    let options = SyncOptions::new().include_ignored(*ignored);
    if *watch {
        say(format_args!("syncing each change into {name}; Ctrl-C ends that"));
        let report = |synced: Result<Synced>| synced.map_or_else(say, |synced| report(&synced));
        sandbox.keep_in_sync(&options, report).await?;
        say(format_args!("{name} has stopped"));
        return Ok(0);
    }
    let synced = sandbox.sync(&options).await?;
    if synced.is_empty() {
        say(format_args!("there is nothing new for {name}"));
    }
    report(&synced);
    Ok(0)
}

fn report(Synced { files, merged, branches, notes, .. }: &Synced) {
    if !files.is_empty() {
        say(format_args!("synced {}: {}", count(files.len(), "file"), first_few(files)));
    }
    if !merged.is_empty() {
        say(format_args!("merged with the sandbox's own edits: {}", first_few(merged)));
    }
    for branch in branches {
        say(format_args!("{branch} is now as you have it"));
    }
    for note in notes {
        say(note);
    }
}
