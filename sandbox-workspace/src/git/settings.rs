//! The user's git identity, rules and harmless settings, as git on the host has them for one directory.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::directories;
use cofferdam_runtime::secrets::holds_credential;
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::REPOSITORY_VARIABLES;
use crate::is_likely_secret;

/// A configuration on a stalled network file system must not hold up a sandbox for long.
const TIMEOUT: Duration = Duration::from_secs(5);

/// None of these runs a program, names a file or holds a secret.
const HARMLESS: [&str; 28] = [
    "author.email",
    "author.name",
    "branch.sort",
    "color.ui",
    "committer.email",
    "committer.name",
    "core.autocrlf",
    "core.eol",
    "core.quotepath",
    "core.safecrlf",
    "core.whitespace",
    "diff.algorithm",
    "diff.renames",
    "fetch.prune",
    "init.defaultbranch",
    "merge.conflictstyle",
    "merge.ff",
    "pull.ff",
    "pull.rebase",
    "push.autosetupremote",
    "push.default",
    "rebase.autosquash",
    "rebase.autostash",
    "rebase.updaterefs",
    "rerere.enabled",
    "tag.sort",
    "user.email",
    "user.name",
];
/// These name programs, which then run inside. Without its filter, git would commit what the user's never does.
const PROGRAM_SECTIONS: [&str; 2] = ["alias.", "filter."];
const SIGNING: [&str; 2] = ["commit.gpgsign", "tag.gpgsign"];

/// What `git config --list -z` prints.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Listing(String);

impl Listing {
    /// The command that prints it for a directory.
    pub(super) fn command(directory: &Path) -> std::io::Result<std::process::Command> {
        let mut git = super::host_git()?;
        git.args(["config", "--list", "-z"]).current_dir(directory);
        for name in REPOSITORY_VARIABLES {
            git.env_remove(name);
        }
        git.stdin(Stdio::null()).stderr(Stdio::null());
        Ok(git)
    }

    pub(super) fn new(output: &[u8]) -> Self {
        Self(String::from_utf8_lossy(output).into())
    }

    /// The keys and values, in git's order. A key with no value is true.
    pub(super) fn settings(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        let settings = self.0.split_terminator('\0');
        settings.map(|setting| setting.split_once('\n').unwrap_or((setting, "true")))
    }

    pub(super) fn values<'a>(&'a self, key: &str) -> impl DoubleEndedIterator<Item = &'a str> {
        self.settings().filter(move |(own, _)| *own == key).map(|(_, value)| value)
    }
}

cofferdam_runtime::debug_shows!(Listing);

/// What a sandbox's git takes over from the host's.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GitSettings {
    /// The settings, as a file of git's configuration.
    pub file: String,
    /// The keys that ask for signatures, which the sandbox cannot make.
    pub signing: Vec<&'static str>,
    /// The user's own ignore rules.
    pub ignore_rules: Vec<u8>,
    /// The user's own attributes.
    pub attributes: Vec<u8>,
    /// All of the host's settings. They may hold logins, and never enter a sandbox.
    pub(crate) on_host: Listing,
}

/// Asks the host's git once for a sandbox, and as early as it can, because that takes a process.
#[derive(Debug, Default)]
pub(crate) struct GitInquiry(Arc<OnceCell<GitSettings>>);

impl GitInquiry {
    /// The directory of a snapshot or of saved work is not known yet, so their question waits.
    pub(crate) fn begin(spec: &Spec) -> Self {
        let inquiry = Self::default();
        if let Some(directory) = spec.workspace().source().directory() {
            let shared = Self(inquiry.0.clone());
            let spec = spec.clone();
            let directory = directory.to_owned();
            tokio::spawn(async move { shared.answer(&spec, Some(&directory)).await });
        }
        inquiry
    }

    pub(crate) async fn answer(&self, spec: &Spec, directory: Option<&Path>) -> GitSettings {
        let has_remotes =
            spec.traffic().is_some_and(|traffic| !traffic.network().remotes.is_empty());
        if spec.is_set_up() || !(spec.uses_git_settings() || has_remotes) {
            return GitSettings::default();
        }
        self.0.get_or_init(|| GitSettings::of(directory)).await.clone()
    }
}

impl GitSettings {
    /// Asks the host's git. There are no settings if it is missing, or cannot read its configuration.
    async fn of(directory: Option<&Path>) -> Self {
        let Ok(git) = Listing::command(directory.unwrap_or("/".as_ref())) else {
            return Self::default();
        };
        let mut git = Command::from(git);
        let asked = tokio::time::timeout(TIMEOUT, git.kill_on_drop(true).output());
        let Ok(Ok(output)) = asked.await else { return Self::default() };
        let listing = Listing::new(&output.stdout);
        let mut settings = Self::from_listing(&listing);
        settings.ignore_rules = users_file(&listing, "core.excludesfile", "ignore");
        settings.attributes = users_file(&listing, "core.attributesfile", "attributes");
        settings.on_host = listing;
        settings
    }

    fn from_listing(listing: &Listing) -> Self {
        let mut settings = Self::default();
        for (key, value) in listing.settings() {
            if let Some(known) = SIGNING.iter().find(|known| **known == key) {
                settings.signing.retain(|earlier| earlier != known);
                if !["false", "no", "off", "0", ""].contains(&&*value.to_lowercase()) {
                    settings.signing.push(known);
                }
            }
            let is_program = PROGRAM_SECTIONS.iter().any(|section| key.starts_with(section))
                || key.ends_with(".driver")
                || key.ends_with(".textconv");
            if HARMLESS.contains(&key) || (is_program && !holds_credential(value.as_bytes())) {
                settings.add(key, value);
            }
        }
        settings
    }

    /// Adds a setting to the file.
    pub fn add(&mut self, key: &str, value: &str) {
        let Some((section, name)) = key.rsplit_once('.') else { return };
        let section = match section.split_once('.') {
            Some((section, subsection)) => format!("{section} \"{}\"", quoted(subsection)),
            None => section.into(),
        };
        let value = quoted(value);
        self.file += &format!("[{section}]\n\t{name} = \"{value}\"\n");
    }
}

fn quoted(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

/// The content of the file that a key names, or else of the one with git's usual name.
fn users_file(listing: &Listing, key: &str, usual_name: &str) -> Vec<u8> {
    let home = std::env::home_dir().unwrap_or_default();
    let named = listing.values(key).next_back();
    let settings = directories::all_configuration().unwrap_or_default();
    let path = named.map_or_else(
        || settings.join("git").join(usual_name),
        |named| super::hooks::locate(&home, named),
    );
    // A repository's own configuration can name any file, so one that looks secret stays out.
    let content = if path.is_file() && !is_likely_secret(&path) {
        std::fs::read(path).unwrap_or_default()
    } else {
        Vec::new()
    };
    if holds_credential(&content) { Vec::new() } else { content }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_harmless_settings_are_taken_and_each_stays_one_value() {
        let listing = "user.name\nA \"B\"\n[core]\0core.sshcommand\nssh -i key\0commit.gpgsign\0\
                       tag.gpgsign\ntrue\0tag.gpgsign\nfalse\0filter.lfs.clean\ngit-lfs clean -- %f\0\
                       filter.lfs.smudge\nTOKEN=madeup-123 other\0";
        let settings = GitSettings::from_listing(&Listing::new(listing.as_bytes()));
        let expected = "[user]\n\tname = \"A \\\"B\\\"\\n[core]\"\n[filter \"lfs\"]\n\tclean = \"git-lfs clean -- %f\"\n";
        assert_eq!(settings.file, expected);
        assert_eq!(settings.signing, ["commit.gpgsign"]);
    }
}
