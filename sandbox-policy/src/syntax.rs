//! Errors in a TOML file that name the file, the line and a way out. A source is a name and a text.

use std::fmt::Display;
use std::ops::Range;

use cofferdam_core::Error;

use crate::rule::nearest;

/// The error for a part of the text. `what` is the kind of file.
pub fn error_at(
    what: &'static str,
    (name, text): (&str, &str),
    span: Range<usize>,
    cause: impl Display,
) -> Error {
    let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
    Error::invalid(what, format!("{name}:{line}: {cause}"))
}

/// The error for what the parser has refused.
pub fn syntax_error(what: &'static str, source: (&str, &str), error: &toml::de::Error) -> Error {
    let message = error.message();
    let mut quoted = message.split('`').skip(1).step_by(2);
    let cause = if message.starts_with("unknown field")
        && let Some(key) = quoted.next()
    {
        format!("unknown key \"{key}\"{}", hint(key, quoted))
    } else if message.ends_with("expected a sequence") {
        "this must be a list; write it in brackets: [\"...\"]".into()
    } else {
        message.into()
    };
    error_at(what, source, error.span().unwrap_or(0..0), cause)
}

pub(crate) fn hint<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.collect();
    nearest(word, known.iter().copied()).map_or_else(
        || format!("; choose from {}", known.join(", ")),
        |near| format!("; did you mean \"{near}\"?"),
    )
}
