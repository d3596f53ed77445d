//! `cofferdam policy`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, Subcommand};
use cofferdam::network::{Endpoint, HttpRequest};
use cofferdam::policy::Suggestion;
use cofferdam::text::printable;
use cofferdam::{Action, Error, Invocation, Narrowed, Policy, Result, Rules};

use crate::output::print;
use crate::{audit, status};

#[derive(Subcommand)]
pub(crate) enum PolicyCommand {
    /// Check a policy file or a preset
    Check {
        #[arg(value_name = "FILE|PRESET")]
        policy: PathBuf,
    },
    /// Say whether a command or a request is allowed, asks or is denied, and why
    Explain(Explain),
    /// Print the narrowest policy that allows what an audit log shows
    Suggest {
        #[arg(value_name = "FILE")]
        log: PathBuf,
    },
    /// Print the JSON Schema of policy files
    Schema,
}

#[derive(Args)]
pub(crate) struct Explain {
    #[arg(long, value_name = "FILE|PRESET")]
    policy: PathBuf,
    /// A policy that the other can only narrow
    #[arg(long, value_name = "FILE|PRESET")]
    ceiling: Option<PathBuf>,
    /// Explain a request instead, such as "DELETE https://api.example.com/x"
    #[arg(long, value_name = "REQUEST", conflicts_with = "command")]
    request: Option<String>,
    /// Explain whether the program may run as this user, such as root
    #[arg(long, value_name = "USER", conflicts_with = "request")]
    user: Option<String>,
    #[arg(value_name = "PROGRAM", required_unless_present = "request", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(command: &PolicyCommand) -> Result<u8> {
    match command {
        PolicyCommand::Check { policy } => match Rules::load(policy) {
            Ok(rules) => print(format_args!("ok {}\n", rules.fingerprint().unwrap_or_default()))?,
            Err(error) => {
                crate::output::say(error);
                return Ok(status::REJECTED);
            }
        },
        PolicyCommand::Explain(explain) => explain.run()?,
        PolicyCommand::Suggest { log } => {
            let mut suggestion = Suggestion::new();
            audit::each_record(log, |record| {
                suggestion.add(&record);
                Ok(())
            })?;
            print(suggestion)?;
        }
        PolicyCommand::Schema => print(Rules::json_schema() + "\n")?,
    }
    Ok(0)
}

fn request(text: &str) -> Result<Action> {
    let (method, url) = text.trim().split_once(' ').unwrap_or(("GET", text));
    let unclear = || Error::invalid("request", "write it like \"GET https://example.com/path\"");
    let url = url::Url::parse(url.trim()).map_err(|_| unclear())?;
    let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or_else(unclear)?;
    Ok(Action::Request(HttpRequest::new(method, Endpoint::new(host.parse()?, port), url.path())))
}

impl Explain {
    fn command(&self) -> Action {
        let mut invocation = Invocation::new(&self.command[0], &self.command[1..]);
        // A sandbox would look through links too.
        let path = std::env::var_os("PATH").unwrap_or_default();
        let places: Vec<_> = if invocation.program.components().count() > 1 {
            vec![PathBuf::new()]
        } else {
            std::env::split_paths(&path).collect()
        };
        invocation.aliases.extend(
            places.iter().find_map(|place| place.join(&invocation.program).canonicalize().ok()),
        );
        Action::Run(invocation)
    }

    fn run(&self) -> Result<()> {
        let action = self.request.as_deref().map_or_else(|| Ok(self.command()), request)?;
        let mut policy: Arc<dyn Policy> = Arc::new(Rules::load(&self.policy)?);
        if let Some(ceiling) = &self.ceiling {
            policy = Arc::new(Narrowed::new(Rules::load(ceiling)?, policy));
        }
        let mut decision = policy.decide(&action);
        if let Some(user) = self.user.as_ref().filter(|user| *user != "sandbox") {
            let on_user =
                policy.decide(&Action::run_as(user, &self.command[0], &self.command[1..]));
            if on_user.verdict() >= decision.verdict() {
                decision = on_user;
            }
        }
        let rule = printable(decision.rule());
        let reason = printable(decision.reason().unwrap_or_default());
        print(format_args!("{}\nrule: {rule}\nreason: {reason}\n", decision.verdict()))
    }
}
