//! Turns an agent's profile into settings and rules.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;

use std::path::{Path, PathBuf};

use cofferdam_runtime::HOME;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::carried::Carried;
use super::profile::{Login, Profile};
use super::project_home::home_of_project;
use super::{Config, Mode, Plan, Variable, find_program};
use crate::named::NamedSandbox;
use crate::storage::{SavedWork, WorkState};
use crate::{Error, Policy, Result, Rules, Sandbox};

/// What an agent has in place of its key. It is the same each time, because an agent may remember which
/// key its user has accepted. The gateway sets the real one whatever the agent sends.
const PLACEHOLDER: &str = "cofferdam-keeps-the-real-key-outside";

/// How to start an agent in a sandbox that was set up for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Agent {
    /// The name by which a user would run it.
    pub program: String,
    /// The program as it is found inside, and the profile's arguments.
    pub command: Vec<String>,
    /// The further arguments with which it goes on with its last conversation.
    #[serde(skip)]
    pub resume: Vec<String>,
    #[serde(skip)]
    files: BTreeMap<PathBuf, String>,
    #[serde(skip)]
    pub(super) carried: Carried,
}

impl Plan {
    /// Adds all that the profile of this name needs: `claude`, `codex`, `aider`, `mini-swe-agent`, or one of
    /// the user's own. The plan's own settings come first. The agent's home needs a store.
    pub fn add_profile(&mut self, name: &str) -> Result<Agent> {
        let profile = Profile::load(name, self.config.directory())?;
        let mut command = vec![locate(&profile.program, &mut self.config)?];
        command.extend(profile.args.iter().cloned());

        let mut rules = Rules::builder();
        for preset in &profile.presets {
            rules = rules.extend(&Rules::preset(preset)?);
        }
        let mut variables = profile.env.clone();
        for (login, is_brokered_by_user) in usable_logins(&profile, self.policy()?)? {
            let url = login.url()?;
            rules = rules.extend(&login.rules(&url, is_brokered_by_user)?);
            command.extend(login.args.iter().map(|argument| argument.replace("{url}", &url)));
            variables.extend(login.url_variable.clone().zip(login.url_from_variable()));
            if !is_brokered_by_user {
                variables.insert(login.variable.clone(), PLACEHOLDER.into());
            }
        }
        self.rules.insert(0, rules.build()?);

        let config = &mut self.config;
        let variables =
            variables.into_iter().map(|(name, value)| Variable { name, value: Some(value.into()) });
        config.env.splice(..0, variables);
        config.agent.get_or_insert_with(|| name.into());
        let workspace = config.workspace.as_deref().unwrap_or(Path::new(""));
        if config.home.is_none() {
            config.home = Some(home_of_project(name, workspace, self.store.as_ref())?);
        }
        let agent = Agent {
            carried: Carried::read(&profile.carry, &profile.carry_keys)?,
            program: profile.program,
            command,
            resume: profile.resume,
            files: profile.files,
        };
        Ok(self.agent.insert(agent).clone())
    }

    /// The work that this plan's agent last left on its directory, unless all of it has been applied. To go
    /// on with it, make its workspace the plan's `start`.
    pub async fn unapplied_work(&self) -> Result<Option<SavedWork>> {
        let config = &self.config;
        let (Some(store), Some(directory), None | Some(Mode::Cow)) =
            (&self.store, config.directory(), config.mode)
        else {
            return Ok(None);
        };
        let mut of_named = Vec::new();
        for named in NamedSandbox::all(store)? {
            // The work of a record that cannot be read is ordinary saved work.
            of_named.extend(named.record().map(|record| record.work).unwrap_or_default());
        }
        let is_own = |work: &SavedWork| {
            Some(work.agent()) == config.agent.as_deref()
                && work.is_for(directory)
                && work.state() != WorkState::Running
                && !of_named.iter().any(|id| id == work.id())
        };
        let newest = store.work().list().await?.into_iter().find(is_own);
        Ok(newest.filter(|work| work.state() != WorkState::Applied))
    }
}

impl Agent {
    pub(crate) fn new(program: String, command: Vec<String>) -> Self {
        Self {
            program,
            command,
            resume: Vec::new(),
            files: BTreeMap::new(),
            carried: Carried::default(),
        }
    }

    /// Writes the profile's files into a home that lacks them.
    pub(super) async fn write_first_settings(&self, sandbox: &dyn Sandbox) -> Result<()> {
        for (path, content) in &self.files {
            let path = Path::new(HOME).join(path);
            match sandbox.stat(&path).await {
                Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => {
                    sandbox.write(&path, content).await?
                }
                found => drop(found?),
            }
        }
        Ok(())
    }
}

/// Shows the sandbox the installed program, and returns what to run there.
fn locate(program: &str, config: &mut Config) -> Result<String> {
    if config.image.is_some() {
        return Ok(program.into());
    }
    let Some(real) = find_program(program.as_ref(), config.directory()) else {
        let reason =
            "it is not on PATH; install it, or name an image that has it with --image".into();
        return Err(Error::ProgramNotFound { program: program.into(), reason });
    };
    config.read.push(installation_of(&real).into());
    Ok(real.to_string_lossy().into())
}

/// A program from npm or from Codex's installer needs its package, and one in a Python environment needs all of that.
fn installation_of(program: &Path) -> &Path {
    let is_package = |directory: &&Path| {
        let is_from_npm = directory.join("package.json").is_file()
            && directory.iter().any(|name| name == "node_modules");
        is_from_npm || directory.join("codex-package.json").is_file()
    };
    let environment = program.ancestors().nth(2).filter(|root| root.join("pyvenv.cfg").is_file());
    program.ancestors().find(is_package).or(environment).unwrap_or(program)
}

/// One login for each service, and whether a credential of the user's own already fills its variable.
fn usable_logins(profile: &Profile, policy: Option<Rules>) -> Result<Vec<(&Login, bool)>> {
    let network = policy.and_then(|policy| policy.network()).unwrap_or_default();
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
