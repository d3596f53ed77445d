//! `cofferdam image build`.

use std::path::PathBuf;

use clap::{Arg, Args};
use cofferdam::config::{Config, Machine, Plan, Purpose, Variable};
use cofferdam::images::{Image, ImageBuild, ImageStore, Progress};
use cofferdam::text::printable;
use cofferdam::{Error, Result, TerminalApprover};

use crate::output::say;
use crate::progress::{clear_progress, reporter};
use crate::signals::Signals;

/// The settings of a sandbox that mean something to a build, beside its limits and approvals.
const HEEDED: [&str; 13] = [
    "policy",
    "allow",
    "ask",
    "credential",
    "quiet",
    "hide",
    "reveal",
    "ceiling",
    "audit",
    "audit_key",
    "collector",
    "otlp",
    "pull",
];

#[derive(Args)]
pub(crate) struct BuildCommand {
    /// The directory with the Dockerfile, and the files that it copies
    directory: PathBuf,
    /// The name of the new image, such as tools:1
    name: String,
    /// The Dockerfile [default: DIRECTORY/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Give an ARG its value, or with no value pass on your own variable
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = Variable::parser())]
    build_arg: Vec<Variable>,
    /// Make every step anew
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    rules: Rules,
}

#[derive(Args)]
#[command(mut_args = refuse_the_unheeded)]
struct Rules {
    #[command(flatten)]
    config: Config,
}

fn refuse_the_unheeded(argument: Arg) -> Arg {
    let is_own = ["directory", "name", "file", "target", "build_arg", "no_cache"];
    let id = argument.get_id().as_str();
    let is_heeded =
        HEEDED.contains(&id) || matches!(argument.get_help_heading(), Some("Limits" | "Approvals"));
    if is_heeded || is_own.contains(&id) {
        return argument;
    }
    // Every build has a name, so this refuses the option whenever it is given.
    argument.hide(true).conflicts_with("name")
}

pub(crate) async fn run(command: &BuildCommand) -> Result<Image> {
    let mut config = command.rules.config.clone();
    let mut build =
        ImageBuild::new(&command.directory).cache(!command.no_cache).pull(config.pull());
    if let Some(file) = &command.file {
        build = build.file(file);
    }
    if let Some(stage) = &command.target {
        build = build.target(stage);
    }
    for argument in &command.build_arg {
        build = build.arg(&argument.name, argument.resolve()?.to_string_lossy());
    }

    let mut store = ImageStore::open_default()?;
    if !config.quiet {
        store = store.on_progress(printer());
    }
    config.workspace = Some(command.directory.clone());
    let mut plan = Plan::new(config.over_users_file()?.for_a_build());
    plan.purpose = Purpose::Day;
    plan.machine = Machine::read()?;
    plan.approver = Some(std::sync::Arc::new(TerminalApprover::new()));
    let rules = plan.builder()?;

    let mut signals = Signals::catch()?;
    let built = tokio::select! {
        built = build.run(&store, &rules, &command.name) => built?,
        _ = signals.interruption() => return Err(Error::other("the build was interrupted; its finished steps are kept")),
    };
    clear_progress();
    built.notes.iter().for_each(say);
    Ok(built.image)
}

/// Prints each step and its output, which must not drive the terminal.
fn printer() -> impl Fn(&Progress) {
    let others = reporter();
    move |progress| match progress {
        Progress::Building { .. } => {
            clear_progress();
            say(progress);
        }
        Progress::SettingUp(output) => {
            for line in
                String::from_utf8_lossy(output).split(['\n', '\r']).filter(|line| !line.is_empty())
            {
                say(format_args!("  {}", printable(line.replace('\t', "    "))));
            }
        }
        Progress::Preparing => {}
        _ => others(progress),
    }
}
