//! `cofferdam agent`: turns a profile into the options of a run.

mod profile;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam::text::hex;
use cofferdam::{Error, Policy, Result, Rules, Sandbox};
use profile::{Login, Profile};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::host::find_program;
use crate::options::RunOptions;
use crate::output::say;

const HOME: &str = "/home/sandbox";

/// What an agent has in place of its key. It is the same each time, because an agent may remember which
/// key its user has accepted. The gateway sets the real one whatever the agent sends.
const PLACEHOLDER: &str = "cofferdam-keeps-the-real-key-outside";

#[derive(Args)]
pub(crate) struct AgentCommand {
    /// claude, codex, aider, mini-swe-agent, or a profile of your own
    profile: String,
    /// The agent's own arguments
    #[arg(last = true, value_name = "ARG")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    options: RunOptions,
}

/// How to start an agent in a sandbox that was set up for it.
pub(crate) struct Launch {
    pub(crate) name: String,
    /// The name by which a user would run it.
    pub(crate) program: String,
    /// The program as it is found inside, and the profile's arguments.
    pub(crate) command: Vec<String>,
    files: BTreeMap<PathBuf, String>,
}

pub(crate) async fn run(
    AgentCommand { profile, arguments, mut options }: AgentCommand,
) -> Result<u8> {
    options.use_project_defaults()?;
    let launch = Launch::configure(&profile, &mut options)?;
    let argv: Vec<OsString> = launch.command.iter().map(Into::into).chain(arguments).collect();
    crate::run::run(&options, &argv, Some(&launch)).await
}

impl Launch {
    /// Adds to the options all that the profile of this name needs. The user's own flags come first.
    pub(crate) fn configure(name: &str, options: &mut RunOptions) -> Result<Self> {
        let profile = Profile::load(name, options.directory())?;
        let mut command = vec![locate(&profile.program, options)?];
        command.extend(profile.args.iter().cloned());

        let mut rules = Rules::builder();
        for preset in &profile.presets {
            rules = rules.extend(&Rules::preset(preset)?);
        }
        let mut variables = profile.env.clone();
        for (login, is_brokered_by_user) in usable_logins(&profile, options)? {
            let url = login.url()?;
            rules = rules.extend(&login.rules(&url, is_brokered_by_user)?);
            command.extend(login.args.iter().map(|argument| argument.replace("{url}", &url)));
            variables.extend(login.url_variable.clone().zip(login.url_from_variable()));
            if !is_brokered_by_user {
                variables.insert(login.variable.clone(), PLACEHOLDER.into());
            }
        }
        let flags = variables.iter().map(|(name, value)| format!("{name}={value}").into());
        options.env.splice(..0, flags);
        options.governance.of_profile = Some(rules.build()?);
        options.governance.agent.get_or_insert_with(|| name.into());
        if options.home.is_none() {
            options.home = Some(home_of_project(name, options.directory()));
        }
        Ok(Self { name: name.into(), program: profile.program, command, files: profile.files })
    }

    /// Writes the profile's files into a home that lacks them. An agent also starts without them.
    pub(crate) async fn write_first_settings(&self, sandbox: &dyn Sandbox) {
        for (path, content) in &self.files {
            let path = Path::new(HOME).join(path);
            let written = match sandbox.stat(&path).await {
                Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => {
                    sandbox.write(&path, content).await
                }
                other => other.map(drop),
            };
            if let Err(error) = written {
                say(format_args!("the agent starts without its profile's settings: {error}"));
            }
        }
    }
}

/// Shows the sandbox the installed program, and returns what to run there.
fn locate(program: &str, options: &mut RunOptions) -> Result<String> {
    if options.backends.image.is_some() {
        return Ok(program.into());
    }
    let Some(real) = find_program(program.as_ref(), options.directory()) else {
        let reason =
            "it is not on PATH; install it, or name an image that has it with --image".into();
        return Err(Error::ProgramNotFound { program: program.into(), reason });
    };
    options.read.push(installation_of(&real).into());
    Ok(real.to_string_lossy().into())
}

/// A program from npm needs its package, and one in a Python environment needs all of that.
fn installation_of(program: &Path) -> &Path {
    let is_package = |directory: &&Path| {
        directory.join("package.json").is_file()
            && directory.iter().any(|name| name == "node_modules")
    };
    let environment = program.ancestors().nth(2).filter(|root| root.join("pyvenv.cfg").is_file());
    program.ancestors().find(is_package).or(environment).unwrap_or(program)
}

/// One login for each service, and whether a credential of the user's own already fills its variable.
fn usable_logins<'a>(profile: &'a Profile, options: &RunOptions) -> Result<Vec<(&'a Login, bool)>> {
    let network =
        options.governance.policy()?.and_then(|policy| policy.network()).unwrap_or_default();
    let mut services = BTreeSet::new();
    let mut usable = Vec::new();
    for login in &profile.logins {
        let is_brokered =
            network.credentials.iter().any(|own| own.env.as_ref() == Some(&login.variable));
        let is_set = std::env::var_os(&login.variable).is_some_and(|value| !value.is_empty());
        if (is_brokered || is_set) && services.insert(&login.preset) {
            usable.push((login, is_brokered));
        }
    }
    if usable.is_empty() && !profile.logins.is_empty() {
        let variables: Vec<&str> = profile.logins.iter().map(|login| &*login.variable).collect();
        let help = profile.login_help.iter().map(|help| format!(". {help}")).collect::<String>();
        let reason =
            format!("export {}; its value stays outside the sandbox{help}", variables.join(" or "));
        return Err(Error::invalid("login", reason));
    }
    Ok(usable)
}

impl Login {
    fn url_from_variable(&self) -> Option<String> {
        std::env::var(self.url_variable.as_ref()?).ok().filter(|url| !url.is_empty())
    }

    fn url(&self) -> Result<String> {
        let usual = Rules::preset(&self.preset)?
            .network()
            .unwrap_or_default()
            .services
            .remove(&self.preset);
        let url = self.url_from_variable().or(usual).ok_or_else(|| {
            Error::invalid(
                "profile",
                format!("the preset {} is not that of a model's API", self.preset),
            )
        })?;
        Ok(url.trim_end_matches('/').into())
    }

    /// The policy that allows the API at this address, and sends the key there and nowhere else.
    fn rules(&self, url: &str, is_brokered_by_user: bool) -> Result<Rules> {
        let invalid = |cause: String| {
            Error::invalid("profile", format!("the login {}: {cause}", self.variable))
        };
        let origin = url::Url::parse(url)
            .map_err(|error| invalid(format!("its API's address is wrong: {error}")))?;
        let mut policy =
            json!({ "extends": [self.preset], "network": { "services": { &self.preset: url } } });
        if !is_brokered_by_user {
            policy["credentials"][&self.variable] = json!({
                "source": format!("env:{}", self.variable),
                "hosts": [origin.origin().ascii_serialization()],
                "attach": self.attach,
            });
        }
        let text = toml::to_string(&policy).map_err(|error| invalid(error.to_string()))?;
        Rules::from_toml(&text).map_err(|error| invalid(error.to_string()))
    }
}

/// The name is readable in `cofferdam ls`, and differs between two projects with the same last name.
fn home_of_project(agent: &str, workspace: &Path) -> String {
    let path = workspace.canonicalize().unwrap_or_else(|_| workspace.into());
    let last = path.file_name().unwrap_or_default().to_string_lossy();
    let last: String = last.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    format!("{agent}-{last}-{:.8}", hex(&Sha256::digest(path.as_os_str().as_bytes())))
}
