//! Checks a log's chain, and that every sandbox in it has its end.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, BufRead};

use cofferdam_core::text::printable;
use cofferdam_core::{AuditRecord, Outcome, SecretString};
use serde::Deserialize;

use crate::chain::{Chain, unseal};
use crate::lines::Lines;

const MOST_FINDINGS: usize = 1000;
const MOST_OPEN: usize = 50_000;

/// What is wrong at one place in a log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FindingKind {
    /// The line is not what was written, or the key is wrong.
    Edited,
    /// Records before this one were removed, repeated or moved.
    OutOfSequence,
    /// The line was cut short, as by a crash.
    Torn,
    /// What starts here has no end: it is still running, it crashed, or the log was cut off.
    Unfinished,
}

/// One problem in a log.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The line, from 1.
    pub line: u64,
    /// What is wrong.
    pub kind: FindingKind,
    detail: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "line {}: {}", self.line, printable(&self.detail))
    }
}

/// What [`verify`] found.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// How many records there are.
    pub records: u64,
    /// The last digest. Kept elsewhere, it shows later that the log was not cut or rewritten.
    pub head: String,
    /// The first thousand problems of tampering, and of incompleteness.
    pub findings: Vec<Finding>,
}

impl Verification {
    /// Whether no record was edited, removed from the middle or moved.
    pub fn is_intact(&self) -> bool {
        self.findings
            .iter()
            .all(|finding| matches!(finding.kind, FindingKind::Torn | FindingKind::Unfinished))
    }

    fn note(&mut self, line: u64, kind: FindingKind, detail: impl Into<String>) {
        let is_first_tampering = matches!(kind, FindingKind::Edited | FindingKind::OutOfSequence)
            && self.findings.len() == MOST_FINDINGS;
        if self.findings.len() < MOST_FINDINGS || is_first_tampering {
            self.findings.push(Finding { line, kind, detail: detail.into() });
        }
    }
}

#[derive(Deserialize)]
struct Outline<'a> {
    v: u32,
    seq: u64,
    step: u64,
    #[serde(borrow)]
    sandbox: Cow<'a, str>,
    #[serde(borrow)]
    event: Cow<'a, str>,
    result: Outcome,
    start: Option<u64>,
    #[serde(default)]
    torn: u64,
}

/// Checks a log. It fails if the log cannot be read, is of a newer version, or needs a key.
pub fn verify(log: impl BufRead, key: Option<&SecretString>) -> io::Result<Verification> {
    let chain = Chain::new(key);
    let mut lines = Lines::new(log);
    let mut found = Verification::default();
    let mut seq = 0u64;
    let mut open = BTreeMap::new();
    let mut damaged = Vec::new();
    let mut ends_in_newline = true;
    while let Some(line) = lines.next()? {
        ends_in_newline = line.is_terminated;
        let outline = str::from_utf8(line.text)
            .ok()
            .and_then(|text| serde_json::from_str::<Outline<'_>>(text).ok());
        let Some((sealed, record)) = unseal(line.text).zip(outline) else {
            damaged.extend((damaged.len() <= MOST_FINDINGS).then_some(line.number));
            continue;
        };
        if sealed.is_keyed && !chain.is_keyed() {
            return Err(io::Error::other("the log is keyed; give its key"));
        }
        let is_genuine = chain.digest(&found.head, sealed.body) == sealed.digest
            && sealed.is_keyed == chain.is_keyed();
        if is_genuine && record.v > AuditRecord::VERSION {
            return Err(io::Error::other(format!("line {} needs a newer cofferdam", line.number)));
        }
        // The record after a crash says how many torn lines it found.
        let is_accounted_for = is_genuine && record.torn == damaged.len() as u64;
        note_damage(&mut found, &mut damaged, is_accounted_for);
        if Some(record.seq) != seq.checked_add(1) {
            found.note(
                line.number,
                FindingKind::OutOfSequence,
                format!("record {} follows record {seq}: some were removed or moved", record.seq),
            );
        } else if !is_genuine {
            let or_key = if chain.is_keyed() { ", or the key is wrong" } else { "" };
            found.note(
                line.number,
                FindingKind::Edited,
                format!("record {} was edited{or_key}", record.seq),
            );
        }
        if record.event == "sandbox" || record.event == "apply" {
            let name = format!(
                "{} {:.64}",
                if record.event == "apply" { "an apply of sandbox" } else { "sandbox" },
                record.sandbox
            );
            match record.start {
                Some(start) => _ = open.remove(&(name, start)),
                None if record.result == Outcome::Started && open.len() < MOST_OPEN => {
                    open.insert((name, record.step), line.number);
                }
                None => {}
            }
        }
        seq = record.seq;
        found.records += 1;
        sealed.digest.clone_into(&mut found.head);
    }
    let is_cut_short = damaged.len() == 1 && !ends_in_newline;
    note_damage(&mut found, &mut damaged, is_cut_short);
    for ((name, _), line) in open {
        found.note(line, FindingKind::Unfinished, format!("the end of {name} is missing"));
    }
    if found.records == 0 {
        found.note(1, FindingKind::Unfinished, "the log has no records");
    }
    Ok(found)
}

fn note_damage(found: &mut Verification, lines: &mut Vec<u64>, is_torn: bool) {
    let (kind, detail) = if is_torn {
        (FindingKind::Torn, "it is torn, as by a crash")
    } else {
        (FindingKind::Edited, "it is no audit record")
    };
    for line in lines.drain(..) {
        found.note(line, kind, detail);
    }
}
