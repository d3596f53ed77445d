//! The `cofferdam` command. It may use only the `cofferdam` crate.
#![forbid(unsafe_code)]

mod audit;
mod backends;
mod cli;
mod doctor;
mod gc;
mod governance;
mod mcp;
mod options;
mod output;
mod policy;
mod run;
mod signals;
mod status;
mod terminal;
mod work;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use cli::{Cli, Subcommand};
use cofferdam::{Error, Result};
use output::{print, say};

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // If the usage cannot be printed, there is nobody to tell.
            error.print().ok();
            return if error.use_stderr() { status::FAILED.into() } else { ExitCode::SUCCESS };
        }
    };
    match run_in_runtime(cli.subcommand) {
        Ok(status) => status.into(),
        Err(error) => {
            say(&error);
            status::of_error(&error).into()
        }
    }
}

fn run_in_runtime(subcommand: Subcommand) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::Other(error.into()))?;
    let result = runtime.block_on(dispatch(subcommand));
    // A thread may be waiting for input that will never come.
    runtime.shutdown_background();
    result
}

async fn dispatch(subcommand: Subcommand) -> Result<u8> {
    match subcommand {
        Subcommand::Run { options, command } => run::run(&options, &command).await,
        Subcommand::Mcp(options) => mcp::serve(*options).await,
        Subcommand::Ls { json } => work::list(json).await,
        Subcommand::Diff(options) => work::diff(&options).await,
        Subcommand::Apply(options) => work::apply(&options).await,
        Subcommand::Rm { work } => work::remove(&work).await,
        Subcommand::Policy(command) => policy::run(&command),
        Subcommand::Audit(command) => audit::run(&command),
        Subcommand::Doctor { json, backends } => doctor::report(json, &backends).await,
        Subcommand::Gc(backends) => gc::collect_garbage(&backends).await,
        Subcommand::Kubernetes(command) => command.run(),
        Subcommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "cofferdam", &mut script);
            print(String::from_utf8_lossy(&script))?;
            Ok(0)
        }
    }
}
