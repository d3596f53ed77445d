//! The `cofferdam` command. It may use only the `cofferdam` crate, and the server.
#![forbid(unsafe_code)]

mod audit;
#[cfg(all(feature = "build", target_os = "linux"))]
mod build;
mod cli;
mod doctor;
mod foreground;
mod gc;
mod image;
#[cfg(feature = "kubernetes")]
mod kubernetes;
#[cfg(feature = "mcp")]
mod mcp;
mod named;
mod output;
mod policy;
mod progress;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod signals;
mod status;
mod terminal;
mod work;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use cli::{Cli, Subcommand};
use cofferdam::config::PublishedPort;
use cofferdam::named::Amendment;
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
            progress::clear_progress();
            say(&error);
            status::of_error(&error).into()
        }
    }
}

fn run_in_runtime(subcommand: Subcommand) -> Result<u8> {
    let mut builder = match subcommand {
        #[cfg(feature = "serve")]
        Subcommand::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build().map_err(Error::other)?;
    let result = runtime.block_on(dispatch(subcommand));
    // A thread may be waiting for input that will never come.
    runtime.shutdown_background();
    result
}

async fn dispatch(subcommand: Subcommand) -> Result<u8> {
    match subcommand {
        Subcommand::Run { options, command } => run::run(*options, &command).await,
        Subcommand::Agent(command) => run::run_agent(*command).await,
        Subcommand::Create(command) => named::create(*command).await,
        Subcommand::Exec(command) => named::exec(&command).await,
        Subcommand::Attach { name, id } => named::attach(&name, id).await,
        Subcommand::Logs { name, id } => named::logs(&name, id).await,
        Subcommand::Stop { names, all } => named::stop(names, all).await,
        Subcommand::Allow { name, rule } => named::amend(&name, Amendment::Allow(rule)).await,
        Subcommand::Deny { name, rule } => named::amend(&name, Amendment::Deny(rule)).await,
        Subcommand::Revoke { name, credential } => {
            named::amend(&name, Amendment::Revoke(credential)).await
        }
        Subcommand::Publish { name, port: PublishedPort { on_host, inside } } => {
            named::amend(&name, Amendment::Publish { on_host, inside }).await
        }
        Subcommand::Inspect { name, json } => named::inspect(&name, json).await,
        Subcommand::Cp { source, target } => named::copy(&source, &target).await,
        Subcommand::Start { name } => named::start(&name).await,
        Subcommand::Sync(command) => named::sync(&command).await,
        Subcommand::Approve(command) => named::approve(&command).await,
        Subcommand::Supervise { name, store } => named::supervise(&name, &store).await,
        #[cfg(feature = "mcp")]
        Subcommand::Mcp(options) => mcp::serve(*options).await,
        #[cfg(feature = "serve")]
        Subcommand::Serve(command) => serve::run(*command).await,
        Subcommand::Ls { json } => work::list(json).await,
        Subcommand::Diff(options) => work::diff(&options).await,
        Subcommand::Apply(options) => work::apply(&options).await,
        Subcommand::History(command) => work::history(&command).await,
        Subcommand::Rewind(command) => work::rewind(&command).await,
        Subcommand::Revert(command) => work::revert(&command).await,
        Subcommand::Fork(command) => named::fork(*command).await,
        Subcommand::Rm(command) => work::remove(&command).await,
        Subcommand::Image(command) => image::run(&command).await,
        Subcommand::Policy(command) => policy::run(&command),
        Subcommand::Audit(command) => audit::run(&command),
        Subcommand::Doctor { install_apparmor_profile: true, .. } => {
            doctor::install_apparmor_profile()
        }
        Subcommand::Doctor { json, backends, .. } => doctor::report(json, backends.config).await,
        Subcommand::Gc(backends) => gc::collect_garbage(&backends.config).await,
        #[cfg(feature = "kubernetes")]
        Subcommand::Kubernetes(command) => command.run(),
        Subcommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "cofferdam", &mut script);
            print(String::from_utf8_lossy(&script))?;
            Ok(0)
        }
    }
}
