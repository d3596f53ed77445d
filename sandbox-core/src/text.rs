//! Shows text from a sandbox so that it stays text.

use std::ffi::OsStr;
use std::fmt::Write;

/// Escapes what a terminal would act on or a reader would miss: control characters, direction
/// overrides, invisible characters and bytes that are not UTF-8.
///
/// ```
/// assert_eq!(cofferdam_core::text::printable("a\x1b[2Jé\n"), r"a\x1b[2Jé\n");
/// ```
pub fn printable(text: impl AsRef<OsStr>) -> String {
    escape(text.as_ref(), &[])
}

/// Joins words into a line that Bash would split back into exactly those words.
///
/// ```
/// assert_eq!(cofferdam_core::text::command_line(["rm", "a b", "c\n"]), r"rm 'a b' $'c\n'");
/// ```
pub fn command_line(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let quote = |word: &OsStr| match word.to_str() {
        Some(plain) if !plain.is_empty() && plain.chars().all(is_plain) => plain.to_owned(),
        Some(text) if !text.chars().any(is_deceptive) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => format!("$'{}'", escape(word, &['\\', '\''])),
    };
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// Refuses a name that could not stand as that of a directory, or would look like an option.
pub fn check_name(name: &str, longest: usize) -> crate::Result<&str> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain && (1..=longest).contains(&name.len()) && !name.starts_with(['.', '-']) {
        return Ok(name);
    }
    let allowed =
        "letters, digits, dots, dashes and underscores, and not begin with a dot or a dash";
    Err(crate::Error::invalid("name", format!("\"{name:.140}\" must be up to {longest} {allowed}")))
}

/// A number with its noun, as in "1 file" and "2 files".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few paths on one line, and how many more there are.
pub fn first_few(paths: &[impl AsRef<OsStr>]) -> String {
    const SHOWN: usize = 10;
    let shown: Vec<String> = paths.iter().take(SHOWN).map(printable).collect();
    match paths.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

fn escape(text: &OsStr, also: &[char]) -> String {
    let mut out = String::with_capacity(text.len());
    let hex = |out: &mut String, bytes: &[u8]| {
        for byte in bytes.iter() {
            write!(out, "\\x{byte:02x}").unwrap_or_default();
        }
    };
    for chunk in text.as_encoded_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\n' => out.push_str("\\n"),
                '\r' => out.push_str("\\r"),
                '\t' => out.push_str("\\t"),
                _ if also.contains(&character) => out.extend(['\\', character]),
                _ if is_deceptive(character) => {
                    hex(&mut out, character.encode_utf8(&mut [0; 4]).as_bytes())
                }
                _ => out.push(character),
            }
        }
        hex(&mut out, chunk.invalid());
    }
    out
}

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || "%+,-./:=@_".contains(character)
}

fn is_deceptive(character: char) -> bool {
    character.is_control()
        || matches!(character,
            '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_direction_overrides_become_visible() {
        assert_eq!(printable("\u{9b}2J\u{202e}txt.exe\x07"), r"\xc2\x9b2J\xe2\x80\xaetxt.exe\x07");
    }

    #[test]
    fn different_words_never_read_alike() {
        assert_eq!(command_line(["it's", "", r"a\n", "a\n'"]), r"'it'\''s' '' 'a\n' $'a\n\''");
    }
}
