//! Who may use the server, and how often.

use std::collections::HashMap;
use std::io::Read;
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use axum::http::StatusCode;
use cofferdam::text::check_name;
use cofferdam::{Error, Result};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use sha2::{Digest, Sha256};

use crate::refusal::{Answer, Refusal};

const LARGEST_FILE: u64 = 1 << 20;
const SHORTEST_KEY: usize = 16;
const LONGEST_NAME: usize = 64;
const REQUESTS_A_SECOND: NonZeroU32 = NonZeroU32::new(5000).unwrap();

/// Whoever has one of the keys of a name. Only their own sandboxes and snapshots exist for them.
pub(crate) struct Tenant {
    pub(crate) name: String,
    rate: DefaultDirectRateLimiter,
}

impl Tenant {
    pub(crate) fn count_request(&self) -> Answer<()> {
        let message = "this key has made more than 5,000 requests in a second";
        self.rate.check().map_err(|_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, message))
    }
}

#[derive(Default)]
pub(crate) struct Keys {
    /// Only digests are compared, so the time that this takes tells nothing of a key.
    by_digest: HashMap<[u8; 32], Arc<Tenant>>,
    by_name: HashMap<String, Arc<Tenant>>,
}

pub(crate) fn digest(secret: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(secret).into()
}

/// 128 random bits, as text.
pub(crate) fn random_word() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| Error::other(error.to_string()))?;
    Ok(hex::encode(bytes))
}

impl Keys {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let read = || std::io::read_to_string(std::fs::File::open(path)?.take(LARGEST_FILE + 1));
        let text = read().map_err(|error| Error::io("read the keys in", path, error))?;
        let refuse = |reason| Error::invalid("key file", format!("{}: {reason}", path.display()));
        Self::parse(&text).map_err(refuse)
    }

    /// No error quotes a line, since that may hold a key.
    fn parse(text: &str) -> Result<Self, String> {
        if text.len() as u64 > LARGEST_FILE {
            return Err("it exceeds 1 MiB".into());
        }
        let mut keys = Self::default();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let refuse = |reason: &str| Err(format!("line {} {reason}", index + 1));
            let (name, key) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [] => continue,
                [first, ..] if first.starts_with('#') => continue,
                [key] => ("default", key),
                [name, key] => (name, key),
                _ => return refuse("is neither KEY nor NAME KEY"),
            };
            if check_name(name, LONGEST_NAME).is_err() {
                return refuse("has a name that is not a plain word");
            }
            if key.len() < SHORTEST_KEY || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
                return refuse(
                    "has no key of 16 or more ASCII characters; \"openssl rand -hex 24\" makes one",
                );
            }
            let rate = RateLimiter::direct(Quota::per_second(REQUESTS_A_SECOND));
            let new = Arc::new(Tenant { name: name.into(), rate });
            let tenant = keys.by_name.entry(name.into()).or_insert(new).clone();
            if keys.by_digest.insert(digest(key), tenant).is_some() {
                return refuse("repeats a key");
            }
        }
        if keys.by_digest.is_empty() {
            return Err("it has no key; \"openssl rand -hex 24\" makes one".into());
        }
        Ok(keys)
    }

    pub(crate) fn holder_of(&self, key: &[u8]) -> Option<&Arc<Tenant>> {
        self.by_digest.get(&digest(key))
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.by_name.get(name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_mistake_is_named_by_its_line_and_not_quoted() {
        for (text, cause) in [
            ("# none\n", "it has no key"),
            ("\nhush", "line 2 has no key of 16"),
            ("a hush-hush-hush-hush c", "line 1 is neither"),
            ("hush/hush hush-hush-hush-hush", "line 1 has a name"),
            ("a hush-hush-hush-hush\nb hush-hush-hush-hush", "line 2 repeats"),
        ] {
            let error = Keys::parse(text).err().unwrap();
            assert!(error.contains(cause) && !error.contains("hush"), "{error}");
        }
    }

    #[test]
    fn a_key_that_asks_too_often_is_refused_and_another_is_not() {
        let keys = Keys::parse("a aaaaaaaaaaaaaaaa\nb bbbbbbbbbbbbbbbb").unwrap();
        let granted =
            (0..1_000_000).take_while(|_| keys.named("a").unwrap().count_request().is_ok());
        assert!((5000..1_000_000).contains(&granted.count()));
        assert!(keys.named("b").unwrap().count_request().is_ok());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_key_is_its_own_names_however_the_file_was_saved(
            names in prop::collection::btree_map("[a-f0-9]{16,20}", "[a-c]", 1..6),
            start in "\u{feff}?(# keys\n)?",
            end in "[ \t]?\r?\n\n?",
        ) {
            let lines: String = names.iter().map(|(key, name)| format!("{name} {key}{end}")).collect();
            let keys = Keys::parse(&(start + &lines)).unwrap();
            for (key, name) in &names {
                prop_assert_eq!(&keys.holder_of(key.as_bytes()).unwrap().name, name);
                prop_assert!(keys.holder_of(&key.as_bytes()[1..]).is_none());
            }
        }
    }
}
