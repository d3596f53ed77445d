//! The file that describes one agent.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cofferdam_runtime::directories;
use serde::Deserialize;

use super::files::Source;
use super::login::Login;
use crate::{Error, Result};

const BUILT_IN: [(&str, &str); 4] = [
    ("aider", include_str!("profiles/aider.toml")),
    ("claude", include_str!("profiles/claude.toml")),
    ("codex", include_str!("profiles/codex.toml")),
    ("mini-swe-agent", include_str!("profiles/mini-swe-agent.toml")),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Profile {
    /// Its name on `PATH`, or its absolute path.
    pub(super) program: String,
    #[serde(default)]
    pub(super) args: Vec<String>,
    /// The presets that it runs under, beside the user's own policy.
    #[serde(default)]
    pub(super) presets: Vec<String>,
    /// Further rules on the network that it needs.
    #[serde(default)]
    pub(super) allow: Vec<String>,
    /// What to tell a user who has none of its logins.
    pub(super) login_help: Option<String>,
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    /// By path in the home directory, the files to write if they are missing.
    #[serde(default)]
    pub(super) files: BTreeMap<PathBuf, String>,
    /// The arguments with which the program goes on with its last conversation.
    #[serde(default)]
    pub(super) resume: Vec<String>,
    /// The files and directories of the user's home that are copied into the agent's.
    #[serde(default)]
    pub(super) carry: Vec<PathBuf>,
    /// By the path of a JSON or TOML file in the user's home, the keys that are copied.
    #[serde(default)]
    pub(super) carry_keys: BTreeMap<PathBuf, Vec<String>>,
    #[serde(default)]
    pub(super) logins: Vec<Login>,
}

/// Where the user keeps profiles.
fn directory() -> Option<PathBuf> {
    Some(directories::configuration()?.join("agents"))
}

impl Profile {
    /// The user's own profile of this name comes before ours.
    pub(super) fn load(name: &str, workspace: Option<&Path>) -> Result<Self> {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if name.is_empty() || !is_plain {
            return Err(no_such_profile(name));
        }
        let own = match directory() {
            Some(directory) => {
                Source::read_users("profile", &directory.join(format!("{name}.toml")), workspace)?
            }
            None => None,
        };
        let built_in = BUILT_IN.iter().find(|(known, _)| *known == name);
        let built_in = built_in.map(|(_, text)| Source::new("profile", name, text));
        let source = own.or(built_in).ok_or_else(|| no_such_profile(name))?;
        source.decode(source.table()?)
    }
}

fn no_such_profile(name: &str) -> Error {
    let known = BUILT_IN.map(|(known, _)| known).join(", ");
    let own = directory().unwrap_or_default().join("NAME.toml");
    Error::invalid(
        "profile",
        format!("there is no \"{name}\"; choose from {known}, or write {}", own.display()),
    )
}
