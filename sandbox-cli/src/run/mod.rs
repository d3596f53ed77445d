//! `cofferdam run`.

mod input;
mod prompt;
mod relay;
mod review;

use std::ffi::OsString;

use cofferdam::storage::WorkStore;
use cofferdam::text::{command_line, printable};
use cofferdam::{
    Action, Command, Exit, Level, Limit, Limits, Restriction, Result, Sandbox, SandboxBuilder,
    TerminalApprover, WorkProgress,
};
pub(crate) use review::{PatchFile, Review};

use crate::options::RunOptions;
use crate::output::say;
use crate::signals::Signals;
use crate::status;
use crate::terminal::{self, RawMode};
use crate::work::watch::Watcher;
use crate::work::{self, COMMAND_LABEL, summary};

const MOST_HIDDEN_SHOWN: usize = 8;
const MOST_DENIALS_SHOWN: usize = 10;
/// This much of a command is enough to recognise it by.
const LONGEST_COMMAND_LABEL: usize = 200;

pub(crate) async fn run(options: &RunOptions, argv: &[OsString]) -> Result<u8> {
    let (builder, of_policy) = options.builder()?;
    let limits = options.limits(of_policy);
    let progress = WorkProgress::new();
    let builder =
        builder.limits(limits).approver(TerminalApprover::new()).work_progress(progress.clone());
    let (builder, store) = save_work(builder, options, &command_line(argv))?;
    // Until signals are caught, a signal ends this process outright, and the sandbox clears itself
    // away.
    let sandbox = builder.create().await?;
    print_notes(&*sandbox, options.quiet);
    let mut watcher = Watcher::new(progress, options.quiet)?;

    let exit = execute(&*sandbox, options, argv, &mut watcher.signals).await;
    let review = Review::secure(&*sandbox, options, store.as_ref(), &mut watcher).await;
    match &exit {
        Ok(exit) => {
            if let Some(limit) = exit.limit() {
                say(advice(limit, sandbox.limits(), &limits, options));
            }
            if !options.quiet {
                list_denials(exit);
            }
        }
        Err(error) => say(error),
    }
    let failure = match (&exit, &options.patch) {
        // The command's end is not known, so its work is not taken for finished.
        (Err(_), _) => review.leave_for_later().await,
        (Ok(_), patch) => {
            review.conclude(patch.as_deref().map_or(PatchFile::None, PatchFile::Always), true).await
        }
    };
    Ok(match exit {
        Ok(exit) => failure.unwrap_or_else(|| status::of_exit(&exit)),
        Err(error) => status::of_error(&error),
    })
}

/// Has the work saved, unless it is not wanted. Also returns the store.
pub(crate) fn save_work(
    builder: SandboxBuilder,
    options: &RunOptions,
    command: &str,
) -> Result<(SandboxBuilder, Option<WorkStore>)> {
    if options.discard {
        // A sandbox that saves nothing must still not see what others have saved.
        // If there can be no store, there is nothing to see.
        let store = work::open_store().into_iter();
        return Ok((store.fold(builder, SandboxBuilder::conceal_work_in), None));
    }
    let store = work::open_store()?;
    let command: String = command.chars().take(LONGEST_COMMAND_LABEL).collect();
    Ok((builder.save_work_in(&store).work_label(COMMAND_LABEL, command), Some(store)))
}

/// Weaker isolation than was hoped for is a warning, which is given even to one who wants quiet.
pub(crate) fn print_notes(sandbox: &dyn Sandbox, is_quiet: bool) {
    if is_quiet && sandbox.enforcement().level(Restriction::Isolation) == Level::Kernel {
        return;
    }
    crate::backends::clear_progress(sandbox.backend());
    for note in sandbox.notes().iter() {
        say(note);
    }
    let names: Vec<_> = sandbox.hidden().iter().take(MOST_HIDDEN_SHOWN).map(printable).collect();
    let more = match sandbox.hidden().len() - names.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    if !names.is_empty() {
        say(format_args!(
            "secrets hidden: {}{more} (--reveal PATTERN shows one)",
            names.join(", ")
        ));
    }
}

/// A denied program has been told so on its own standard error. A network client has not.
fn list_denials(exit: &Exit) {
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
    options: &RunOptions,
    argv: &[OsString],
    signals: &mut Signals,
) -> Result<Exit> {
    let (program, args) = argv.split_at(1);
    let mut command = Command::new(&program[0]).args(args);
    let size = terminal::is_interactive().then(terminal::size);
    match size {
        Some(size) => {
            let kind = std::env::var_os("TERM").filter(|_| !options.sets("TERM"));
            command = kind
                .into_iter()
                .fold(command.terminal(size), |command, kind| command.env("TERM", kind));
        }
        None if input::is_worth_reading() => command = command.stdin_piped(),
        None => {}
    }
    let has_input = command.has_input();
    // The start may wait for approval, so a signal must be able to interrupt it.
    let child = tokio::select! {
        child = sandbox.spawn(command) => child?,
        signal = signals.interruption() => return Ok(Exit::killed(signal.number(), Default::default())),
    };
    let _raw = size.and_then(|_| RawMode::enter());
    let _input = has_input.then(|| input::forward(child.handle())).transpose()?;
    let limits = sandbox.limits();
    let timeout = limits
        .command_timeout()
        .map_or(limits.lifetime(), |timeout| timeout.min(limits.lifetime()));
    relay::relay(child, signals, timeout).await
}

/// A limit in force that is lower than the one asked for is the ceiling's, and no flag raises it.
fn advice(limit: Limit, in_force: &Limits, asked_for: &Limits, options: &RunOptions) -> String {
    let value_in = |limits: &Limits| match limit {
        Limit::Memory => limits.memory().to_string(),
        Limit::Disk => limits.disk().to_string(),
        Limit::Processes => format!("{}, with {} threads", limits.processes(), limits.threads()),
        Limit::Lifetime => format!("{:?}", limits.lifetime()),
        _ => format!("{:?}", limits.command_timeout().unwrap_or_default().min(limits.lifetime())),
    };
    let flag = match limit {
        Limit::Memory => "memory",
        Limit::Disk => "disk",
        Limit::Processes => "processes",
        _ => "timeout",
    };
    let value = value_in(in_force);
    let remedy = match options.governance.ceiling.as_ref().filter(|_| value != value_in(asked_for))
    {
        Some(ceiling) => format!(", which the ceiling {} sets", printable(ceiling)),
        None => format!("; --{flag} raises it"),
    };
    format!("the command reached the {limit} limit ({value}){remedy}")
}
