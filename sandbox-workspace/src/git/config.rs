//! Takes credentials out of git's configuration, and leaves every other byte as it was.

/// The most that is read of a configuration file.
pub(crate) const LARGEST: u64 = 16 << 20;

/// Parts of a key's name that mark its value as secret.
const SECRET_KEYS: [&str; 7] =
    ["extraheader", "token", "pass", "secret", "apikey", "api-key", "cookie"];

/// One setting or section header, with any lines that continue it.
struct Statement<'a> {
    text: &'a [u8],
    section: String,
    key: String,
    /// Where the key starts: a header can share its line.
    start: usize,
}

fn statements(content: &[u8]) -> impl Iterator<Item = Statement<'_>> {
    let mut rest = content;
    let mut section = String::new();
    std::iter::from_fn(move || {
        let continues = |line: &&[u8]| line.ends_with(b"\\\n") || line.ends_with(b"\\\r\n");
        let lines = || rest.split_inclusive(|&byte| byte == b'\n');
        let text;
        (text, rest) = rest.split_at(
            lines().take(lines().take_while(continues).count() + 1).map(<[u8]>::len).sum(),
        );
        let mut body = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).trim_ascii_start();
        if let Some(header) = body.strip_prefix(b"[") {
            section = word(header);
            let mut quoted = false;
            let closes = |&byte: &u8| {
                quoted ^= byte == b'"';
                byte == b']' && !quoted
            };
            body = header
                .iter()
                .position(closes)
                .map_or(&[], |end| header[end + 1..].trim_ascii_start());
        }
        (!text.is_empty()).then(|| Statement {
            text,
            section: section.clone(),
            key: word(body),
            start: text.len() - body.len(),
        })
    })
}

fn word(text: &[u8]) -> String {
    let letters = text.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'-');
    letters.map(|byte| byte.to_ascii_lowercase() as char).collect()
}

fn rewrite(content: &[u8], replace: impl Fn(&Statement<'_>) -> Option<Vec<u8>>) -> Vec<u8> {
    let mut out = Vec::with_capacity(content.len());
    for statement in statements(content) {
        match replace(&statement) {
            Some(line) => out.extend([&statement.text[..statement.start], &line, b"\n"].concat()),
            None => out.extend(statement.text),
        }
    }
    out
}

/// Returns `None` if the file has no credentials.
pub(crate) fn without_credentials(content: &[u8]) -> Option<Vec<u8>> {
    let is_secret = |statement: &Statement<'_>| {
        let setting = statement.text[statement.start..].to_ascii_lowercase();
        let is_header = setting.windows(14).any(|window| window == b"authorization:");
        let is_helper = statement.section == "credential" && !statement.key.is_empty();
        is_header || is_helper || SECRET_KEYS.iter().any(|part| statement.key.contains(part))
    };
    let cleaned =
        without_logins(&rewrite(content, |statement| is_secret(statement).then(Vec::new)));
    (cleaned != content).then_some(cleaned)
}

/// Removes `user:password@` from every URL. SSH keeps a bare user, which is no secret there.
pub fn without_logins(text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    let mut rest = text;
    while let Some(scheme_end) = rest.windows(3).position(|window| window == b"://") {
        let (before, after) = rest.split_at(scheme_end + 3);
        let authority = after.split(|byte| b"/\"\n ".contains(byte)).next().unwrap_or(after);
        let login = authority.iter().rposition(|&byte| byte == b'@');
        let login =
            login.filter(|&at| !before.ends_with(b"ssh://") || authority[..at].contains(&b':'));
        out.extend(before);
        rest = &after[login.map_or(0, |at| at + 1)..];
    }
    out.extend(rest);
    out
}

fn is_work_tree(statement: &Statement<'_>) -> bool {
    statement.section == "core" && statement.key == "worktree"
}

/// The value of a setting whose section and key are given in lower case.
pub(crate) fn value(content: &[u8], section: &str, key: &str) -> Option<Vec<u8>> {
    let is_meant = |statement: &Statement<'_>| statement.section == section && statement.key == key;
    let statement = statements(content).filter(is_meant).last()?;
    let value =
        statement.text[statement.start..].splitn(2, |&byte| byte == b'=').nth(1)?.trim_ascii();
    Some(value.iter().copied().filter(|&byte| byte != b'"').collect())
}

/// Without `core.worktree`, git takes the directory of the `.git` file for the work tree.
pub(crate) fn without_work_tree(content: &[u8]) -> Vec<u8> {
    rewrite(content, |statement| is_work_tree(statement).then(Vec::new))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CLEAN: &str =
        "[core]\n\tbare = false\n[remote \"origin\"]\n\turl = ssh://git@example.test/a@b.git\n";

    #[test]
    fn a_clean_file_is_left_alone() {
        assert_eq!(without_credentials(CLEAN.as_bytes()), None);
    }

    #[test]
    fn a_credential_goes_wherever_it_stands() {
        for secret in [
            "[remote \"a\"]\n url = https://user:HUSH@example.test/a.git\n",
            "[remote \"a\"]\r\n pushurl = \"https://HUSH@example.test/a.git\"\r\n",
            "[url \"https://HUSH@example.test/\"]\n insteadOf = x:\n",
            "[http \"https://example.test/\"]\n\tExtraHeader = X-Key: \\\n HUSH\n",
            "[http] extraheader = AUTHORIZATION: basic HUSH",
            "[http]\n#\textraheader = Authorization: Bearer HUSH\n",
            "[credential]\n helper = \"!echo password=HUSH\"\n",
            "[github]\n oauth-token = HUSH\n",
        ] {
            let cleaned = String::from_utf8(
                without_credentials(format!("{CLEAN}{secret}").as_bytes()).unwrap(),
            )
            .unwrap();
            assert!(cleaned.starts_with(CLEAN) && !cleaned.contains("HUSH"), "{cleaned}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn statements_cover_the_file_exactly(text in r#"[\[\]"\\\n\r =a:/@é]{0,40}"#) {
            prop_assert_eq!(rewrite(text.as_bytes(), |_| None), text.as_bytes());
            prop_assert!(without_credentials(text.as_bytes()).is_none_or(|cleaned| cleaned.len() < text.len()));
        }
    }
}
