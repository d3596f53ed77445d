//! Talks to a remote with the user's own git, SSH keys and credential helpers, and nothing else of the
//! user's configuration: no hook, no submodule and no push option.

use std::ffi::OsString;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use cofferdam_runtime::text::printable;
use tokio::process::Command;

use crate::git::REPOSITORY_VARIABLES;
use crate::git::clone::redact;
use crate::git::settings::Listing;
use crate::git::spool::Spool;

const TIMEOUT: Duration = Duration::from_secs(3600);
const LONGEST_COMPLAINT: u64 = 2000;

/// The settings that say how a server is reached, by the start of their keys.
const FOR_TRANSPORT: [&str; 8] = [
    "core.askpass",
    "core.sshcommand",
    "credential.",
    "http.",
    "protocol.",
    "ssh.",
    "transfer.fsck",
    "url.",
];

const OURS: [(&str, &str); 4] = [
    ("core.hooksPath", "/dev/null"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("protocol.ext.allow", "never"),
];

/// The name that the remote has in the mirror. Its address may hold a login, so it is no argument, which
/// other users could read.
pub(super) const NAME: &str = "upstream";

pub(super) struct Upstream {
    url: String,
    push_url: Option<String>,
    settings: Vec<(String, String)>,
}

impl Upstream {
    /// Returns `None` if the repository has no such remote.
    pub(super) fn of_remote(name: &str, listing: &Listing, root: &Path) -> Option<Self> {
        let address = |key: &str| {
            let url = listing.values(&format!("remote.{name}.{key}")).next()?;
            let is_path = url
                .split('/')
                .next()
                .is_none_or(|start| !start.contains(':') && !start.starts_with('~'));
            let path = root.join(url);
            Some(if is_path && path.exists() {
                path.to_string_lossy().into()
            } else {
                url.to_owned()
            })
        };
        let is_needed =
            |(key, _): &(&str, &str)| FOR_TRANSPORT.iter().any(|start| key.starts_with(start));
        let settings =
            listing.settings().filter(is_needed).map(|(key, value)| (key.into(), value.into()));
        Some(Self {
            url: address("url")?,
            push_url: address("pushurl"),
            settings: settings.collect(),
        })
    }

    pub(super) fn of_directory(git_directory: &Path) -> Self {
        Self { url: git_directory.to_string_lossy().into(), push_url: None, settings: Vec::new() }
    }

    /// Where fetches and pushes go, without any login.
    pub(super) fn addresses(&self) -> [String; 2] {
        [&self.url, self.push_url.as_ref().unwrap_or(&self.url)].map(|url| redact(url))
    }

    /// Runs git in a mirror. `objects` takes the place of the mirror's own directory of them.
    pub(super) async fn run(
        &self,
        mirror: &Path,
        objects: &Path,
        arguments: &[&str],
    ) -> io::Result<()> {
        let mut git = Command::from(crate::git::host_git()?);
        for name in REPOSITORY_VARIABLES {
            git.env_remove(name);
        }
        git.args(arguments)
            .current_dir(mirror)
            .env_remove("GIT_CONFIG_PARAMETERS")
            .envs(self.variables());
        git.env("GIT_DIR", mirror).env("GIT_OBJECT_DIRECTORY", objects);
        // The terminal is the sandbox's, so nothing may ask on it.
        git.env("GIT_TERMINAL_PROMPT", "0").env("SSH_ASKPASS_REQUIRE", "force").process_group(0);
        git.env("SSH_ASKPASS", std::env::var_os("SSH_ASKPASS").unwrap_or("false".into()));

        // A pipe would stay open for as long as a shared SSH connection does.
        let mut said = Spool::new()?;
        git.stdin(Stdio::null()).stdout(Stdio::null()).stderr(said.file.try_clone()?);
        let ended = tokio::time::timeout(TIMEOUT, git.kill_on_drop(true).status()).await;
        if ended.map_err(|_| io::Error::other("it took over an hour"))??.success() {
            return Ok(());
        }
        let mut complaint = Vec::new();
        said.file.rewind()?;
        said.take(LONGEST_COMPLAINT).read_to_end(&mut complaint)?;
        let complaint = redact(&String::from_utf8_lossy(&complaint));
        let lines = complaint.lines().filter(|line| !line.starts_with("hint:"));
        let words: Vec<&str> = lines.flat_map(str::split_whitespace).collect();
        Err(io::Error::other(printable(words.join(" "))))
    }

    fn variables(&self) -> Vec<(String, OsString)> {
        let mut settings = self.settings.clone();
        settings.extend(OURS.map(|(key, value)| (key.into(), value.into())));
        settings.push((format!("remote.{NAME}.url"), self.url.clone()));
        settings.extend(self.push_url.clone().map(|url| (format!("remote.{NAME}.pushurl"), url)));
        let mut variables = vec![
            ("GIT_CONFIG_GLOBAL".into(), "/dev/null".into()),
            ("GIT_CONFIG_NOSYSTEM".into(), "1".into()),
            ("GIT_CONFIG_COUNT".into(), settings.len().to_string().into()),
        ];
        for (number, (key, value)) in settings.into_iter().enumerate() {
            variables.push((format!("GIT_CONFIG_KEY_{number}"), key.into()));
            variables.push((format!("GIT_CONFIG_VALUE_{number}"), value.into()));
        }
        variables
    }
}
