//! The process that holds one named sandbox, with its gate, gateway and audit log.

use std::io::Write;
use std::time::Duration;

use clap::Parser;
use cofferdam::remote::{ApprovalQueue, Server};
use cofferdam::storage::{SavedWork, WorkState, WorkStore};
use cofferdam::text::command_line;
use cofferdam::{Ending, Error, Result, Sandbox};
use std::sync::Arc;

use super::record::{CommandDefaults, Named, Record};
use super::system;
use crate::agent::Launch;
use crate::options::{RunOptions, Span};
use crate::output::say;
use crate::run::{prepare, save_work};
use crate::signals::Signals;
use crate::work::{SANDBOX_LABEL, open_store, short_id};

/// The supervisor prints this line when clients can connect.
pub(super) const READY: &str = "ready\n";

/// Clients get this long to learn how their commands have ended.
const FAREWELL: Duration = Duration::from_millis(50);
const MOST_PATHS_SHOWN: usize = 10;

#[derive(Parser)]
pub(crate) struct CreateCommand {
    /// Letters, digits, dots, dashes and underscores
    pub(super) name: String,
    /// Set the sandbox up for this agent, as "cofferdam agent" would
    #[arg(long, value_name = "PROFILE")]
    profile: Option<String>,
    #[command(flatten)]
    pub(super) options: RunOptions,
}

pub(crate) async fn supervise(name: &str) -> Result<u8> {
    // Closing the terminal must not reach us. This fails only if we lead a group, when run by hand.
    rustix::process::setsid().ok();
    let named = Named::existing(name)?;
    let listener = named.registry.listen(name).await?;
    let mut record = named.read()?;
    let (options, agent) = options_of(&record)?;
    let store = open_store()?;
    let earlier = named.work(&store).await?;

    let approvals = ApprovalQueue::new();
    let (builder, _) =
        options.builder(Span::Session { stated: None, most: None }, approvals.clone())?;
    let (builder, _) = save_work(builder, &options, &format!("create {name}"))?;
    let sandbox: Arc<dyn Sandbox> = builder.work_label(SANDBOX_LABEL, name).create().await?.into();
    let _ports = prepare(&*sandbox, &options, agent.as_ref()).await?;
    let mut signals = Signals::catch()?;
    let begin = async {
        system::load(&named, &*sandbox).await?;
        record.resumed = resume(&*sandbox, earlier.as_ref()).await?;
        record.work = Some(sandbox.id().to_string());
        record.problem = None;
        record.defaults = defaults_of(&options, agent);
        named.write(&record)
    };
    if let Err(error) = begin.await {
        // The earlier work is untouched, and what was copied of it would only confuse.
        sandbox.destroy().await?;
        remove_work(&store, &sandbox.id().to_string()).await?;
        return Err(error);
    }

    let mut server = Server::new(sandbox.clone()).allow_host_access();
    if !options.approvers.are_named() {
        server = server.allow_approvals(approvals);
    }
    // If whoever started us has gone, the sandbox is wanted all the same.
    std::io::stdout().write_all(READY.as_bytes()).ok();
    let run_to_the_end = async {
        tokio::select! {
            _ = signals.interruption() => {}
            ending = sandbox.ended() => say_why(ending),
        }
        finish(&*sandbox, &named, record, &store).await
    };
    tokio::select! {
        finished = run_to_the_end => finished.map(|()| 0),
        served = server.serve_all(&listener) => served.map(|()| 0),
    }
}

/// The options are read anew at each start, and with them the policy, the ceiling and the secrets.
fn options_of(record: &Record) -> Result<(RunOptions, Option<Launch>)> {
    std::env::set_current_dir(&record.directory)
        .map_err(|error| Error::io("start the sandbox in", &record.directory, error))?;
    let arguments = ["create"].into_iter().chain(record.arguments.iter().map(String::as_str));
    let parsed = CreateCommand::try_parse_from(arguments);
    let CreateCommand { name, profile, mut options } =
        parsed.map_err(|error| Error::invalid("stored option", error.to_string()))?;
    options.use_project_defaults()?;
    let agent = profile.map(|profile| Launch::configure(&profile, &mut options)).transpose()?;
    options.governance.task.get_or_insert_with(|| name.clone());
    options.sandbox_name = Some(name);
    Ok((options, agent))
}

fn defaults_of(options: &RunOptions, agent: Option<Launch>) -> CommandDefaults {
    let directory = options.directory();
    CommandDefaults {
        workspace: directory
            .canonicalize()
            .unwrap_or_else(|_| directory.into())
            .to_string_lossy()
            .into(),
        workdir: options.workdir.clone(),
        user: options.user.clone(),
        sets_terminal_type: options.sets("TERM"),
        agent: agent.map(|agent| (agent.program, agent.command)),
    }
}

/// Returns the id of the earlier work if the sandbox now has all of it. Otherwise that work is not ours
/// to remove, and stays as ordinary saved work.
async fn resume(sandbox: &dyn Sandbox, earlier: Option<&SavedWork>) -> Result<Option<String>> {
    let Some(earlier) = earlier else { return Ok(None) };
    let id = short_id(earlier.id());
    if let Some(problem) = earlier.problem() {
        return Err(Error::Other(problem.into()));
    }
    if sandbox.writes_to_the_host() {
        say(format_args!(
            "some earlier work did not reach the directory; \"cofferdam apply {id}\" applies it"
        ));
        return Ok(None);
    }
    if earlier.state() == WorkState::Checkpoint {
        let time = humantime::format_rfc3339_seconds(earlier.saved_at());
        say(format_args!("the sandbox was lost, and goes on from its checkpoint of {time}"));
    }
    let left_out = sandbox.resume_work(&earlier.changes().await?).await?;
    if left_out.is_empty() {
        return Ok(Some(earlier.id().into()));
    }
    let paths = command_line(left_out.iter().take(MOST_PATHS_SHOWN));
    say(format_args!(
        "not all could be put back, such as {paths}; the earlier work stays saved as {id} for 14 days"
    ));
    Ok(None)
}

fn say_why(ending: Ending) {
    say(match ending {
        Ending::Lifetime => "the sandbox has reached the time limit of its policy or ceiling",
        Ending::Idle => "the sandbox was unused for its idle time-out",
        Ending::Lost => "the sandbox was killed from outside",
        _ => "a client has stopped the sandbox",
    });
}

async fn finish(
    sandbox: &dyn Sandbox,
    named: &Named,
    mut record: Record,
    store: &WorkStore,
) -> Result<()> {
    // Destroying reports whatever kept the sandbox from stopping.
    let is_stopped = sandbox.stop().await.is_ok() && sandbox.ending() != Some(Ending::Lost);
    let saved = if is_stopped { system::save(named, sandbox).await } else { Ok(()) };
    let destroyed = sandbox.destroy().await;
    let unsaved = saved
        .err()
        .map(|error| format!("what root has installed since the start is lost: {error}"));
    record.problem = destroyed.as_ref().err().map(ToString::to_string).or(unsaved);
    let superseded = record.resumed.take_if(|_| is_stopped && destroyed.is_ok());
    named.write(&record)?;
    if let Some(id) = superseded {
        remove_work(store, &id).await?;
    }
    tokio::time::sleep(FAREWELL).await;
    destroyed.map(drop)
}

/// Work that holds files which an apply has displaced stays, so that the apply can still be undone.
async fn remove_work(store: &WorkStore, id: &str) -> Result<()> {
    match store.find(id).await? {
        Some(work) if !work.has_displaced_files() => work.remove().await,
        _ => Ok(()),
    }
}
