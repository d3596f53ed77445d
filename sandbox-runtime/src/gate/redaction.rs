//! Keeps known secrets, and whatever looks like one, out of all that is recorded.

use parking_lot::RwLock;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::text::printable;
use crate::{AuditRecord, secrets};

/// Replacing a shorter secret would mangle ordinary text, and so give the secret away.
const SHORTEST_SECRET: usize = 4;

#[derive(Default)]
pub(super) struct Redaction(RwLock<Vec<SecretString>>);

impl Redaction {
    pub(super) fn add(&self, secret: &SecretString) {
        let plain = secret.expose_secret().trim();
        if plain.len() < SHORTEST_SECRET {
            return;
        }
        // A secret may appear as it is, or in either of the two kinds of quotes of a command line.
        let escaped = printable(plain.replace('\\', r"\\").replace('\'', r"\'"));
        let forms = [plain.to_owned(), printable(plain), plain.replace('\'', r"'\''"), escaped];
        let mut known = self.0.write();
        for form in forms {
            if !known.iter().any(|known| known.expose_secret() == form) {
                known.push(form.into());
            }
        }
        known.sort_by_key(|secret| std::cmp::Reverse(secret.expose_secret().len()));
    }

    pub(super) fn known(&self) -> Vec<SecretString> {
        self.0.read().clone()
    }

    pub(super) fn clean(&self, text: &mut String) {
        let known = self.0.read();
        for secret in known.iter().map(ExposeSecret::expose_secret) {
            if text.contains(secret) {
                *text = text.replace(secret, "[redacted]");
            }
        }
        secrets::redact(text);
    }

    pub(super) fn apply(&self, record: &mut AuditRecord) {
        for text in [&mut record.command, &mut record.resource].into_iter().flatten() {
            self.clean(text);
        }
        let mut pending: Vec<_> = record.details.values_mut().collect();
        while let Some(value) = pending.pop() {
            match value {
                Value::String(text) => self.clean(text),
                Value::Array(items) => pending.extend(items),
                Value::Object(fields) => pending.extend(fields.values_mut()),
                _ => {}
            }
        }
    }
}
