//! Which files are likely to hold secrets.

use std::path::Path;

use cofferdam_core::{Error, Result};
use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// How much of a file is looked at, when its name alone does not decide.
pub(super) const SNIFFED: u64 = 32 << 10;

const EXAMPLES: [&[u8]; 7] =
    [b"example", b"sample", b"template", b"tmpl", b"dist", b"defaults", b"schema"];

pub(super) enum SecretLikelihood {
    None,
    Certain,
    /// The file is a secret if it holds one of these.
    IfItHolds(&'static [&'static str]),
}

const KEY: SecretLikelihood =
    SecretLikelihood::IfItHolds(&["PRIVATE KEY", "AGE-SECRET-KEY-", "PuTTY-User-Key-File"]);

pub(super) fn is_secret_directory(name: &[u8]) -> bool {
    matches!(name, b".ssh" | b".aws" | b".azure" | b".gnupg" | b".kube")
}

/// This runs on every name in the workspace, so it avoids patterns and allocation.
pub(super) fn secret_likelihood(name: &[u8]) -> SecretLikelihood {
    let mut lowered = [0; 255];
    let Some(lowered) = lowered.get_mut(..name.len()) else { return SecretLikelihood::None };
    lowered.copy_from_slice(name);
    lowered.make_ascii_lowercase();
    let name = &*lowered;
    let extension =
        name.iter().rposition(|&byte| byte == b'.').map_or(&[][..], |dot| &name[dot + 1..]);
    let mentions = |words: &[&str]| words.iter().any(|word| contains(name, word.as_bytes()));

    if extension == b"env"
        || name.starts_with(b".env.")
        || name.starts_with(b".env-")
        || name.starts_with(b".env_")
    {
        let is_example =
            name.split(|byte| b".-_".contains(byte)).any(|part| EXAMPLES.contains(&part));
        return if is_example { SecretLikelihood::None } else { SecretLikelihood::Certain };
    }
    match (name, extension) {
        (
            b".envrc" | b".netrc" | b"_netrc" | b".git-credentials" | b".pgpass" | b".pypirc"
            | b".htpasswd",
            _,
        )
        | (
            b".dockercfg"
            | b".vault-token"
            | b".s3cfg"
            | b"kubeconfig"
            | b"master.key"
            | b"credentials.tfrc.json",
            _,
        )
        | (
            b"id_rsa" | b"id_dsa" | b"id_ecdsa" | b"id_ed25519" | b"id_ecdsa_sk" | b"id_ed25519_sk",
            _,
        )
        | (
            _,
            b"tfstate" | b"kubeconfig" | b"p12" | b"pfx" | b"jks" | b"keystore" | b"ppk" | b"kdbx",
        ) => SecretLikelihood::Certain,
        (_, b"backup") if mentions(&[".tfstate"]) => SecretLikelihood::Certain,
        (b".npmrc" | b".yarnrc" | b".yarnrc.yml", _) => {
            SecretLikelihood::IfItHolds(&["_auth", "_password", "npmAuth"])
        }
        (b"credentials" | b"credentials.toml" | b".terraformrc", _) => {
            SecretLikelihood::IfItHolds(&["token", "secret", "api_key"])
        }
        (_, b"pem" | b"key" | b"p8" | b"asc" | b"priv") => KEY,
        (_, b"json") if mentions(&["key", "credential", "account", "secret"]) => {
            SecretLikelihood::IfItHolds(&["PRIVATE KEY", "\"client_secret\"", "\"refresh_token\""])
        }
        (_, b"") if name.starts_with(b"id_") || mentions(&["key", "_rsa", "_ed25519"]) => KEY,
        _ => SecretLikelihood::None,
    }
}

impl SecretLikelihood {
    /// `start` reads the start of the file. What cannot be read stays secret_likelihood.
    pub(super) fn holds(&self, start: impl FnOnce() -> Option<Vec<u8>>) -> bool {
        match self {
            Self::None => false,
            Self::Certain => true,
            Self::IfItHolds(marks) => start()
                .is_none_or(|content| marks.iter().any(|mark| contains(&content, mark.as_bytes()))),
        }
    }
}

fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|window| window == needle)
}

/// Whether a host file would be hidden if it were in a workspace.
pub fn is_likely_secret(file: &Path) -> bool {
    secret_likelihood(file.file_name().unwrap_or_default().as_encoded_bytes()).holds(|| {
        let mut start = Vec::new();
        let opened = std::fs::File::open(file).ok()?;
        std::io::Read::read_to_end(&mut std::io::Read::take(opened, SNIFFED), &mut start)
            .ok()
            .map(|_| start)
    })
}

/// The caller's own patterns, which overrule our guesses either way.
#[derive(Default)]
pub(super) struct Patterns(Option<Gitignore>);

impl Patterns {
    pub(super) fn new(lines: &[String]) -> Result<Self> {
        if lines.is_empty() {
            return Ok(Self(None));
        }
        let bad = |error: ignore::Error| Error::invalid("pattern", error.to_string());
        let mut builder = GitignoreBuilder::new("");
        builder.allow_unclosed_class(false);
        for line in lines {
            builder.add_line(None, line).map_err(bad)?;
        }
        Ok(Self(Some(builder.build().map_err(bad)?)))
    }

    /// Whether they hide or reveal the path, if they speak of it.
    pub(super) fn hides(
        &self,
        path: impl FnOnce() -> std::path::PathBuf,
        is_directory: bool,
    ) -> Option<bool> {
        match self.0.as_ref()?.matched_path_or_any_parents(path(), is_directory) {
            Match::None => None,
            found => Some(found.is_ignore()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_hidden(name: &str, content: &str) -> bool {
        secret_likelihood(name.as_bytes()).holds(|| Some(content.into()))
    }

    #[test]
    fn names_decide_where_they_can() {
        for name in [
            ".env",
            ".ENV",
            ".env.local",
            ".env.production.local",
            "prod.env",
            "terraform.tfstate",
            "terraform.tfstate.1700.backup",
            "id_rsa",
        ] {
            assert!(is_hidden(name, ""), "{name}");
        }
        for name in [
            ".env.example",
            ".env.local.sample",
            "example.env",
            "env",
            "environment.rs",
            "id_rsa.pub",
            "main.tf",
        ] {
            assert!(!is_hidden(name, ""), "{name}");
        }
    }

    #[test]
    fn content_decides_the_rest() {
        for name in ["server.pem", "tls.key", "deploy_key", "service-account.json"] {
            assert!(is_hidden(name, "-----BEGIN EC PRIVATE KEY-----"), "{name}");
            assert!(!is_hidden(name, "-----BEGIN CERTIFICATE-----"), "{name}");
        }
        assert!(is_hidden(".npmrc", "//registry.example.test/:_authToken=x"));
        assert!(!is_hidden(".npmrc", "save-exact=true"));
    }
}
