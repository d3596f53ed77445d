//! The hash chain. A line is `BODY,"hash":"DIGEST"}`, where the digest is the SHA-256 of the
//! previous line's digest followed by the body. With a key it is an HMAC, and is named `hmac`.

use cofferdam_core::{ExposeSecret, SecretString};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

const DIGITS: usize = 64;
const SEAL: usize = r#","hash":""}"#.len() + DIGITS;

#[derive(Clone, Default)]
pub(crate) struct Chain(Option<Hmac<Sha256>>);

pub(crate) struct Sealed<'a> {
    pub(crate) body: &'a [u8],
    pub(crate) digest: &'a str,
    pub(crate) is_keyed: bool,
}

impl Chain {
    pub(crate) fn new(key: Option<&SecretString>) -> Self {
        Self(key.and_then(|key| Hmac::new_from_slice(key.expose_secret().as_bytes()).ok()))
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn digest(&self, previous: &str, body: &[u8]) -> String {
        match self.0.clone() {
            Some(mac) => {
                hex::encode(mac.chain_update(previous).chain_update(body).finalize().into_bytes())
            }
            None => hex::encode(Sha256::new().chain_update(previous).chain_update(body).finalize()),
        }
    }

    /// Ends the body, and returns its digest.
    pub(crate) fn seal(&self, previous: &str, body: &mut Vec<u8>) -> String {
        let digest = self.digest(previous, body);
        let name = if self.is_keyed() { "hmac" } else { "hash" };
        body.extend(format!(",\"{name}\":\"{digest}\"}}\n").bytes());
        digest
    }
}

pub(crate) fn unseal(line: &[u8]) -> Option<Sealed<'_>> {
    let (body, seal) = line.split_at(line.len().checked_sub(SEAL)?);
    let seal = str::from_utf8(seal).ok()?.strip_suffix("\"}")?;
    let keyed = seal.strip_prefix(",\"hmac\":\"");
    Some(Sealed {
        body,
        digest: keyed.or(seal.strip_prefix(",\"hash\":\""))?,
        is_keyed: keyed.is_some(),
    })
}
