//! Turns an agent's profile into settings and rules.

use cofferdam_workspace::remotes_of;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};

use std::path::{Path, PathBuf};

use cofferdam_runtime::HOME;
use serde::{Deserialize, Serialize};

use super::carried::Carried;
use super::login::{self, Usable};
use super::profile::Profile;
use super::project_home::home_of_project;
use super::{Config, Mode, Plan, Variable, find_program};
use crate::named::NamedSandbox;
use crate::storage::{SavedWork, WorkState};
use crate::{Error, Policy, Result, Rules, Sandbox, Verdict};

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
        let mut command = locate(&profile.program, &mut self.config)?;
        command.extend(profile.args.iter().cloned());
        let own = self.policy()?;
        let logins = login::usable(&profile.logins, own.as_ref());
        if logins.is_empty() && !profile.logins.is_empty() {
            return Err(login::none_of(&profile.logins, profile.login_help.as_deref()));
        }
        self.add_rules_of(&profile, &logins, own)?;
        let mut variables = profile.env.clone();
        for login in &logins {
            command.extend(login.arguments()?);
            variables.extend(login.variables());
        }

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

    /// Adds only the rules that a profile can have, which needs neither its program nor a login.
    pub(crate) fn add_rules_of_profile(&mut self, name: &str) -> Result<()> {
        let profile = Profile::load(name, self.config.directory())?;
        self.add_rules_of(&profile, &Usable::all(&profile.logins), self.policy()?)
    }

    /// `own` is the user's policy.
    fn add_rules_of(
        &mut self,
        profile: &Profile,
        logins: &[Usable<'_>],
        own: Option<Rules>,
    ) -> Result<()> {
        let mut rules = Rules::builder();
        for preset in &profile.presets {
            rules = rules.extend(&Rules::preset(preset)?);
        }

        for rule in &profile.allow {
            rules = rules.network(Verdict::Allow, rule);
        }
        for login in logins {
            rules = rules.extend(&login.rules()?);
        }
        // Where the user has opened a remote, the user's rules are all that there is to it.
        let ruled = own.and_then(|own| own.network()).unwrap_or_default().remotes;
        for name in self.config.directory().map(remotes_of).unwrap_or_default().difference(&ruled) {
            rules = rules.remote(name);
        }
        self.rules.insert(0, rules.build()?);
        Ok(())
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
fn locate(program: &str, config: &mut Config) -> Result<Vec<String>> {
    let installed = find_program(program.as_ref(), config.directory());
    if config.image.is_some() {
        let Some(real) = installed.filter(|real| can_run_in_an_image(real)) else {
            return Ok(vec![program.into()]);
        };
        config.read.push(installation_of(&real).into());
        // An image's own program comes first, since it is sure to fit that image.
        let choose = r#"if command -v "$0" >/dev/null; then shift; exec "$0" "$@"; fi; exec "$@""#;
        return Ok(["sh", "-c", choose, program, &real.to_string_lossy()].map(Into::into).into());
    }
    let Some(real) = installed else {
        let reason =
            "it is not on PATH; install it, or name an image that has it with --image".into();
        return Err(Error::ProgramNotFound { program: program.into(), reason });
    };
    config.read.push(installation_of(&real).into());
    Ok(vec![real.to_string_lossy().into()])
}

/// A script would need its interpreter, and a program of the system would cover the image's own files.
fn can_run_in_an_image(program: &Path) -> bool {
    let mut start = [0; 4];
    let is_compiled = File::open(program).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"\x7fELF";
    is_compiled
        && !["/usr/bin", "/usr/sbin", "/bin", "/sbin"]
            .iter()
            .any(|system| program.starts_with(system))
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
