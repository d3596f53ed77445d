//! The quotes, escapes and variables in the arguments of an instruction.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

const DEEPEST_NESTING: usize = 16;
/// A variable that names itself twice would otherwise double with every line.
const LONGEST_VALUE: usize = 2 << 20;

pub(crate) type Variables = BTreeMap<String, String>;

/// Splits at the spaces that are neither quoted nor escaped. The words keep their quotes.
pub(crate) fn split(text: &str, escape: char) -> Vec<&str> {
    let mut words = Vec::new();
    let mut start = None;
    let mut quote = None;
    let mut is_escaped = false;
    for (at, letter) in text.char_indices() {
        if letter.is_whitespace() && quote.is_none() && !is_escaped {
            words.extend(start.take().map(|start| &text[start..at]));
            continue;
        }
        start.get_or_insert(at);
        if is_escaped {
            is_escaped = false;
        } else if letter == escape && quote != Some('\'') {
            is_escaped = true;
        } else if quote == Some(letter) {
            quote = None;
        } else if quote.is_none() && matches!(letter, '"' | '\'') {
            quote = Some(letter);
        }
    }
    words.extend(start.map(|start| &text[start..]));
    words
}

/// Takes the quotes and escapes out of a word, and puts the values of variables in.
pub(crate) fn expand(word: &str, variables: &Variables, escape: char) -> Result<String, String> {
    Expander { rest: word.chars().peekable(), variables, escape }.word(0)
}

/// Works like [`expand`] for a here-document, in which quotes are only text.
pub(crate) fn expand_document(text: &str, variables: &Variables) -> Result<String, String> {
    let mut expander = Expander { rest: text.chars().peekable(), variables, escape: '\\' };
    let mut out = String::new();
    while let Some(letter) = expander.rest.next() {
        match letter {
            '$' => expander.variable(&mut out, 0)?,
            '\\' => {
                out.push(expander.rest.next_if(|next| matches!(next, '$' | '\\')).unwrap_or('\\'))
            }
            _ => out.push(letter),
        }
    }
    Ok(out)
}

struct Expander<'a> {
    rest: Peekable<Chars<'a>>,
    variables: &'a Variables,
    escape: char,
}

impl Expander<'_> {
    /// Within `${...}`, where `depth` is above 0, the word ends at the closing brace.
    fn word(&mut self, depth: usize) -> Result<String, String> {
        let mut out = String::new();
        loop {
            match self.rest.next() {
                None if depth > 0 => return Err("a \"${\" is not closed".into()),
                None => return Ok(out),
                Some('}') if depth > 0 => return Ok(out),
                Some(quote @ ('"' | '\'')) => self.quoted(quote, &mut out, depth)?,
                Some('$') => self.variable(&mut out, depth)?,
                Some(letter) if letter == self.escape => out.extend(self.rest.next()),
                Some(letter) => out.push(letter),
            }
        }
    }

    fn quoted(&mut self, quote: char, out: &mut String, depth: usize) -> Result<(), String> {
        let escape = self.escape;
        loop {
            match self.rest.next() {
                None => return Err(format!("a {quote} is not closed")),
                Some(letter) if letter == quote => return Ok(()),
                Some(letter) if quote == '\'' => out.push(letter),
                Some('$') => self.variable(out, depth)?,
                Some(letter) if letter == escape => {
                    let escaped = self.rest.next_if(|next| ['"', '$', escape].contains(next));
                    out.push(escaped.unwrap_or(escape));
                }
                Some(letter) => out.push(letter),
            }
        }
    }

    /// Reads what follows a `$`.
    fn variable(&mut self, out: &mut String, depth: usize) -> Result<(), String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let is_of_a_name = |letter: &char| letter.is_alphanumeric() || *letter == '_';
        let name: String = std::iter::from_fn(|| self.rest.next_if(is_of_a_name)).collect();
        let value = self.variables.get(&name).map(String::as_str);
        if name.is_empty() && has_braces {
            return Err("a \"${\" is followed by no name".into());
        } else if name.is_empty() {
            out.push('$');
        } else if !has_braces || self.rest.next_if_eq(&'}').is_some() {
            out.push_str(value.unwrap_or_default());
        } else {
            out.push_str(&self.modified(&name, value, depth)?);
        }
        if out.len() > LONGEST_VALUE {
            return Err("a value exceeds 2 MiB".into());
        }
        Ok(())
    }

    fn modified(
        &mut self,
        name: &str,
        mut value: Option<&str>,
        depth: usize,
    ) -> Result<String, String> {
        if depth == DEEPEST_NESTING {
            return Err(format!("variables are nested more than {DEEPEST_NESTING} deep"));
        }
        // With a colon, an empty variable counts as one that is not set.
        if self.rest.next_if_eq(&':').is_some() && value == Some("") {
            value = None;
        }
        let operator = self.rest.next();
        let word = self.word(depth + 1)?;
        match (operator, value) {
            (Some('-' | '?'), Some(value)) => Ok(value.into()),
            (Some('-'), None) | (Some('+'), Some(_)) => Ok(word),
            (Some('+'), None) => Ok(String::new()),
            (Some('?'), None) => Err(format!("{name} is not set: {word}")),
            _ => Err(format!("after ${{{name}, only :-, :+ and :? are supported")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn variables() -> Variables {
        [("A", "one two"), ("EMPTY", "")].map(|(name, value)| (name.into(), value.into())).into()
    }

    #[test]
    fn variables_quotes_and_escapes_mean_what_they_do_to_docker() {
        for (word, expected) in [
            ("$A/${A}x/$Ax", "one two/one twox/"),
            (r#"'$A' "$A" \$A "\$A \n" $ 5$"#, r"$A one two $A $A \n $ 5$"),
            ("${B:-${A}}|${EMPTY:-x}|${EMPTY-x}", "one two|x|"),
            ("${A:+x}|${EMPTY:+x}|${EMPTY+x}|${B+x}|${A:?no}", "x||x||one two"),
        ] {
            assert_eq!(expand(word, &variables(), '\\').unwrap(), expected);
        }
        assert_eq!(expand(r"c:\`$A", &variables(), '`').unwrap(), r"c:\$A");
        let document = expand_document("'$A' \"\\$A\" \\n\n", &variables());
        assert_eq!(document.unwrap(), "'one two' \"$A\" \\n\n");
    }

    #[test]
    fn what_cannot_be_expanded_is_named() {
        let deep = "${B:-".repeat(100);
        for (word, cause) in [
            ("'a", "' is not closed"),
            ("${A:-a", "is not closed"),
            ("${}", "no name"),
            ("${B:?give it}", "B is not set: give it"),
            ("${A#o}", "only :-"),
            (&deep, "nested more than 16"),
        ] {
            let error = expand(word, &variables(), '\\').unwrap_err();
            assert!(error.contains(cause), "{word}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn quoted_words_come_back_as_they_were(words in prop::collection::vec(r#"[a é$"\\{}]{0,8}"#, 0..6)) {
            let line: Vec<_> = words.iter().map(|word| format!("'{word}'")).collect();
            let line = line.join("  ");
            let found = split(&line, '\\').into_iter().map(|word| expand(word, &variables(), '\\'));
            prop_assert_eq!(found.collect::<Result<Vec<_>, _>>(), Ok(words));
        }

        #[test]
        fn splitting_loses_only_spaces(line in r#"[a é$"'\\]{0,24}"#) {
            prop_assert_eq!(split(&line, '\\').concat().replace(' ', ""), line.replace(' ', ""));
        }
    }
}
