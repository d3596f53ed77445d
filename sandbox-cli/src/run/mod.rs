//! `cofferdam run` and `cofferdam agent`.

mod creation;
mod options;
mod prompt;
mod review;

use std::ffi::OsString;

use clap::Args;
use cofferdam::config::{Config, Plan, Purpose};
use cofferdam::named::AgentName;
use cofferdam::text::{command_line, printable};
use cofferdam::{Action, Error, Exit, Limit, Limits, Result, Sandbox, WorkProgress};
pub(crate) use creation::{NO_COPY_LIMIT, announce, create, is_answered};
pub(crate) use options::RunOptions;
pub(crate) use review::{Intent, Review};

use crate::foreground::{self, Link, Screen, hints};
use crate::output::say;
use crate::signals::Signals;
use crate::work::watch::Watcher;
use crate::work::{current_directory, short_id, summary};
use crate::{status, terminal};

const MOST_DENIALS_SHOWN: usize = 10;

#[derive(Args)]
pub(crate) struct AgentCommand {
    /// claude, codex, aider, mini-swe-agent, or a profile of your own
    profile: String,
    /// Go on with the agent's last conversation, and with the work that it left here
    #[arg(long)]
    resume: bool,
    /// The agent's own arguments
    #[arg(last = true, value_name = "ARG")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    options: RunOptions,
}

pub(crate) async fn run(mut options: RunOptions, argv: &[OsString]) -> Result<u8> {
    let screen = Screen::default();
    let plan = options.plan(Purpose::Program, screen.clone())?;
    carry_out(plan, &options, argv, &command_line(argv), &screen, None).await
}

pub(crate) async fn run_agent(
    AgentCommand { profile, resume, arguments, mut options }: AgentCommand,
) -> Result<u8> {
    let screen = Screen::default();
    options.config = options.config.for_project_around(&current_directory()?);
    let mut plan = options.plan(Purpose::Agent, screen.clone())?;
    let agent = plan.add_profile(&profile)?;
    let mut argv: Vec<OsString> = agent.command.iter().map(Into::into).collect();
    if resume {
        argv.extend(agent.resume.iter().map(Into::into));
    }
    argv.extend(arguments);

    let work = if resume || !plan.config.quiet { plan.unapplied_work().await? } else { None };
    let news = match &work {
        Some(work) if resume => {
            plan.start = Some(work.workspace());
            Some(format!("going on with the work {}", short_id(work.id())))
        }
        Some(work) => Some(format!(
            "the work {} is not applied, and the agent starts without it; --resume goes on with the newest work",
            short_id(work.id())
        )),
        None if resume => {
            Some("no work is waiting, so the agent gets the directory as it is".into())
        }
        None => None,
    };
    let attends = terminal::is_interactive() && !plan.config.quiet;
    let name = AgentName::claim(&mut plan, resume, attends).await?;
    if !plan.config.quiet {
        news.into_iter().for_each(say);
        say(format_args!(
            "the sandbox is named {}, for \"cofferdam allow\", \"sync\" and \"exec\"",
            name.as_str()
        ));
    }
    carry_out(plan, &options, &argv, &format!("agent {profile}"), &screen, Some(name)).await
}

async fn carry_out(
    mut plan: Plan,
    options: &RunOptions,
    argv: &[OsString],
    label: &str,
    screen: &Screen,
    name: Option<AgentName>,
) -> Result<u8> {
    let limits = plan.limits()?;
    let progress = WorkProgress::new();
    // Until signals are caught, a signal ends this process outright, and the sandbox clears itself away.
    let (sandbox, ports) = create(&mut plan, label, &progress).await?;
    let mut watcher = Watcher::new(progress, plan.config.quiet)?;
    let serving = async {
        if let Some(name) = name
            && let Err(error) = name.serve(&sandbox, &plan, &ports).await
        {
            say(format_args!("the sandbox cannot be reached by its name: {error}"));
        }
        std::future::pending().await
    };
    let exit = tokio::select! {
        // The agent's first connection may cause an amendment, for which the server must be ready.
        biased;
        never = serving => never,
        exit = execute(&*sandbox, &plan.config, argv, screen, &mut watcher.signals) => exit,
    };
    let review = Review::secure(&*sandbox, options, plan.store.as_ref(), &mut watcher).await;
    match &exit {
        Ok(exit) => {
            if let Some(limit) = exit.limit() {
                say(advice(limit, sandbox.limits(), &limits, &options.config));
            }
            if !options.config.quiet {
                list_denials(exit);
            }
        }
        Err(error) => say(error),
    }
    if let Some(hint) = hints::for_outcome(&*sandbox, exit.as_ref(), screen) {
        say(hint);
    }
    // If the command's end is not known, its work is not taken for finished.
    let intent = match &exit {
        Ok(exit) if exit.limit().is_some() || exit.signal().is_some() => Intent::CutOff,
        Ok(_) => Intent::Ask,
        Err(_) => Intent::Leave,
    };
    let failure = review.conclude(intent).await;
    Ok(match exit {
        Ok(exit) => failure.unwrap_or_else(|| status::of_exit(&exit)),
        Err(error) => status::of_error(&error),
    })
}

/// A denied program has been told so on its own standard error. A network client has not.
pub(crate) fn list_denials(exit: &Exit) {
    let (programs, others): (Vec<_>, Vec<_>) =
        exit.denials().iter().partition(|denial| matches!(denial.action, Action::Run(_)));
    for denial in others.iter().take(MOST_DENIALS_SHOWN) {
        say(denial);
    }
    if let Some(more @ 1..) = others.len().checked_sub(MOST_DENIALS_SHOWN) {
        say(format_args!("and {} more", summary::count(more, "denial")));
    }
    if !programs.is_empty() {
        say(format_args!("{} denied", summary::count(programs.len(), "program")));
    }
}

async fn execute(
    sandbox: &dyn Sandbox,
    config: &Config,
    argv: &[OsString],
    screen: &Screen,
    signals: &mut Signals,
) -> Result<Exit> {
    let link = Link::for_our_streams();
    let command = link.command(argv, config);
    // The start may wait for approval, so a signal must be able to interrupt it.
    let child = tokio::select! {
        child = sandbox.spawn(command) => child?,
        signal = signals.interruption() => return Ok(Exit::killed(signal.number(), Default::default())),
    };
    let exit = foreground::follow(child, link, sandbox.limits(), screen, signals).await?;
    exit.ok_or_else(|| Error::Other("the command's end is not known".into()))
}

/// A limit in force that is lower than the one asked for is the ceiling's, and no flag raises it.
fn advice(limit: Limit, in_force: &Limits, asked_for: &Limits, config: &Config) -> String {
    let value_in = |limits: &Limits| match limit {
        Limit::Memory => limits.memory().to_string(),
        Limit::Disk => limits.disk().to_string(),
        Limit::Processes => format!("{}, with {} threads", limits.processes(), limits.threads()),
        Limit::Lifetime => format!("{:?}", limits.lifetime().unwrap_or_default()),
        _ => format!("{:?}", foreground::time_limit(limits).unwrap_or_default()),
    };
    let flag = match limit {
        Limit::Memory => "memory",
        Limit::Disk => "disk",
        Limit::Processes => "processes",
        _ => "timeout",
    };
    let value = value_in(in_force);
    let remedy = match &config.ceiling {
        _ if value == value_in(asked_for) => format!("; --{flag} raises it"),
        Some(ceiling) => format!(", which the ceiling {} sets", printable(ceiling)),
        None => ", which this machine's ceiling sets".into(),
    };
    format!("the command reached the {limit} limit ({value}){remedy}")
}
