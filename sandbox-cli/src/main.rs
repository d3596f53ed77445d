//! The `cofferdam` command. It may use only the `cofferdam` crate.
#![forbid(unsafe_code)]

mod audit;
mod backends;
mod doctor;
mod governance;
mod mcp;
mod options;
mod policy;
mod run;
mod signals;
mod status;
mod terminal;
mod work;

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use clap::{CommandFactory, Parser};
use options::{Cli, Subcommand};
use rustix::event::{PollFd, PollFlags, poll};

static WAITS_FOR_READERS: AtomicBool = AtomicBool::new(true);

/// Our own messages go to standard error. If that is closed, there is nobody to tell.
fn say(message: impl std::fmt::Display) {
    let mut stderr = [PollFd::from_borrowed_fd(rustix::stdio::stderr(), PollFlags::OUT)];
    if !WAITS_FOR_READERS.load(Relaxed) && poll(&mut stderr, Some(&Default::default())) != Ok(1) {
        return;
    }
    std::io::stderr().write_all(format!("cofferdam: {message}\n").as_bytes()).ok();
}

/// Our messages may go to the same reader that has stalled the command's output, and must not hang on it.
fn stop_waiting_for_readers() {
    WAITS_FOR_READERS.store(false, Relaxed);
}

/// A reader that has seen enough, as `head` has, ends us quietly.
fn print(text: impl std::fmt::Display) -> cofferdam::Result<()> {
    match std::io::stdout().write_all(text.to_string().as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
            std::process::exit(status::of_signal(13).into())
        }
        other => other.map_err(|error| cofferdam::Error::io("write to", "standard output", error)),
    }
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            error.print().ok();
            return if error.use_stderr() { status::FAILED.into() } else { ExitCode::SUCCESS };
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result =
        runtime.map_err(|error| cofferdam::Error::Other(error.into())).and_then(|runtime| {
            let result = runtime.block_on(async {
                match cli.subcommand {
                    Subcommand::Run { options, command } => run::run(&options, &command).await,
                    Subcommand::Mcp(options) => mcp::serve(*options).await,
                    Subcommand::Ls { json } => work::list(json).await,
                    Subcommand::Diff(options) => work::diff(&options).await,
                    Subcommand::Apply(options) => work::apply(&options).await,
                    Subcommand::Rm { work } => work::remove(&work).await,
                    Subcommand::Policy(command) => policy::run(&command),
                    Subcommand::Audit(command) => audit::run(&command),
                    Subcommand::Doctor { json, backends } => doctor::report(json, &backends).await,
                    Subcommand::Gc(backends) => backends.collect_garbage().await,
                    Subcommand::Kubernetes(command) => command.run(),
                    Subcommand::Completions { shell } => {
                        let mut script = Vec::new();
                        clap_complete::generate(
                            shell,
                            &mut Cli::command(),
                            "cofferdam",
                            &mut script,
                        );
                        print(String::from_utf8_lossy(&script)).map(|()| 0)
                    }
                }
            });
            // A thread may be waiting for input that will never come.
            runtime.shutdown_background();
            result
        });
    result.inspect_err(|error| say(error)).unwrap_or_else(|error| status::of_error(&error)).into()
}
