//! The user that a call is made as.

use std::path::{Path, PathBuf};

use axum::http::{HeaderMap, StatusCode, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cofferdam::{Command, Output};

use super::HOME;
use crate::refusal::{Answer, Refusal};

/// `None` is the sandbox's own user, whom E2B calls `user`. Any other needs the policy's grant of root.
pub(super) struct User(Option<String>);

impl User {
    pub(super) fn named(name: Option<&str>) -> Self {
        Self(name.filter(|name| !["", "user", "sandbox"].contains(name)).map(Into::into))
    }

    /// The SDKs send the name as that of a login with no password.
    pub(super) fn of(headers: &HeaderMap) -> Answer<Self> {
        let Some(value) = headers.get(header::AUTHORIZATION) else { return Ok(Self(None)) };
        let login = value
            .as_bytes()
            .strip_prefix(b"Basic ")
            .and_then(|text| BASE64_STANDARD.decode(text).ok());
        let login =
            login.ok_or_else(|| Refusal::invalid("the header Authorization names no user"))?;
        Ok(Self::named(String::from_utf8_lossy(&login).split(':').next()))
    }

    /// A relative path, and one that begins with `~`, starts from the user's home.
    pub(super) fn locate(&self, path: &str) -> PathBuf {
        let home = match self.0.as_deref() {
            None => HOME.into(),
            Some("root") => "/root".into(),
            Some(name) => Path::new("/home").join(name),
        };
        home.join(if path == "~" { "" } else { path.strip_prefix("~/").unwrap_or(path) })
            .components()
            .collect()
    }

    pub(super) fn running(&self, command: Command) -> Command {
        match &self.0 {
            Some(name) => command.user(name),
            None => command,
        }
    }

    /// The library's calls on files are the sandbox's own user's, so another user's are this script. Returns `None`
    /// for the own user.
    pub(super) fn script(&self, script: &str, paths: &[&Path]) -> Option<Command> {
        let command =
            Command::shell(script).arg("sh").args(paths).current_dir("/").env("LC_ALL", "C");
        Some(command.user(self.0.as_ref()?))
    }
}

/// Turns the failure of such a script into that of a call.
pub(super) fn check(output: &Output) -> Answer<()> {
    if output.success() {
        return Ok(());
    }
    Err(refusal_for(&output.stderr().to_string()))
}

pub(super) fn refusal_for(complaint: &str) -> Refusal {
    let is_missing = complaint.contains("No such file");
    Refusal::new(
        if is_missing { StatusCode::NOT_FOUND } else { StatusCode::BAD_REQUEST },
        complaint.trim(),
    )
}
