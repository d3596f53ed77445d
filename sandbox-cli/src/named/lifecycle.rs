//! `cofferdam create`, `start` and `stop`, and the removal of a named sandbox.

use std::pin::pin;
use std::time::Duration;

use clap::Args;
use cofferdam::config::Config;
use cofferdam::named::NamedSandbox;
use cofferdam::storage::Store;
use cofferdam::{Error, Result};

use crate::output::say;
use crate::run::{NO_COPY_LIMIT, is_answered};
use crate::status;
use crate::work::{Found, apply_command, current_directory, short_id};

/// A stop that takes longer says what it is waiting for.
const QUIET_TIME: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(crate) struct CreateCommand {
    /// Letters, digits, dots, dashes and underscores
    name: String,
    /// Set the sandbox up for this agent, as "cofferdam agent" would
    #[arg(long, value_name = "PROFILE")]
    profile: Option<String>,
    #[command(flatten)]
    config: Config,
}

#[derive(Args)]
pub(crate) struct ForkCommand {
    /// An id, the start of one, or the name of a sandbox
    work: String,
    /// Start from this step, as "cofferdam history" lists it [default: the newest]
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    #[command(flatten)]
    new: CreateCommand,
}

pub(crate) async fn create(CreateCommand { name, profile, config }: CreateCommand) -> Result<u8> {
    let config = config.for_project_around(&current_directory()?).over_users_file()?;
    let is_quiet = config.quiet;
    let named = NamedSandbox::create(&Store::of_user()?, &name, config, profile.as_deref())?;
    start_new(&named, is_quiet).await
}

pub(crate) async fn fork(ForkCommand { work, step, new }: ForkCommand) -> Result<u8> {
    let store = Store::of_user()?;
    let found = Found::with_steps(&store, Some(&work)).await?;
    let CreateCommand { name, profile, config } = new;
    let is_quiet = config.quiet;
    let named =
        NamedSandbox::fork(&store, &name, (&found.work, step), config, profile.as_deref()).await?;
    start_new(&named, is_quiet).await
}

async fn start_new(named: &NamedSandbox, is_quiet: bool) -> Result<u8> {
    let name = named.name();
    let started = start_supervisor(named).await;
    if !matches!(started, Ok(0)) {
        remove(named).await?;
    } else if !is_quiet {
        say(format_args!(
            "{name} is running; \"cofferdam exec {name} -- bash\" opens a shell in it"
        ));
    }
    started
}

pub(crate) async fn start(name: &str) -> Result<u8> {
    let exit_status = start_supervisor(&super::open(name)?).await?;
    if exit_status == 0 {
        say(format_args!("{name} is running"));
    }
    Ok(exit_status)
}

async fn start_supervisor(named: &NamedSandbox) -> Result<u8> {
    let program =
        std::env::current_exe().map_err(|error| Error::io("find", "this program", error))?;
    loop {
        match named.start(&program, std::io::stderr()).await {
            Err(error) if is_answered(&error)? => {
                if matches!(error, Error::TooLargeToCopy { .. }) {
                    named.configure(|config| config.copy_limit = Some(NO_COPY_LIMIT))?;
                }
            }
            started => return started.map(|()| 0),
        }
    }
}

pub(crate) async fn stop(mut names: Vec<String>, means_all: bool) -> Result<u8> {
    if means_all {
        let running =
            NamedSandbox::all(&Store::of_user()?)?.into_iter().filter(NamedSandbox::is_running);
        names = running.map(|named| named.name().into()).collect();
    }
    if names.is_empty() {
        say("no sandbox is running");
    }
    let mut failures = status::Failures::default();
    for name in &names {
        let stopped = waiting_for(name, async { super::open(name)?.stop().await }).await;
        // An agent's sandbox has its name only while it runs.
        let way_on = if super::open(name).is_ok() {
            format!("start {name}")
        } else {
            "agent PROFILE --resume".into()
        };
        let message = format!("{name} is stopped; \"cofferdam {way_on}\" goes on with its work");
        failures.note(stopped.map(|()| say(message)));
    }
    Ok(failures.status)
}

async fn waiting_for<T>(name: &str, ending: impl Future<Output = T>) -> T {
    let mut ending = pin!(ending);
    if let Ok(ended) = tokio::time::timeout(QUIET_TIME, &mut ending).await {
        return ended;
    }
    say(format_args!("waiting for {name} to save its work"));
    ending.await
}

pub(crate) async fn remove(named: &NamedSandbox) -> Result<()> {
    for work in waiting_for(named.name(), named.remove()).await? {
        let id = short_id(work.id());
        if work.problem().is_some() || work.has_unapplied_changes().await? {
            let apply = apply_command(id, work.directory().is_some());
            say(format_args!(
                "its work stays saved; \"{apply}\" applies it, and \"cofferdam rm {id}\" removes it"
            ));
        } else {
            say(format_args!(
                "its ignored files and what an undo needs stay for 14 days; \"cofferdam rm {id}\" removes them"
            ));
        }
    }
    Ok(())
}
