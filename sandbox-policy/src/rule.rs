//! What all kinds of rule have in common.

use std::fmt;

use cofferdam_core::network::Ecosystem;
use cofferdam_core::{Decision, Verdict};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Table {
    Commands,
    Files,
    Tools,
    Apply,
    Network,
    Packages(Ecosystem),
    Images,
    Git,
    /// It has no rules, and its default is the verdict on root inside.
    System,
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Packages(ecosystem) => write!(formatter, "packages.{ecosystem}"),
            _ => formatter.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}

/// A rule as it was written.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Written {
    pub(crate) table: Table,
    pub(crate) verdict: Verdict,
    pub(crate) text: String,
    pub(crate) reason: Option<String>,
}

impl Written {
    pub(crate) fn decision(&self) -> Decision {
        let reason = self
            .reason
            .clone()
            .unwrap_or_else(|| format!("it is listed under {}.{}", self.table, self.verdict));
        Decision::new(self.verdict, self.text.as_str()).because(reason)
    }

    pub(crate) fn ruling(&self, specificity: usize) -> RuleOutcome {
        RuleOutcome { decision: self.decision(), specificity }
    }
}

pub(crate) fn default_decision(table: Table, verdict: Verdict) -> Decision {
    Decision::new(verdict, format!("{table}.default"))
        .because(format!("no rule names it, and the default is {verdict}"))
}

/// What a rule says when it matches.
#[derive(Debug, Clone)]
pub(crate) struct RuleOutcome {
    decision: Decision,
    specificity: usize,
}

/// Deny always wins. Otherwise the more specific rule does, and a tie asks.
pub(crate) fn winner<'a>(matching: impl Iterator<Item = &'a RuleOutcome>) -> Option<&'a Decision> {
    let rank = |ruling: &&RuleOutcome| {
        (ruling.decision.verdict() == Verdict::Deny, ruling.specificity, ruling.decision.verdict())
    };
    matching.max_by_key(rank).map(|ruling| &ruling.decision)
}

pub(crate) fn strictest<'a>(decisions: impl Iterator<Item = &'a Decision>) -> Option<&'a Decision> {
    decisions.reduce(|best, next| if next.verdict() > best.verdict() { next } else { best })
}

/// `*` stands for any run of characters.
pub(crate) fn word_matches(pattern: &str, word: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == word };
    let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
    let between = word.strip_prefix(head).and_then(|rest| rest.strip_suffix(last));
    between
        .and_then(|between| {
            middle
                .split('*')
                .try_fold(between, |rest, part| Some(&rest[rest.find(part)? + part.len()..]))
        })
        .is_some()
}

/// The known word that a misspelt one most likely means.
pub(crate) fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let scored =
        known.map(|candidate| (strsim::jaro_winkler(&word.to_lowercase(), candidate), candidate));
    scored
        .filter(|(score, _)| *score > 0.75)
        .max_by(|first, second| first.0.total_cmp(&second.0))
        .map(|(_, candidate)| candidate)
}
