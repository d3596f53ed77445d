//! Puts a real value into the head of a request, and knows each form that it takes there.

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use cofferdam_runtime::{Attach, BoxError, ExposeSecret, Lease, SecretString};
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue, USER_AGENT};
use hyper::http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::Slot;
use crate::aws::AwsRequest;
use crate::refusal::Refusal;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// GitHub wants this name, and most others take any.
const TOKEN_USER: &str = "x-access-token";

fn in_url(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

fn basic_login(value: &HeaderValue) -> Option<String> {
    let (_, encoded) = value
        .to_str()
        .ok()?
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()
}

fn login(slot: &Slot, lease: &Lease, password: &str) -> String {
    STANDARD.encode(format!("{}:{password}", slot.user(lease).unwrap_or(TOKEN_USER)))
}

/// The credentials whose placeholders the request holds, or else the first for each place in it.
pub(crate) fn choose<'a>(
    slots: impl Iterator<Item = &'a Arc<Slot>>,
    head: &Parts,
) -> Vec<Arc<Slot>> {
    let mut slots: Vec<_> = slots.cloned().collect();
    let is_named = |slot: &Arc<Slot>| {
        let plain =
            head.headers.values().filter_map(|value| value.to_str().ok()).chain(head.uri.query());
        let decoded = head.headers.get(AUTHORIZATION).and_then(basic_login);
        plain.chain(decoded.as_deref()).any(|text| text.contains(&slot.placeholder))
    };
    if slots.len() > 1 && slots.iter().any(is_named) {
        slots.retain(is_named);
        return slots;
    }
    let mut taken = Vec::new();
    slots.retain(|slot| {
        let place = Some(slot.credential.attach.clone())
            .filter(|it| matches!(it, Attach::Header(_) | Attach::Query(_)));
        let is_free = !taken.contains(&place);
        taken.push(place);
        is_free
    });
    slots
}

pub(crate) fn attach(
    slot: &Slot,
    lease: &Lease,
    head: &mut Parts,
    aws: Option<&AwsRequest>,
) -> Result<(), Refusal> {
    let secret = lease.secret.expose_secret();
    let attached = match (&slot.credential.attach, aws) {
        #[cfg(feature = "aws")]
        (Attach::SigV4, Some(aws)) => super::sigv4::sign(slot, lease, head, aws),
        (Attach::Auto, _) => automatically(slot, lease, head),
        (Attach::Bearer, _) => set(head, AUTHORIZATION, format!("Bearer {secret}")),
        (Attach::Basic, _) => {
            set(head, AUTHORIZATION, format!("Basic {}", login(slot, lease, secret)))
        }
        (Attach::Header(name), _) => as_header(slot, secret, name, head),
        (Attach::Query(name), _) => as_parameter(secret, name, head),
        _ => Err("the gateway does not know how".into()),
    };
    attached.map_err(|error| {
        Refusal::upstream(format_args!(
            "cannot attach the credential {}: {error}",
            slot.credential.name
        ))
    })
}

fn set(head: &mut Parts, name: HeaderName, value: String) -> Result<(), BoxError> {
    let mut value = HeaderValue::try_from(value)
        .map_err(|_| "it holds a line break, or another character that no header can")?;
    value.set_sensitive(true);
    head.headers.insert(name, value);
    Ok(())
}

/// Attaches the secret only where a server expects one, and would not store it for the client to
/// read back.
fn automatically(slot: &Slot, lease: &Lease, head: &mut Parts) -> Result<(), BoxError> {
    let secret = lease.secret.expose_secret();
    let placeholder = &slot.placeholder;
    let filled = |(name, value): (&HeaderName, &HeaderValue)| {
        let is_for_secrets = ["authorization", "api-key", "apikey", "-token"]
            .iter()
            .any(|end| name.as_str().ends_with(end));
        let text = match basic_login(value).filter(|login| login.matches(placeholder).count() == 1)
        {
            Some(login) => format!("Basic {}", STANDARD.encode(login.replace(placeholder, secret))),
            None => format!("{}{secret}", value.to_str().ok()?.strip_suffix(placeholder)?),
        };
        is_for_secrets.then(|| (name.clone(), text))
    };
    if let Some((name, value)) = head.headers.iter().find_map(filled) {
        return set(head, name, value);
    }
    let is_git =
        head.headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"git"))
            || ["/info/refs", "/git-upload-pack", "/git-receive-pack"]
                .iter()
                .any(|end| head.uri.path().ends_with(end));
    if is_git || slot.user(lease).is_some() {
        set(head, AUTHORIZATION, format!("Basic {}", login(slot, lease, secret)))
    } else {
        set(head, AUTHORIZATION, format!("Bearer {secret}"))
    }
}

/// What the client wrote before the placeholder stays, as in `Token token=...`.
fn as_header(slot: &Slot, secret: &str, name: &str, head: &mut Parts) -> Result<(), BoxError> {
    let prefix = head
        .headers
        .get(name)
        .and_then(|value| value.to_str().ok()?.strip_suffix(&slot.placeholder));
    let value = format!("{}{secret}", prefix.unwrap_or_default());
    set(head, name.parse()?, value)
}

fn as_parameter(secret: &str, name: &str, head: &mut Parts) -> Result<(), BoxError> {
    let is_other = |pair: &&str| {
        !pair.is_empty()
            && percent_decode_str(pair.split('=').next().unwrap_or(pair)).ne(name.bytes())
    };
    let others: String = head
        .uri
        .query()
        .unwrap_or_default()
        .split('&')
        .filter(is_other)
        .flat_map(|pair| [pair, "&"])
        .collect();
    head.uri = format!("{}?{others}{name}={}", head.uri.path(), in_url(secret)).parse()?;
    Ok(())
}

/// The secret as the usual libraries write it into a URL, JSON or HTML. Each escapes other characters.
fn spellings(secret: &str) -> BTreeSet<String> {
    let escaped = |text: &str, letters: &str, escape: &dyn Fn(u32) -> String| -> String {
        text.chars()
            .map(|it| if letters.contains(it) { escape(it.into()) } else { it.into() })
            .collect()
    };
    let quoted = serde_json::Value::from(secret).to_string();
    let in_json = &quoted[1..quoted.len() - 1];
    let in_html = secret.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut all = BTreeSet::from([
        secret.into(),
        in_json.into(),
        in_json.replace('/', "\\/"),
        in_html.clone(),
    ]);
    let punctuation: String =
        ('!'..='~').filter(|it| it.is_ascii_punctuation() && !"-._~".contains(*it)).collect();
    for kept in ["", "/", "!'()*", "/+=:@,;$&!'()*"] {
        let letters = punctuation.replace(|it| kept.contains(it), "");
        all.insert(escaped(secret, &letters, &|code| format!("%{code:02X}")));
        all.insert(escaped(secret, &letters, &|code| format!("%{code:02x}")));
    }
    all.insert(in_url(secret));
    for letters in ["<>&", "<>&='", "<>&+'`", "=", "+"] {
        all.insert(escaped(in_json, letters, &|code| format!("\\u{code:04x}")));
        all.insert(escaped(in_json, letters, &|code| format!("\\u{code:04X}")));
    }
    for letters in ["'", "'+", "'/", "'/=`", "'=`"] {
        let text = in_html.replace('"', "&quot;");
        all.insert(escaped(&text, letters, &|code| format!("&#{code};")));
        all.insert(escaped(&text, letters, &|code| format!("&#x{code:X};")));
    }
    all
}

/// Each way that a server may echo a lease, and what the sandbox gets instead.
pub(super) fn forms(slot: &Slot, lease: &Lease) -> Vec<(SecretString, String)> {
    let stand_in =
        if slot.credential.attach == Attach::Expose { "[redacted]" } else { &slot.placeholder };
    let mut forms =
        vec![(login(slot, lease, lease.secret.expose_secret()), login(slot, lease, stand_in))];
    for secret in
        [&lease.secret].into_iter().chain(&lease.session_token).map(ExposeSecret::expose_secret)
    {
        forms.extend(spellings(secret).into_iter().map(|form| (form, stand_in.into())));
        // Within longer base64, it can stand at three offsets.
        for alphabet in [STANDARD, URL_SAFE] {
            let in_base64 = |text: &str, skipped| {
                let rest = text.as_bytes().get(skipped..).unwrap_or_default();
                alphabet.encode(&rest[..rest.len() / 3 * 3])
            };
            let offsets =
                (0..3).map(|skipped| (in_base64(secret, skipped), in_base64(stand_in, skipped)));
            forms.extend(offsets.filter(|(form, _)| form.len() >= 8));
        }
    }
    let is_searchable = lease.secret.expose_secret().len() >= 4;
    forms
        .into_iter()
        .filter(|_| is_searchable)
        .map(|(form, replacement)| (form.into(), replacement))
        .collect()
}
