//! Which files are likely to hold secrets, by their names, their places and their content.

use std::ffi::OsStr;
use std::io::Read;
use std::path::Path;

use cofferdam_runtime::secrets::holds_credential;
use encoding_rs::UTF_8;

/// How much of a file is looked at. A settings file that is larger is taken for data.
pub(crate) const SNIFFED: u64 = 256 << 10;

const EXAMPLES: [&[u8]; 7] =
    [b"example", b"sample", b"template", b"tmpl", b"dist", b"defaults", b"schema"];
/// What editors and people add to the name of a copy.
const BACKUP_ENDINGS: [&[u8]; 12] = [
    b"~", b"#", b".bak", b".backup", b".old", b".orig", b".save", b".swp", b".swo", b".tmp",
    b".txt", b" copy",
];
/// A tracked file with one of these words in its path is there for tests or for show.
const FIXTURE_WORDS: [&str; 18] = [
    "debug",
    "demo",
    "dummy",
    "e2e",
    "example",
    "examples",
    "fake",
    "fixture",
    "fixtures",
    "localhost",
    "sample",
    "samples",
    "snakeoil",
    "spec",
    "test",
    "testdata",
    "testing",
    "tests",
];
/// What is in these came from a package, or from a tool that has only read the project.
const SHIPPED_IN: [&str; 8] = [
    ".fingerprint",
    ".mypy_cache",
    ".pnpm-store",
    "Pods",
    "bower_components",
    "dist-packages",
    "node_modules",
    "site-packages",
];
const KEY_MARKS: &[&str] = &["PRIVATE KEY", "AGE-SECRET-KEY-", "PuTTY-User-Key-File"];

/// What a name suggests.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Guess {
    /// A store of keys, whose content we cannot judge.
    Store,
    /// A file or a directory that exists to hold logins.
    Logins,
    /// A file that is secret if it holds one of these.
    Marked(&'static [&'static str]),
    /// Any other file of settings.
    Settings,
}

pub(super) fn guess_directory(name: &[u8]) -> Option<Guess> {
    matches!(name, b".ssh" | b".aws" | b".azure" | b".gnupg" | b".kube").then_some(Guess::Logins)
}

/// This runs on every name in the workspace, so it avoids patterns and allocation.
pub(crate) fn guess_file(name: &[u8]) -> Option<Guess> {
    let mut lowered = [0; 255];
    let lowered = lowered.get_mut(..name.len())?;
    lowered.copy_from_slice(name);
    lowered.make_ascii_lowercase();

    let mut name = &*lowered;
    while let Some(original) = BACKUP_ENDINGS.iter().find_map(|ending| name.strip_suffix(*ending)) {
        name = original;
    }
    if name.len() == lowered.len() {
        return guess_original(name);
    }
    // Emacs and Vim also put a mark before the name.
    let unmarked = name.strip_prefix(b"#").or(name.strip_prefix(b"."));
    guess_original(name).or_else(|| guess_original(unmarked?))
}

fn guess_original(name: &[u8]) -> Option<Guess> {
    let extension =
        name.iter().rposition(|&byte| byte == b'.').map_or(&[][..], |dot| &name[dot + 1..]);
    let mentions = |words: &[&str]| words.iter().any(|word| contains(name, word.as_bytes()));
    let starts =
        |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()));

    if extension == b"env" || starts(&[".env.", ".env-", ".env_", ".envrc", ".dev.vars"]) {
        let is_example =
            name.split(|byte| b".-_".contains(byte)).any(|part| EXAMPLES.contains(&part));
        return Some(if is_example { Guess::Settings } else { Guess::Logins });
    }
    let by_name = match name {
        b"id_rsa" | b"id_dsa" | b"id_ecdsa" | b"id_ed25519" | b"id_ecdsa_sk" | b"id_ed25519_sk" => {
            Some(Guess::Store)
        }
        b".netrc" | b"_netrc" | b".pgpass" | b".htpasswd" | b".vault-token" | b"master.key" => {
            Some(Guess::Store)
        }
        b".git-credentials" | b".pypirc" | b".dockercfg" | b".s3cfg" => Some(Guess::Logins),
        b"kubeconfig" | b"credentials.tfrc.json" => Some(Guess::Logins),
        b".npmrc" | b".yarnrc" | b".yarnrc.yml" => {
            Some(Guess::Marked(&["_auth", "_password", "npmAuth"]))
        }
        b"credentials" | b"credentials.toml" | b".terraformrc" => {
            Some(Guess::Marked(&["token", "secret", "api_key"]))
        }
        _ => None,
    };
    by_name.or_else(|| match extension {
        b"p12" | b"pfx" | b"jks" | b"keystore" | b"ppk" | b"kdbx" => Some(Guess::Store),
        b"tfstate" | b"kubeconfig" => Some(Guess::Logins),
        b"pem" | b"key" | b"p8" | b"asc" | b"priv" => Some(Guess::Marked(KEY_MARKS)),
        b"json" if mentions(&["key", "credential", "account", "secret"]) => {
            Some(Guess::Marked(&["PRIVATE KEY", "\"client_secret\"", "\"refresh_token\""]))
        }
        b"json" | b"jsonc" | b"yaml" | b"yml" | b"toml" | b"ini" | b"cfg" | b"conf" | b"cnf"
        | b"config" | b"properties" | b"xml" | b"tfvars" | b"hcl" | b"local" | b"secrets" => {
            Some(Guess::Settings)
        }
        b"" if starts(&["id_"]) || mentions(&["key", "_rsa", "_ed25519"]) => {
            Some(Guess::Marked(KEY_MARKS))
        }
        b"" if name.ends_with(b"rc") || name.ends_with(b"config") => Some(Guess::Settings),
        _ if extension.first().is_some_and(u8::is_ascii_digit) && mentions(&[".tfstate."]) => {
            Some(Guess::Logins)
        }
        _ if name.starts_with(b".") && name.ends_with(b"rc") => Some(Guess::Settings),
        _ => None,
    })
}

impl Guess {
    /// `start` reads up to [`SNIFFED`] bytes of the file. What cannot be read counts as a secret.
    pub(super) fn holds(
        self,
        path: &Path,
        is_tracked: bool,
        start: impl FnOnce() -> Option<Vec<u8>>,
    ) -> bool {
        if is_tracked && is_fixture(path) {
            return false;
        }
        let has_credential = |content: &[u8]| {
            (content.len() as u64) < SNIFFED && holds_credential(UTF_8.decode(content).0.as_bytes())
        };
        match (self, is_tracked) {
            (Self::Store, _) | (Self::Logins, false) => true,
            // Everybody who has the repository has these.
            (Self::Settings, true) => false,
            (Self::Settings, false) | (Self::Logins, true) => {
                start().is_none_or(|it| has_credential(&it))
            }
            (Self::Marked(marks), _) => start().is_none_or(|content| {
                let is_marked = marks.iter().any(|mark| contains(&content, mark.as_bytes()));
                if is_tracked {
                    is_marked && has_credential(&content)
                } else {
                    is_marked || (marks != KEY_MARKS && has_credential(&content))
                }
            }),
        }
    }
}

fn is_fixture(path: &Path) -> bool {
    let path = path.to_string_lossy().to_lowercase();
    let mut words = path.split(|letter: char| !letter.is_ascii_alphanumeric());
    path.starts_with("t/") || words.any(|word| FIXTURE_WORDS.contains(&word))
}

/// Whether a certificate names `localhost`, which has one of three spellings in base64.
pub(super) fn is_for_localhost(certificate: &[u8]) -> bool {
    let text: Vec<u8> =
        certificate.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect();
    ["bG9jYWxob3N0", "xvY2FsaG9zd", "sb2NhbGhvc3"]
        .iter()
        .any(|word| contains(&text, word.as_bytes()))
}

/// Whether the directory is part of an installed dependency.
pub(super) fn is_shipped(directory: &Path) -> bool {
    // A directory named `vendor` may be the user's own, but not with a publisher and a package beneath it.
    let is_vendored = directory.iter().skip_while(|name| *name != "vendor").count() > 2;
    is_vendored || directory.iter().any(|name| SHIPPED_IN.iter().any(|known| name == *known))
}

pub(crate) fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    memchr::memmem::find(haystack, needle).is_some()
}

/// Whether a host file or directory would be hidden if it were in a workspace, and git did not track it.
pub fn is_likely_secret(path: &Path) -> bool {
    let name = path.file_name().map(OsStr::as_encoded_bytes).unwrap_or_default();
    if guess_directory(name).is_some() {
        return true;
    }
    let start = || {
        let mut start = Vec::new();
        std::fs::File::open(path).ok()?.take(SNIFFED).read_to_end(&mut start).ok()?;
        Some(start)
    };
    let is_file = || path.metadata().map_or(true, |found| found.is_file());
    guess_file(name).is_some_and(|guess| is_file() && guess.holds(path, false, start))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "-----BEGIN EC PRIVATE KEY-----";

    fn judge(path: &str, is_tracked: bool, content: &str) -> bool {
        let name = path.rsplit('/').next().unwrap();
        let guess = guess_file(name.as_bytes());
        guess.is_some_and(|guess| guess.holds(path.as_ref(), is_tracked, || Some(content.into())))
    }

    fn is_hidden(name: &str, content: &str) -> bool {
        judge(name, false, content)
    }

    #[test]
    fn names_decide_where_they_can() {
        let secrets = ".env .ENV .env.local .env.production.local prod.env terraform.tfstate \
                       terraform.tfstate.1700.backup id_rsa .env~ #.env# .env.swp id_rsa.old .id_rsa.swp";
        for name in secrets.split(' ') {
            assert!(is_hidden(name, ""), "{name}");
        }
        for name in
            ".env.example .env.local.sample example.env env environment.rs id_rsa.pub main.tf"
                .split(' ')
        {
            assert!(!is_hidden(name, ""), "{name}");
        }
    }

    #[test]
    fn content_decides_the_rest() {
        for name in [
            "server.pem",
            "tls.key",
            "deploy_key",
            "service-account.json",
            "a.pem.bak",
            "a.key.txt",
        ] {
            assert!(is_hidden(name, KEY), "{name}");
            assert!(!is_hidden(name, "-----BEGIN CERTIFICATE-----"), "{name}");
        }
        assert!(is_hidden(".npmrc", "//registry.example.test/:_authToken=x"));
        assert!(!is_hidden(".npmrc", "save-exact=true"));
        assert!(is_hidden("config.yaml", "token: madeup0123"));
        assert!(!is_hidden("config.yaml", "theme: dark"));
    }

    #[test]
    fn a_tracked_file_is_hidden_only_for_a_credential_outside_the_fixtures() {
        assert!(judge(".env", true, "TOKEN=madeup0123") && judge("tls/server.key", true, KEY));
        assert!(!judge(".env", true, "PORT=80") && !judge("tests/server.key", true, KEY));
        assert!(!judge(".npmrc", true, "_authToken=${NPM_TOKEN}"));
        assert!(is_hidden("tests/server.key", KEY));
    }
}
