//! The user's git identity and harmless settings, as git on the host has them for one directory.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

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
/// Without its filter, git would store a large file's content in place of its pointer.
const LFS_COMMANDS: [&str; 3] = ["filter.lfs.clean", "filter.lfs.smudge", "filter.lfs.process"];
const SIGNING: [&str; 2] = ["commit.gpgsign", "tag.gpgsign"];

/// What a sandbox's git takes over from the host's.
#[derive(Debug, Default, PartialEq)]
pub struct GitSettings {
    /// The settings, as a file of git's configuration.
    pub file: String,
    /// The keys that ask for signatures, which the sandbox cannot make.
    pub signing: Vec<&'static str>,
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
            Ok(Ok(output)) => Self::from_listing(&String::from_utf8_lossy(&output.stdout)),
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
            let is_lfs = key == "filter.lfs.required"
                || (LFS_COMMANDS.contains(&key) && value.starts_with("git-lfs "));
            if is_lfs || HARMLESS.contains(&key) {
                settings.add(key, value);
            }
        }
        settings
    }

    fn add(&mut self, key: &str, value: &str) {
        let Some((section, name)) = key.rsplit_once('.') else { return };
        let section = match section.split_once('.') {
            Some((section, subsection)) => format!("{section} \"{subsection}\""),
            None => section.into(),
        };
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        self.file += &format!("[{section}]\n\t{name} = \"{value}\"\n");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_harmless_settings_are_taken_and_each_stays_one_value() {
        let listing = "user.name\nA \"B\"\n[core]\0core.sshcommand\nssh -i key\0commit.gpgsign\0\
                       tag.gpgsign\ntrue\0tag.gpgsign\nfalse\0filter.lfs.clean\ngit-lfs clean -- %f\0\
                       filter.lfs.smudge\nTOKEN=1 other\0";
        let settings = GitSettings::from_listing(listing);
        let expected = "[user]\n\tname = \"A \\\"B\\\"\\n[core]\"\n[filter \"lfs\"]\n\tclean = \"git-lfs clean -- %f\"\n";
        assert_eq!(settings.file, expected);
        assert_eq!(settings.signing, ["commit.gpgsign"]);
    }
}
