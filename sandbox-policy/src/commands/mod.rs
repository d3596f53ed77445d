//! Rules on commands: a program, the subcommand words after it, and flags.

mod dialect;
mod reading;

use std::borrow::Cow;
use std::collections::HashMap;

use cofferdam_core::{Decision, Invocation, Verdict};
pub(crate) use dialect::Dialect;
use reading::{Flag, readings};

use crate::rule::{RuleOutcome, Written, strictest, winner, word_matches};

#[derive(Debug, Clone)]
pub(crate) struct CommandRule {
    program: String,
    words: Vec<String>,
    flags: Vec<Flag>,
    is_allow: bool,
    ruling: RuleOutcome,
}

impl CommandRule {
    pub(crate) fn parse(written: &Written) -> Result<Self, String> {
        let tokens = shlex::split(&written.text).ok_or("a quote in it is not closed")?;
        let (program, rest) = tokens.split_first().ok_or("it names no program")?;
        let program = program.rsplit('/').next().unwrap_or(program).to_owned();
        if program.is_empty()
            || program.starts_with('-')
            || rest.iter().any(|token| ["|", "&&", "||", ";", "--"].contains(&&**token))
        {
            return Err(
                "a rule is one program, its subcommand and flags, as in \"git push --force\""
                    .into(),
            );
        }
        let dialect = Dialect::of(&program);
        let mut words = Vec::new();
        let mut flags = Vec::new();
        let mut rest = rest.iter().peekable();
        while let Some(token) = rest.next() {
            if !token.starts_with('-') {
                words.push(token.clone());
                continue;
            }
            let (name, value) = token
                .split_once('=')
                .map_or((&**token, None), |(name, value)| (name, Some(value.to_owned())));
            let takes_next =
                |next: &&String| !next.starts_with('-') && dialect.takes_value(name) != Some(false);
            flags.push(Flag {
                name: name.into(),
                value: value.or_else(|| rest.next_if(takes_next).cloned()),
            });
        }
        // Final stars are dropped, so that "git push *" means the same as "git push".
        while words.pop_if(|word| word == "*").is_some() {}
        let weight = |word: &String| if word.contains('*') { 1 } else { 2 };
        let specificity =
            weight(&program) + words.iter().map(weight).sum::<usize>() + 2 * flags.len();
        Ok(Self {
            program,
            words,
            flags,
            is_allow: written.verdict == Verdict::Allow,
            ruling: written.ruling(specificity),
        })
    }

    fn matches(&self, words: &[&str], args: &[Cow<'_, str>], dialect: &Dialect) -> bool {
        self.words.len() <= words.len()
            && self.words.iter().zip(words).all(|(pattern, word)| word_matches(pattern, word))
            && self.flags.iter().all(|flag| {
                if self.is_allow {
                    flag.surely_in(args, dialect)
                } else {
                    flag.may_be_in(args, dialect)
                }
            })
    }
}

/// The rules of one program, indexed so that their number does not matter.
#[derive(Debug, Clone, Default)]
struct Program {
    by_first_word: HashMap<String, Vec<CommandRule>>,
    others: Vec<CommandRule>,
    depth: usize,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct CommandRules {
    named: HashMap<String, Program>,
    with_wildcard: Vec<(String, Program)>,
}

impl CommandRules {
    pub(crate) fn new(rules: Vec<CommandRule>) -> Self {
        let mut programs = HashMap::<String, Program>::new();
        for rule in rules {
            let program = programs.entry(rule.program.clone()).or_default();
            program.depth = program.depth.max(rule.words.len());
            match rule.words.first().filter(|word| !word.contains('*')) {
                Some(word) => program.by_first_word.entry(word.clone()).or_default().push(rule),
                None => program.others.push(rule),
            }
        }
        let mut with_wildcard: Vec<_> = programs.extract_if(|name, _| name.contains('*')).collect();
        with_wildcard.sort_by(|first, second| first.0.cmp(&second.0));
        Self { named: programs, with_wildcard }
    }

    /// Each name of the program that has rules is judged, and the strictest counts.
    pub(crate) fn decide<'a>(
        &'a self,
        invocation: &Invocation,
        default: &'a Decision,
    ) -> &'a Decision {
        let args: Vec<_> =
            invocation.args.iter().map(|argument| argument.to_string_lossy()).collect();
        let names = [&invocation.program]
            .into_iter()
            .chain(&invocation.aliases)
            .filter_map(|path| path.file_name());
        strictest(names.filter_map(|name| self.decide_as(&name.to_string_lossy(), &args, default)))
            .unwrap_or(default)
    }

    fn decide_as<'a>(
        &'a self,
        name: &str,
        args: &[Cow<'_, str>],
        default: &'a Decision,
    ) -> Option<&'a Decision> {
        let wild = self
            .with_wildcard
            .iter()
            .filter(|(pattern, _)| word_matches(pattern, name))
            .map(|(_, program)| program);
        let programs: Vec<_> = self.named.get(name).into_iter().chain(wild).collect();
        let dialect = Dialect::of(name);
        let depth = programs.iter().map(|program| program.depth).max()?;
        let Some(readings) = readings(args, dialect, depth) else {
            // The arguments are too ambiguous to list their readings, so any rule may apply.
            let rules = programs.iter().flat_map(|program| {
                program.by_first_word.values().flatten().chain(&program.others)
            });
            return strictest(
                rules.filter_map(|rule| winner([&rule.ruling].into_iter())).chain([default]),
            );
        };
        let judge = |words: &Vec<&str>| {
            let candidates = programs.iter().flat_map(|program| {
                words
                    .first()
                    .and_then(|word| program.by_first_word.get(*word))
                    .into_iter()
                    .flatten()
                    .chain(&program.others)
            });
            winner(
                candidates
                    .filter(|rule| rule.matches(words, args, dialect))
                    .map(|rule| &rule.ruling),
            )
            .unwrap_or(default)
        };
        strictest(readings.iter().map(judge))
    }
}

/// The first word after the flags, if there is only one way to read them.
pub(crate) fn subcommand(program: &str, args: &[Cow<'_, str>]) -> Option<String> {
    match &readings(args, Dialect::of(program), 1)?[..] {
        [only] => only.first().map(|word| (*word).into()),
        _ => None,
    }
}
