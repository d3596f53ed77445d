//! `cofferdam mcp`.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use cofferdam::tools::Toolbox;
use cofferdam::tools::mcp::Server;
use cofferdam::{Ending, Error, Limits, Result, WorkProgress, parse_duration};

use crate::options::{Mode, RunOptions};
use crate::output::say;
use crate::run::{PatchFile, Review, print_notes, save_work};
use crate::status;
use crate::work::state_directory;
use crate::work::watch::Watcher;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Args)]
pub(crate) struct McpOptions {
    /// When to end the session and save its work [default: the policy's, or 24h]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    lifetime: Option<Duration>,
    #[command(flatten)]
    shared: RunOptions,
}

pub(crate) async fn serve(McpOptions { shared: options, lifetime }: McpOptions) -> Result<u8> {
    let (builder, of_policy) = options.builder()?;
    let lifetime = lifetime.unwrap_or(of_policy.min(Limits::new().with_lifetime(DAY)).lifetime());
    let limits = options.timeout.into_iter().fold(of_policy, Limits::with_command_timeout);
    let limits = options.resources(limits).with_lifetime(lifetime);
    let needs_patch = options.mode == Mode::Cow && options.patch.is_none() && !options.discard;
    let patches = needs_patch.then(patch_directory).transpose()?;
    let progress = WorkProgress::new();
    let server = Server::new();
    let builder =
        builder.limits(limits).approver(server.approver()).work_progress(progress.clone());
    let (builder, store) = save_work(builder, &options, "mcp")?;
    let toolbox = Toolbox::new(builder.create().await?);
    let sandbox = toolbox.sandbox();
    print_notes(sandbox, options.quiet);

    let mut watcher = Watcher::new(progress, options.quiet)?;
    let served = tokio::select! {
        served = server.serve_stdio(toolbox.clone()) => served,
        _ = watcher.signals.interruption() => Ok(()),
        ending = sandbox.ended() => Err(match ending {
            Ending::Lifetime => Error::Expired,
            Ending::Idle => Error::Ended("it was unused for its idle time-out".into()),
            other => sandbox.report().await.err().unwrap_or_else(|| Error::Ended(other.to_string())),
        }),
    };
    // A client that is kept waiting sends SIGKILL, so the work is secured before all else.
    let review = Review::secure(sandbox, &options, store.as_ref(), &mut watcher).await;
    let own_patch = patches.map(|patches| patches.join(format!("{}.patch", sandbox.id())));
    let patch = match (&options.patch, &own_patch) {
        (Some(named), _) => PatchFile::Always(named),
        (None, Some(own)) => PatchFile::IfChanged(own),
        (None, None) => PatchFile::None,
    };
    let failure = review.conclude(patch, false).await;
    let Err(error) = served else { return Ok(failure.unwrap_or(0)) };
    say(&error);
    Ok(failure.unwrap_or_else(|| status::of_error(&error)))
}

fn patch_directory() -> Result<PathBuf> {
    let directory = state_directory().map(|state| state.join("patches")).ok_or_else(|| {
        Error::invalid("usage", "there is no home directory to save the work in; use --patch FILE")
    })?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
    made.and_then(|()| Ok(rustix::fs::access(&directory, rustix::fs::Access::WRITE_OK)?))
        .map_err(|error| Error::io("save the work, without --patch FILE, in", &directory, error))?;
    Ok(directory)
}
