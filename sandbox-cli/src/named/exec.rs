//! `cofferdam exec` and `attach`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use cofferdam::config::Variable;
use cofferdam::named::{NamedSandbox, Record};
use cofferdam::remote::RemoteSandbox;
use cofferdam::{Action, Child, Command, Error, Exit, Result, Sandbox};

use super::approve::{AskOrLeave, answer_approvals};
use super::stopped_error;
use crate::foreground::{self, Link, Screen, hints};
use crate::output::{print, say};
use crate::run::list_denials;
use crate::signals::Signals;
use crate::{status, terminal};

#[derive(Args)]
pub(crate) struct ExecCommand {
    /// The sandbox
    name: String,
    /// The directory to start in, from the top of the workspace [default: where the sandbox was created]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Run it as this user of the image, such as root, if the sandbox's policy grants that
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// Set a variable, or with no value pass on your own
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = Variable::parser())]
    env: Vec<Variable>,
    /// Leave it running in the background, and print its id
    #[arg(short, long)]
    detach: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl ExecCommand {
    fn command(&self, link: Link, Record { mut config, agent, .. }: Record) -> Result<Command> {
        let mut argv = self.command.clone();
        if let Some(agent) = agent
            && argv[0] == *agent.program
        {
            argv.splice(..1, agent.command.iter().map(Into::into));
        }
        config.workdir = self.workdir.clone().or(config.workdir);
        config.user = self.user.clone().or(config.user);
        let mut command = link.command(&argv, &config);
        for variable in &self.env {
            command = command.env(&variable.name, variable.resolve()?);
        }
        Ok(command)
    }
}

/// One client's time with a sandbox.
struct Visit {
    name: String,
    sandbox: RemoteSandbox,
    screen: Screen,
}

pub(crate) async fn exec(exec: &ExecCommand) -> Result<u8> {
    let named = super::open(&exec.name)?;
    let visit = Visit::begin(&named).await?;
    let link = match Link::for_our_streams() {
        _ if exec.detach => Link::OutputOnly,
        Link::Terminal => Link::Session,
        other => other,
    };
    let command = exec.command(link, named.record()?)?;
    let run = async {
        if exec.detach {
            let (id, _) = visit.sandbox.spawn_background(command).await?;
            return print(format_args!("{id}\n")).map(|()| 0);
        }
        let child = match link {
            Link::Session => visit.sandbox.spawn_background(command).await?.1,
            _ => visit.sandbox.spawn(command).await?,
        };
        visit.follow(child, link).await
    };
    Ok(visit.answering_approvals(run).await)
}

/// With no id, the newest terminal session is meant, or else the newest process.
pub(crate) async fn attach(name: &str, id: Option<u64>) -> Result<u8> {
    let visit = Visit::begin(&super::open(name)?).await?;
    let processes = visit.sandbox.background_processes().await?;
    let meant =
        processes.iter().filter(|process| id.map_or(process.is_running, |id| process.id == id));
    let Some(process) = meant.max_by_key(|process| (process.has_terminal, process.id)) else {
        let reason = format!(
            "there is none to attach to; \"cofferdam logs {name}\" lists them, and \"cofferdam exec {name} -- bash\" starts one"
        );
        return Err(Error::invalid("process", reason));
    };
    let link = if process.has_terminal && terminal::is_interactive() {
        Link::Reattached
    } else {
        Link::Watcher
    };
    let run = async { visit.follow(visit.sandbox.attach(process.id).await?, link).await };
    Ok(visit.answering_approvals(run).await)
}

impl Visit {
    async fn begin(named: &NamedSandbox) -> Result<Self> {
        Ok(Self {
            name: named.name().into(),
            sandbox: named.connect().await?,
            screen: Screen::default(),
        })
    }

    /// Returns the exit status.
    async fn answering_approvals(&self, run: impl Future<Output = Result<u8>>) -> u8 {
        // It fails if the requests go elsewhere, and then nobody is asked here.
        let _attending =
            if terminal::is_interactive() { self.sandbox.attend().await.ok() } else { None };
        let approver = AskOrLeave { name: self.name.clone(), screen: self.screen.clone() };
        let error = tokio::select! {
            biased;
            result = run => match result {
                Ok(exit_status) => return exit_status,
                Err(error) => error,
            },
            () = answer_approvals(&self.sandbox, &approver) => return status::FAILED,
        };
        say(&error);
        self.explain(Err(&error));
        status::of_error(&error)
    }

    async fn follow(&self, child: Child, link: Link) -> Result<u8> {
        let mut signals = Signals::catch()?;
        let followed =
            foreground::follow(child, link, self.sandbox.limits(), &self.screen, &mut signals);
        let Some(exit) = followed.await? else {
            say(format_args!("detached; \"cofferdam attach {}\" comes back", self.name));
            return Ok(0);
        };
        if let Some(limit) = exit.limit() {
            say(format_args!("the command reached the sandbox's {limit} limit"));
        }
        list_denials(&exit);
        let preset =
            if exit.success() { None } else { hints::missing_preset(&self.screen.last_output()) };
        let is_closed = |preset: &&str| {
            !self.sandbox.gate().allowed_hosts().contains(&format!("the {preset} index"))
        };
        if let Some(rule) =
            preset.filter(is_closed).map(String::from).or_else(|| first_closed_host(&exit))
        {
            say(format_args!("\"cofferdam allow {} {rule}\" opens it", self.name));
        }
        self.explain(Ok(&exit));
        Ok(status::of_exit(&exit))
    }

    fn explain(&self, outcome: Result<&Exit, &Error>) {
        if self.sandbox.ending().is_some() || matches!(outcome, Err(Error::Ended(_))) {
            say(stopped_error(&self.name));
        } else if let Some(hint) = hints::for_outcome(&self.sandbox, outcome, &self.screen) {
            say(hint);
        }
    }
}

/// The first host that the command was refused only because no rule names it.
fn first_closed_host(exit: &Exit) -> Option<String> {
    let mut by_default = exit.denials().iter().filter(|denial| denial.rule == "network.default");
    by_default.find_map(|denial| match &denial.action {
        Action::Resolve(name) => Some(cofferdam::text::printable(name)),
        Action::Connect(endpoint) => Some(endpoint.to_string()),
        _ => None,
    })
}
