//! The settings that send audit records to a server.

use std::sync::Arc;

use super::usage;
use crate::audit::HttpSink;
use crate::{AuditSink, Result, SecretString};

/// The labels under which work has the addresses of its sandbox's collectors.
pub(super) const LABELS: [&str; 2] = ["collector", "otlp"];

const TOKEN_VARIABLE: &str = "COFFERDAM_COLLECTOR_TOKEN";

pub(super) struct Collectors<'a> {
    /// The address that takes JSON Lines.
    pub(super) plain: Option<&'a str>,
    /// The address that takes OpenTelemetry's logs.
    pub(super) otlp: Option<&'a str>,
    pub(super) token: Option<SecretString>,
}

impl<'a> Collectors<'a> {
    pub(super) fn of_user(plain: Option<&'a str>, otlp: Option<&'a str>) -> Self {
        let token = std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty());
        Self { plain, otlp, token: token.map(Into::into) }
    }

    pub(super) fn sinks(&self) -> Result<Vec<Arc<dyn AuditSink>>> {
        // An address is stored with the work, and so must hold no secret.
        let has_login =
            |url: &&str| url::Url::parse(url).is_ok_and(|url| url.authority().contains('@'));
        if self.plain.iter().chain(&self.otlp).any(has_login) {
            return Err(usage(format!(
                "a collector's address holds a login; put a token in {TOKEN_VARIABLE}"
            )));
        }
        let mut sinks: Vec<Arc<dyn AuditSink>> = Vec::new();
        for sink in self.plain.map(HttpSink::new).into_iter().chain(self.otlp.map(HttpSink::otlp)) {
            sinks.push(Arc::new(match self.token.clone() {
                Some(token) => sink?.with_token(token),
                None => sink?,
            }));
        }
        Ok(sinks)
    }
}
