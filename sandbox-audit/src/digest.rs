//! Shortens a sandbox's records to what a reader wants first.

use std::collections::{BTreeSet, HashMap};

use cofferdam_core::{AuditRecord, Outcome};

use crate::timeline::{detail, subject};

/// Whether the record is of a change to a file that git ignores.
pub(crate) fn is_ignored_change(record: &AuditRecord) -> bool {
    record.event == "change" && record.details.get("ignored").is_some_and(|flag| flag == true)
}

/// A refused approval is followed by the denial of its action, which is the one that counts.
fn is_denial(record: &AuditRecord) -> bool {
    record.result == Outcome::Denied && record.event != "approval"
}

/// The first record of each distinct denial, and how often it came.
pub(crate) fn denials(records: &[AuditRecord]) -> Vec<(&AuditRecord, usize)> {
    let denied = records.iter().filter(|record| is_denial(record));
    fold(denied, |record| (subject(record), record.rule.clone(), detail(record, "reason")))
}

/// Each top directory or file with ignored changes, and how many files changed there.
pub(crate) fn ignored_files(records: &[AuditRecord]) -> Vec<(String, usize)> {
    let ignored = records.iter().filter(|record| is_ignored_change(record));
    let paths: BTreeSet<String> = ignored.map(subject).collect();
    let tops = paths.iter().filter_map(|path| path.split_inclusive('/').next()).map(str::to_owned);
    fold(tops, String::clone)
}

/// Keeps the first of the items that share a key, with their number.
fn fold<T, K: Eq + std::hash::Hash>(
    items: impl Iterator<Item = T>,
    key_of: impl Fn(&T) -> K,
) -> Vec<(T, usize)> {
    let mut positions = HashMap::new();
    let mut folded = Vec::new();
    for item in items {
        let position = *positions.entry(key_of(&item)).or_insert(folded.len());
        if position == folded.len() {
            folded.push((item, 0));
        }
        folded[position].1 += 1;
    }
    folded
}

pub(crate) const SUMMARY_HEADINGS: [&str; 8] =
    ["task", "agent", "commands", "denials", "approvals", "changed files", "requests", "end"];

/// One sandbox in a line, under `SUMMARY_HEADINGS`.
pub(crate) fn summary(records: &[AuditRecord]) -> Vec<String> {
    let Some(last) = records.last() else { return Vec::new() };
    let of = |event: &'static str| records.iter().filter(move |record| record.event == event);
    let ended = |event| of(event).filter(|record| record.result != Outcome::Started);
    let commands = of("command").filter(|record| !record.details.contains_key("start")).count();
    let granted = ended("approval").filter(|record| record.result == Outcome::Success).count();
    let changed =
        of("change").filter(|record| record.resource.is_some() && !is_ignored_change(record));
    let changed: BTreeSet<String> = changed.map(subject).collect();
    let ignored: usize = ignored_files(records).iter().map(|(_, count)| count).sum();
    let end = ended("sandbox")
        .next_back()
        .map(|record| detail(record, "ended_by").unwrap_or_else(|| record.result.to_string()));
    vec![
        last.task_id.clone(),
        last.agent.clone(),
        commands.to_string(),
        records.iter().filter(|record| is_denial(record)).count().to_string(),
        format!("{granted} of {} granted", ended("approval").count()),
        format!("{}, and {ignored} ignored", changed.len()),
        ended("request").count().to_string(),
        end.unwrap_or_else(|| "not recorded".into()),
    ]
}
