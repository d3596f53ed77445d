//! The ways to read a list of arguments.

use std::borrow::Cow;
use std::collections::HashSet;

use super::Dialect;
use crate::rule::word_matches;

const MOST_STEPS: usize = 20_000;

fn is_flag(argument: &str) -> bool {
    // rustup takes "+toolchain" before the subcommand.
    argument.len() > 1 && argument.starts_with(['-', '+'])
}

/// The first `depth` words that are no flag or value, for each way of reading unknown flags.
/// Nothing if there are too many ways.
pub(super) fn readings<'a>(
    args: &'a [Cow<'a, str>],
    dialect: &Dialect,
    depth: usize,
) -> Option<Vec<Vec<&'a str>>> {
    let mut pending = vec![(0, Vec::new())];
    let mut forks = HashSet::new();
    let mut found = Vec::new();
    for _ in 0..MOST_STEPS {
        let Some((at, mut words)) = pending.pop() else { return Some(found) };
        match args.get(at).filter(|_| words.len() < depth) {
            None if found.contains(&words) => {}
            None => found.push(words),
            Some(argument) if argument == "--" => {
                words.extend(args[at + 1..].iter().map(|word| &**word).take(depth - words.len()));
                pending.push((args.len(), words));
            }
            Some(argument) if !is_flag(argument) => {
                words.push(argument);
                pending.push((at + 1, words));
            }
            Some(flag) => {
                match dialect.takes_value(flag).or(flag.starts_with('+').then_some(false)) {
                    Some(takes_value) => pending.push((at + 1 + usize::from(takes_value), words)),
                    None if forks.insert((at, words.clone())) => {
                        pending.extend([(at + 1, words.clone()), (at + 2, words)])
                    }
                    None => {}
                }
            }
        }
    }
    None
}

/// A rule's demand for a flag.
#[derive(Debug, Clone)]
pub(super) struct Flag {
    pub(super) name: String,
    pub(super) value: Option<String>,
}

impl Flag {
    /// The position and value of each argument that looks like this flag.
    fn occurrences<'a>(
        &'a self,
        args: &'a [Cow<'a, str>],
        dialect: &'a Dialect,
    ) -> impl Iterator<Item = (usize, Option<&'a str>)> {
        args.iter().enumerate().filter(|(_, argument)| is_flag(argument)).filter_map(
            move |(at, argument)| {
                let (name, attached) = dialect.split(argument);
                let next = || args.get(at + 1).filter(|_| self.value.is_some()).map(|next| &**next);
                dialect.is_same_flag(name, &self.name).then(|| (at, attached.or_else(next)))
            },
        )
    }

    fn accepts(&self, value: Option<&str>) -> bool {
        self.value
            .as_ref()
            .is_none_or(|pattern| value.is_some_and(|value| word_matches(pattern, value)))
    }

    /// Whether the option appears anywhere, even among combined letters such as `-rf`. Rules that
    /// restrict use this.
    pub(super) fn may_be_in(&self, args: &[Cow<'_, str>], dialect: &Dialect) -> bool {
        let is_letters = |flag: &str| {
            !dialect.has_long_short_flags && flag.starts_with('-') && !flag.starts_with("--")
        };
        let letters = || {
            args.iter()
                .filter(|argument| is_letters(argument))
                .flat_map(|argument| dialect.split(argument).0.chars().skip(1))
        };
        let is_combined = || {
            if is_letters(&self.name) {
                self.name.chars().skip(1).all(|wanted| letters().any(|letter| letter == wanted))
            } else {
                letters().any(|letter| dialect.is_same_flag(&format!("-{letter}"), &self.name))
            }
        };
        self.occurrences(args, dialect).any(|(_, value)| self.accepts(value))
            || (self.value.is_none() && is_combined())
    }

    /// Whether the option is there however the rest is read, and never with another value. Rules
    /// that allow use this.
    pub(super) fn surely_in(&self, args: &[Cow<'_, str>], dialect: &Dialect) -> bool {
        let end = args.iter().position(|argument| argument == "--").unwrap_or(args.len());
        let is_sure = |at: usize| {
            at < end
                && (at == 0
                    || !is_flag(&args[at - 1])
                    || dialect.takes_value(&args[at - 1]) == Some(false))
        };
        let is_as_asked = |value: Option<&str>| {
            if self.value.is_some() {
                self.accepts(value)
            } else {
                value.is_none_or(|value| value == "true")
            }
        };
        self.occurrences(args, dialect).any(|(at, _)| is_sure(at))
            && self.occurrences(args, dialect).all(|(_, value)| is_as_asked(value))
    }
}
