//! Creates a sandbox, with a person's word if its directory is very large or its isolation weaker.

use std::io::{self, Write};
use std::sync::Arc;

use cofferdam::config::{Config, Plan, accept_weaker_tier};
use cofferdam::text::{first_few, printable};
use cofferdam::{
    ByteSize, Error, ForwardedPort, Level, Restriction, Result, Sandbox, WorkProgress,
};
use rustix::termios::isatty;

use crate::output::say;
use crate::progress::clear_progress;
use crate::terminal;
use crate::work::COMMAND_LABEL;
use crate::work::watch::showing_progress;

pub(crate) const NO_COPY_LIMIT: ByteSize = ByteSize::gib(1 << 20);

/// The ports stay open for as long as they are held. `command` is what the work is listed under.
pub(crate) async fn create(
    plan: &mut Plan,
    command: &str,
    progress: &WorkProgress,
) -> Result<(Arc<dyn Sandbox>, Vec<ForwardedPort>)> {
    let attempt = async |plan: &Plan| {
        let builder = plan.builder()?.work_label(COMMAND_LABEL, first_words(command));
        let builder = builder.work_progress(progress.clone());
        showing_progress(progress, plan.config.quiet, builder.create()).await
    };
    let sandbox = loop {
        match attempt(plan).await {
            Err(error) if !plan.config.quiet && is_answered(&error)? => {
                if matches!(error, Error::TooLargeToCopy { .. }) {
                    plan.config.copy_limit = Some(NO_COPY_LIMIT);
                }
            }
            created => break created?,
        }
    };
    let sandbox: Arc<dyn Sandbox> = sandbox.into();
    plan.machine.follow(&sandbox, say);
    let ports = plan.prepare(&*sandbox, say).await?;
    announce(&plan.config, &*sandbox, &ports);
    Ok((sandbox, ports))
}

/// Says what the user should know of a new sandbox.
pub(crate) fn announce(config: &Config, sandbox: &dyn Sandbox, ports: &[ForwardedPort]) {
    print_notes(sandbox, config.quiet);
    for (asked, port) in config.publish.iter().zip(ports) {
        if !config.quiet || asked.on_host == 0 {
            say(format_args!("port {} is at http://{}", asked.inside, port.address()));
        }
    }
}

/// Weaker isolation than was hoped for is a warning, which is given even to one who wants quiet.
fn print_notes(sandbox: &dyn Sandbox, is_quiet: bool) {
    if is_quiet && sandbox.enforcement().level(Restriction::Isolation) == Level::Kernel {
        return;
    }
    clear_progress();
    for note in sandbox.notes().iter() {
        say(note);
    }
    if !sandbox.hidden().is_empty() {
        let names = first_few(sandbox.hidden());
        say(format_args!("secrets hidden: {names} (--reveal PATTERN shows one)"));
    }
}

fn can_ask() -> bool {
    terminal::is_foreground() && isatty(rustix::stdio::stderr())
}

/// Puts a refusal that a person can lift to the one at the terminal. Returns whether to try again, and fails
/// if the answer is no. For a large copy, the caller then raises the limit.
pub(crate) fn is_answered(refusal: &Error) -> Result<bool> {
    let (question, outcome) = match refusal {
        _ if !can_ask() => return Ok(false),
        Error::TooLargeToCopy { .. } => ("copy it all the same", "nothing was copied"),
        Error::WeakerTier { .. } => ("use the Landlock tier from now on", "no sandbox was made"),
        _ => return Ok(false),
    };
    say(refusal);
    let ask = || {
        write!(io::stderr(), "cofferdam: {question}, [y]es or [n]o? ").ok()?;
        io::stdin().lines().next()?.ok()
    };
    if !matches!(&*ask().unwrap_or_default().trim().to_lowercase(), "y" | "yes") {
        return Err(Error::Other(outcome.into()));
    }
    if matches!(refusal, Error::WeakerTier { .. }) {
        say(format_args!("remove {} to be asked again", printable(accept_weaker_tier()?)));
    }
    Ok(true)
}

/// Enough of a command to recognise it by. No word is cut, since half of a secret would not be redacted.
fn first_words(command: &str) -> &str {
    const LONGEST: usize = 200;
    let spaces = command.match_indices(' ').map(|(at, _)| at).chain([command.len()]);
    &command[..spaces.take_while(|at| *at <= LONGEST).last().unwrap_or(0)]
}
