//! `cofferdam mcp`.

use std::sync::Arc;

use clap::Args;
use cofferdam::config::Purpose;
use cofferdam::tools::Toolbox;
use cofferdam::tools::mcp::Server;
use cofferdam::{Ending, Error, Result, Sandbox, WorkProgress};

use crate::output::say;
use crate::run::{Review, RunOptions, create};
use crate::work::watch::Watcher;
use crate::{named, status};

#[derive(Args)]
pub(crate) struct McpOptions {
    /// A named sandbox to serve, which runs on when the client leaves [default: a new sandbox]
    #[arg(exclusive = true)]
    name: Option<String>,
    #[command(flatten)]
    options: RunOptions,
}

pub(crate) async fn serve(McpOptions { name, mut options }: McpOptions) -> Result<u8> {
    if let Some(name) = name {
        return serve_named(&name).await;
    }
    let refuse = |reason| Err(Error::invalid("usage", reason));
    if options.config.workdir.is_some() {
        return refuse("the tools start at the top of the workspace, so mcp has no --workdir");
    }
    if options.config.user.is_some() {
        return refuse("the tools get root through sudo, so mcp has no --user");
    }
    let server = Server::new();
    let mut plan = options.plan(Purpose::Session, server.approver())?;
    let progress = WorkProgress::new();
    let (sandbox, _ports) = create(&mut plan, "mcp", &progress).await?;
    let toolbox = Toolbox::new(sandbox);
    let sandbox = toolbox.sandbox();
    let mut watcher = Watcher::new(progress, plan.config.quiet)?;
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
    let review = Review::secure(sandbox, &options, plan.store.as_ref(), &mut watcher).await;
    let failure = review.conclude(crate::run::Intent::Unattended).await;
    let Err(error) = served else { return Ok(failure.unwrap_or(0)) };
    say(&error);
    Ok(failure.unwrap_or_else(|| status::of_error(&error)))
}

async fn serve_named(name: &str) -> Result<u8> {
    let sandbox = Arc::new(named::connect(name).await?);
    let server = Server::new();
    let approver = server.approver();
    tokio::select! {
        served = server.serve_stdio(Toolbox::new(sandbox.clone() as Arc<dyn Sandbox>)) => served.map(|()| 0),
        () = named::answer_approvals(&sandbox, &approver) => Ok(0),
        _ = sandbox.ended() => Err(named::stopped_error(name)),
    }
}
