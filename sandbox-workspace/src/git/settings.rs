//! The user's git identity, rules and harmless settings, as git on the host has them for one directory.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use cofferdam_runtime::secrets::holds_credential;
use tokio::process::Command;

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

/// What a sandbox's git takes over from the host's.
#[derive(Debug, Default, PartialEq)]
pub struct GitSettings {
    /// The settings, as a file of git's configuration.
    pub file: String,
    /// The keys that ask for signatures, which the sandbox cannot make.
    pub signing: Vec<&'static str>,
    /// The user's own ignore rules.
    pub ignore_rules: Vec<u8>,
    /// The user's own attributes.
    pub attributes: Vec<u8>,
}

impl GitSettings {
    /// Asks the host's git. There are no settings if it is missing, or cannot read its configuration.
    pub async fn of(directory: Option<&Path>) -> Self {
        let mut git = Command::new("git");
        git.args(["config", "--list", "-z"]).current_dir(directory.unwrap_or("/".as_ref()));
        // These are set if one of git's hooks has started us, and would name another repository.
        git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_COMMON_DIR");
        let output = git.stdin(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).output();
        match tokio::time::timeout(TIMEOUT, output).await {
            Ok(Ok(output)) => {
                let listing = String::from_utf8_lossy(&output.stdout);
                let mut settings = Self::from_listing(&listing);
                settings.ignore_rules = users_file(&listing, "core.excludesfile", "ignore");
                settings.attributes = users_file(&listing, "core.attributesfile", "attributes");
                settings
            }
            _ => Self::default(),
        }
    }

    fn from_listing(listing: &str) -> Self {
        let mut settings = Self::default();
        for setting in listing.split('\0') {
            // A key with no value is true.
            let (key, value) = setting.split_once('\n').unwrap_or((setting, "true"));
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
fn users_file(listing: &str, key: &str, usual_name: &str) -> Vec<u8> {
    let home = std::env::home_dir().unwrap_or_default();
    let named =
        listing.rsplit('\0').find_map(|setting| setting.strip_prefix(key)?.strip_prefix('\n'));
    let settings = std::env::var_os("XDG_CONFIG_HOME")
        .filter(|it| !it.is_empty())
        .map_or_else(|| home.join(".config"), Into::into);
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
        let settings = GitSettings::from_listing(listing);
        let expected = "[user]\n\tname = \"A \\\"B\\\"\\n[core]\"\n[filter \"lfs\"]\n\tclean = \"git-lfs clean -- %f\"\n";
        assert_eq!(settings.file, expected);
        assert_eq!(settings.signing, ["commit.gpgsign"]);
    }
}
