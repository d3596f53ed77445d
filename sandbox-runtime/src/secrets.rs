//! Finds credentials in text. Files, variables and command lines are all judged here.
//!
//! The prefixes and lengths of issued tokens are those of the public rule set of gitleaks. They are
//! matched by hand, because compiling its expressions would take longer than a sandbox's start.

use std::ops::Range;

/// The prefixes of tokens that go on with letters and digits, and the fewest of those.
#[rustfmt::skip]
const PLAIN_TOKENS: [(&str, usize); 31] = [
    ("AGE-SECRET-KEY-1", 58), ("AKCp", 69), ("AKIA", 16), ("ASIA", 16), ("dapi", 32), ("doo_v1_", 64),
    ("dop_v1_", 64), ("dor_v1_", 64), ("dp.pt.", 43), ("gho_", 30), ("ghp_", 30), ("ghr_", 30), ("ghs_", 30),
    ("ghu_", 30), ("glsa_", 32), ("hf_", 34), ("lin_api_", 40), ("npm_", 36), ("ntn_", 46), ("pplx-", 48),
    ("pul-", 40), ("rk_live_", 10), ("rk_test_", 10), ("rubygems_", 48), ("shpat_", 32), ("shpca_", 32),
    ("shppa_", 32), ("shpss_", 32), ("sk_live_", 10), ("sk_test_", 10), ("sntryu_", 64),
];
/// The same for tokens that have dashes, underscores or dots too.
#[rustfmt::skip]
const PUNCTUATED_TOKENS: [(&str, usize); 21] = [
    ("AIza", 35), ("HRKU-AA", 58), ("PMAK-", 59), ("SG.", 66), ("fo1_", 43), ("github_pat_", 82),
    ("gldt-", 20), ("glpat-", 20), ("glptt-", 40), ("glrt-", 20), ("hvb.", 90), ("hvs.", 90),
    ("pypi-AgE", 50), ("sk-admin-", 40), ("sk-ant-", 40), ("sk-proj-", 40), ("sk-svcacct-", 40),
    ("xapp-", 20), ("xkeysib-", 64), ("xoxb-", 20), ("xoxp-", 20),
];
/// The name of a secret setting ends in one of these, whatever its letter case and punctuation.
#[rustfmt::skip]
const SECRET_NAMES: [&str; 20] = [
    "accesskey", "apikey", "appkey", "auth", "authorization", "credential", "credentials", "encryptionkey",
    "licensekey", "masterkey", "pass", "passphrase", "passwd", "password", "privatekey", "secret", "secretkey",
    "secretkeybase", "signingkey", "token",
];
/// A value that has one of these waits to be filled in.
#[rustfmt::skip]
const PLACEHOLDER_PARTS: [&str; 12] = [
    "change_me", "change-me", "changeme", "dummy", "example", "insert", "placeholder", "redacted", "replace",
    "sample", "xxxx", "your",
];
/// Instructions and local test databases have these passwords in their URLs.
const USUAL_PASSWORDS: [&str; 6] = ["pass", "passwd", "password", "pwd", "secret", "test"];
const SHORTEST_VALUE: usize = 8;

/// Where each credential is, in order.
pub fn find(text: &[u8]) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    let mut start = 0;
    while start < text.len() {
        let word = start..end_of_run(text, start, is_in_word);
        if word.is_empty() {
            start += 1;
            continue;
        }
        let credential = private_key(text, &word)
            .or_else(|| is_issued_token(&text[word.clone()]).then(|| word.clone()))
            .or_else(|| password_in_url(text, word.end))
            .or_else(|| assigned_value(text, &word));
        start = credential.as_ref().map_or(word.end, |credential| credential.end);
        found.extend(credential);
    }
    found
}

/// Whether the text has a token, a password or a private key in it.
pub fn holds_credential(text: &[u8]) -> bool {
    !find(text).is_empty()
}

/// Whether a variable's name alone says that its value is secret.
pub fn is_secret_variable(name: &str) -> bool {
    let name = name.to_uppercase();
    ["TOKEN", "SECRET", "PASS", "KEY", "CREDENTIAL"].iter().any(|part| name.contains(part))
}

/// Replaces each credential with a mark.
pub(crate) fn redact(text: &mut String) {
    // A credential is all ASCII, so it starts and ends between characters.
    for credential in find(text.as_bytes()).into_iter().rev() {
        text.replace_range(credential, "[redacted]");
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)
}

fn end_of_run(text: &[u8], start: usize, belongs: impl Fn(u8) -> bool) -> usize {
    start + text[start..].iter().take_while(|byte| belongs(**byte)).count()
}

/// The key ends where its base64 does, so that a mere heading cannot hide the rest of a command line.
fn private_key(text: &[u8], word: &Range<usize>) -> Option<Range<usize>> {
    if !text[word.clone()].ends_with(b"-----BEGIN") {
        return None;
    }
    let label_end = end_of_run(text, word.end, |byte| byte == b' ' || byte.is_ascii_alphanumeric());
    let label = &text[word.end..label_end];
    if !label.ends_with(b"PRIVATE KEY") && !label.ends_with(b"PRIVATE KEY BLOCK") {
        return None;
    }
    let is_in_key = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=-\r\n\\".contains(&byte);
    Some(word.start..end_of_run(text, label_end, is_in_key))
}

fn is_issued_token(word: &[u8]) -> bool {
    let rest_after = |prefix: &str| word.strip_prefix(prefix.as_bytes());
    let is_plain = |(prefix, fewest): &(&str, usize)| {
        rest_after(prefix)
            .is_some_and(|rest| end_of_run(rest, 0, |it| it.is_ascii_alphanumeric()) >= *fewest)
    };
    let is_punctuated = |(prefix, fewest): &(&str, usize)| {
        rest_after(prefix).is_some_and(|rest| rest.len() >= *fewest)
    };
    word.len() > 2 * SHORTEST_VALUE
        && (PLAIN_TOKENS.iter().any(is_plain) || PUNCTUATED_TOKENS.iter().any(is_punctuated))
        && !is_placeholder(word)
}

fn password_in_url(text: &[u8], scheme_end: usize) -> Option<Range<usize>> {
    if !text[scheme_end..].starts_with(b"://") {
        return None;
    }
    let start = scheme_end + 3;
    let is_in_authority = |byte: u8| byte.is_ascii_graphic() && !b"/\"'".contains(&byte);
    let authority = &text[start..end_of_run(text, start, is_in_authority)];
    let login = &authority[..authority.iter().rposition(|&byte| byte == b'@')?];
    let colon = login.iter().position(|&byte| byte == b':')?;
    let password = &login[colon + 1..];
    let is_usual = password == &login[..colon]
        || USUAL_PASSWORDS.iter().any(|usual| password.eq_ignore_ascii_case(usual.as_bytes()));
    (!is_usual && !is_placeholder(password)).then(|| start + colon + 1..start + login.len())
}

/// The value that follows a secret's name, as in JSON, YAML, TOML, XML, a header or a shell.
fn assigned_value(text: &[u8], name: &Range<usize>) -> Option<Range<usize>> {
    // The last two bytes spell a no-break space.
    let is_padding = |byte: u8| b" \t\"'\\\xc2\xa0".contains(&byte);
    let sign = end_of_run(text, name.end, is_padding);
    let sign_end = end_of_run(text, sign, |byte| b"=:>".contains(&byte));
    if !matches!(&text[sign..sign_end], b"=" | b":" | b">" | b"=>")
        || !is_secret_name(&text[name.clone()])
    {
        return None;
    }
    let mut start = end_of_run(text, sign_end, is_padding);
    for scheme in ["Bearer ", "Basic ", "token "] {
        if text[start..].starts_with(scheme.as_bytes()) {
            start += scheme.len();
        }
    }
    let is_in_value = |byte: u8| byte.is_ascii_graphic() && !b"\"'`,;<>&|\\".contains(&byte);
    let end = end_of_run(text, start, is_in_value);
    let is_variable = sign == name.end && text[sign] == b'=';
    is_secret_value(&text[start..end], is_variable).then_some(start..end)
}

fn is_secret_name(name: &[u8]) -> bool {
    let letters = name.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let letters: String = letters.map(|byte| char::from(byte.to_ascii_lowercase())).collect();
    let is_public = letters.contains("public") || letters.contains("publishable");
    !is_public && (name.ends_with(b"_KEY") || SECRET_NAMES.iter().any(|end| letters.ends_with(end)))
}

/// Settings files also give such names to words, versions and paths. A variable's value is less often one.
fn is_secret_value(value: &[u8], is_variable: bool) -> bool {
    let has = |is_wanted: fn(&u8) -> bool| value.iter().any(is_wanted);
    if value.len() < SHORTEST_VALUE || !has(u8::is_ascii_alphabetic) || is_placeholder(value) {
        return false;
    }
    let is_version =
        value[0].is_ascii_digit() && value.iter().filter(|it| **it == b'.').count() > 1;
    let is_location = b"/.~^".contains(&value[0]) || value.windows(3).any(|part| part == b"://");
    if is_version || is_location || value.contains(&b'(') {
        return false;
    }
    let is_long_and_mixed = value.len() >= 24
        && has(u8::is_ascii_uppercase)
        && has(u8::is_ascii_lowercase)
        && !value.contains(&b'.');
    has(u8::is_ascii_digit) || is_long_and_mixed || (is_variable && has(u8::is_ascii_punctuation))
}

fn is_placeholder(value: &[u8]) -> bool {
    let lowered = String::from_utf8_lossy(value).to_lowercase();
    lowered.is_empty()
        || lowered.starts_with(['$', '%', '{', '[', '<', '*'])
        || PLACEHOLDER_PARTS.iter().any(|part| lowered.contains(part))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn redacted(text: &str) -> String {
        let mut text = text.to_owned();
        redact(&mut text);
        text
    }

    #[test]
    fn a_credential_is_found_in_each_usual_syntax() {
        let issued = format!("ghp_{}", "a1".repeat(18));
        for (before, credential, after) in [
            ("see ", &*issued, " now"),
            ("postgres://app:", "p@ss-word", "@db.test/app"),
            ("{\"apiKey\": \"", "madeup0123", "\"}"),
            ("password: ", "madeup0123", "\r\n"),
            ("<password>", "madeup0123", "</password>"),
            ("export STRIPE_KEY='", "made-up-value", "'"),
            ("-H 'Authorization: Bearer ", "madeup0123", "'"),
            ("echo '", "-----BEGIN EC PRIVATE KEY-----\nbWFkZXVw\n", "'; rm x"),
        ] {
            assert_eq!(
                redacted(&format!("{before}{credential}{after}")),
                format!("{before}[redacted]{after}")
            );
        }
    }

    #[test]
    fn references_placeholders_and_words_are_none() {
        for text in [
            "//registry.test/:_authToken=${NPM_TOKEN}",
            "API_KEY=your-key-here-123",
            "postgres://postgres:postgres@localhost/app",
            "ssh://git@code.test/a.git",
            "\"password\": \"Passwort vergessen\"",
            "\"registry-auth-token\": \"5.0.0-beta.1\"",
            "secret: my-tls-secret",
            "NEXT_PUBLIC_API_KEY=madeup0123",
            "npm_package_optionalDependencies_base64_js_and_more",
            "-----BEGIN CERTIFICATE-----",
        ] {
            assert_eq!(redacted(text), text);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(30), failure_persistence: None, cases: 3000, ..ProptestConfig::default() })]

        #[test]
        fn credentials_are_ascii_and_never_overlap(
            text in "(token|=|:|://|@|a1b2c3d4|-----BEGIN| PRIVATE KEY|Bearer | |\"|é|\n){0,12}",
        ) {
            let found = find(text.as_bytes());
            prop_assert!(found.iter().all(|it| !it.is_empty() && text.as_bytes()[it.clone()].is_ascii()));
            prop_assert!(found.windows(2).all(|pair| pair[0].end <= pair[1].start));
        }
    }
}
