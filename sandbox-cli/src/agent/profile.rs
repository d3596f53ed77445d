//! The file that describes one agent.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use cofferdam::{Error, Result};
use encoding_rs::UTF_8;
use serde::Deserialize;

const VERSION: u32 = 1;
const LARGEST_FILE: u64 = 1 << 20;

const BUILT_IN: [(&str, &str); 4] = [
    ("aider", include_str!("../../profiles/aider.toml")),
    ("claude", include_str!("../../profiles/claude.toml")),
    ("codex", include_str!("../../profiles/codex.toml")),
    ("mini-swe-agent", include_str!("../../profiles/mini-swe-agent.toml")),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Profile {
    #[serde(rename = "version")]
    _version: Option<u32>,
    /// Its name on `PATH`, or its absolute path.
    pub(super) program: String,
    #[serde(default)]
    pub(super) args: Vec<String>,
    /// The presets that it runs under, beside the user's own policy.
    #[serde(default)]
    pub(super) presets: Vec<String>,
    /// What to tell a user who has none of its logins.
    pub(super) login_help: Option<String>,
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    /// By path in the home directory, the files to write if they are missing.
    #[serde(default)]
    pub(super) files: BTreeMap<PathBuf, String>,
    #[serde(default)]
    pub(super) logins: Vec<Login>,
}

/// One way to reach a model. Of those for one service, the first whose variable is set is used.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Login {
    /// It holds the secret on the host, and a placeholder inside.
    pub(super) variable: String,
    /// The preset that allows the API, which has a service of the same name.
    pub(super) preset: String,
    /// How the secret is sent, as in a policy.
    pub(super) attach: String,
    /// The variable that gives the API another address.
    pub(super) url_variable: Option<String>,
    /// More arguments for the program, in which `{url}` stands for the API's address.
    #[serde(default)]
    pub(super) args: Vec<String>,
}

/// Where the user keeps profiles.
fn directory() -> Option<PathBuf> {
    let named =
        std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("cofferdam/agents"))
}

impl Profile {
    /// The user's own profile of this name comes before ours.
    pub(super) fn load(name: &str, workspace: &Path) -> Result<Self> {
        if name.is_empty()
            || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        {
            return Err(no_such_profile(name));
        }
        if let Some(file) = directory().map(|directory| directory.join(format!("{name}.toml")))
            && let Some(text) = read_own(&file, workspace)?
        {
            return Self::parse(&text, &file.to_string_lossy());
        }
        let (_, text) = BUILT_IN
            .iter()
            .find(|(known, _)| *known == name)
            .ok_or_else(|| no_such_profile(name))?;
        Self::parse(text, name)
    }

    fn parse(text: &str, origin: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: Option<u32>,
        }

        let invalid = |error: toml::de::Error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|byte| *byte == b'\n').count();
            Error::invalid("profile", format!("{origin}:{line}: {}", error.message()))
        };
        let versioned: Versioned = toml::from_str(text).map_err(invalid)?;
        if versioned.version.is_some_and(|version| version != VERSION) {
            let reason =
                format!("{origin}: this release reads version {VERSION}; use a newer cofferdam");
            return Err(Error::invalid("profile", reason));
        }
        toml::from_str(text).map_err(invalid)
    }
}

/// A profile decides where a secret goes, so it must not be one that a sandbox can have written.
fn read_own(file: &Path, workspace: &Path) -> Result<Option<String>> {
    let failed = |error| Error::io("read the profile", file, error);
    let refuse =
        |reason: &str| Err(Error::invalid("profile", format!("{} {reason}", file.display())));
    let real = match file.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.map_err(failed)?,
    };
    if workspace.canonicalize().is_ok_and(|workspace| real.starts_with(workspace)) {
        return refuse("is inside the workspace; keep profiles where no sandbox can change them");
    }
    let mut bytes = Vec::new();
    let opened = std::fs::File::open(real).map_err(failed)?;
    opened.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(failed)?;
    if bytes.len() as u64 > LARGEST_FILE {
        return refuse("exceeds 1 MiB");
    }
    let (text, _, is_malformed) = UTF_8.decode(&bytes);
    if is_malformed {
        return refuse("is not text in UTF-8; save it as that");
    }
    Ok(Some(text.into()))
}

fn no_such_profile(name: &str) -> Error {
    let known = BUILT_IN.map(|(known, _)| known).join(", ");
    let own = directory().unwrap_or_default().join("NAME.toml");
    Error::invalid(
        "profile",
        format!("there is no \"{name}\"; choose from {known}, or write {}", own.display()),
    )
}
