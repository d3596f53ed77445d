//! One self-contained page. It has no script, and its own policy forbids any.

mod steps;

use std::collections::HashMap;
use std::fmt::{self, Formatter};

use cofferdam_core::text::printable;
use cofferdam_core::{AuditRecord, Outcome, Step};

use crate::timeline::{detail, remarks, subject, usage};
use crate::{Verification, digest};

/// More would not open in a browser.
const MOST_RECORDS: usize = 200_000;
const MOST_ROWS: usize = 5000;
const DEEPEST_INDENT: usize = 24;

/// Gathers audit records, and perhaps the steps of some work. It displays as an HTML page.
#[derive(Debug, Default)]
pub struct HtmlReport {
    /// This is `None` if there is no log.
    verification: Option<Verification>,
    steps: Option<steps::Steps>,
    /// The records of each sandbox, in the order in which the sandboxes began.
    sandboxes: Vec<Vec<AuditRecord>>,
    positions: HashMap<String, usize>,
    records: usize,
}

/// The outcome that colours a row, and the row's cells.
type Row = (Option<Outcome>, Vec<String>);

impl HtmlReport {
    /// A report on a log that was verified with this result.
    pub fn new(verification: Verification) -> Self {
        Self { verification: Some(verification), ..Self::default() }
    }

    /// A page that begins with the steps of some work, beneath a title and what the reader should know.
    pub fn of_steps(title: String, notes: Vec<String>) -> Self {
        Self { steps: Some(steps::Steps { title, notes, all: Vec::new() }), ..Self::default() }
    }

    /// Adds the next step, with its patch or the start of that.
    pub fn add_step(&mut self, step: Step, patch: &[u8], is_whole: bool) {
        let patch = String::from_utf8_lossy(patch).into();
        self.steps.get_or_insert_default().all.push(steps::Shown { step, patch, is_whole });
    }

    /// Adds what the reader of the steps should know.
    pub fn add_note(&mut self, note: String) {
        self.steps.get_or_insert_default().notes.push(note);
    }

    /// Has the steps followed by the report on a log that was verified with this result.
    pub fn set_verification(&mut self, verification: Verification) {
        self.verification = Some(verification);
    }

    /// Adds a record. The page shows the first 200,000, and says if there were more.
    pub fn add(&mut self, record: AuditRecord) {
        self.records += 1;
        if self.records <= MOST_RECORDS {
            let position =
                *self.positions.entry(record.sandbox.clone()).or_insert(self.sandboxes.len());
            self.sandboxes.resize_with(self.positions.len(), Vec::new);
            self.sandboxes[position].push(record);
        }
    }
}

fn escape(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

fn table(
    out: &mut Formatter<'_>,
    title: &str,
    head: &[&str],
    mut rows: impl Iterator<Item = Row>,
) -> fmt::Result {
    let shown: Vec<_> = rows.by_ref().take(MOST_ROWS).collect();
    if shown.is_empty() {
        return writeln!(out, "<h3>{title}</h3><p>None.</p>");
    }
    writeln!(out, "<h3>{title}</h3><table><tr><th>{}", head.join("<th>"))?;
    for (outcome, cells) in shown {
        let cells: String = cells.iter().map(|cell| format!("<td>{}</td>", escape(cell))).collect();
        writeln!(
            out,
            "<tr class=\"{}\">{cells}</tr>",
            outcome.map(|outcome| outcome.to_string()).unwrap_or_default()
        )?;
    }
    writeln!(out, "</table>")?;
    match rows.count() {
        0 => Ok(()),
        more => writeln!(
            out,
            "<p class=failure>{more} more are not shown; \"cofferdam audit show\" has them.</p>"
        ),
    }
}

fn time(record: &AuditRecord) -> String {
    record.timestamp.get(11..23).unwrap_or(&record.timestamp).into()
}

fn trouble(record: &AuditRecord) -> Option<Outcome> {
    Some(record.result).filter(|result| ![Outcome::Started, Outcome::Success].contains(result))
}

/// Lists each program beneath the last one that its process, or else its parent, was running.
fn process_tree(records: &[AuditRecord]) -> Vec<Row> {
    let mut children = HashMap::<u64, Vec<&AuditRecord>>::new();
    let mut roots = Vec::new();
    let mut running = HashMap::new();
    for record in records {
        let number = |key| record.details.get(key)?.as_u64();
        if record.event == "command" && number("start").is_none() {
            roots.push((0, record));
        } else if let (Some(command), Some(pid), Some(parent)) =
            (number("within"), number("pid"), number("parent"))
        {
            let above = [pid, parent].iter().find_map(|pid| running.get(&(command, *pid))).copied();
            children.entry(above.unwrap_or(command)).or_default().push(record);
            running.extend(
                (record.result == Outcome::Started).then_some(((command, pid), record.step)),
            );
        }
    }
    let mut pending: Vec<_> = roots.into_iter().rev().collect();
    let mut rows = Vec::new();
    while let Some((depth, record)) = pending.pop() {
        let indent = if depth == 0 {
            String::new()
        } else {
            "   ".repeat(usize::min(depth, DEEPEST_INDENT) - 1) + "└─ "
        };
        let denied = if record.result == Outcome::Denied { "  (denied)" } else { "" };
        rows.push((
            trouble(record),
            vec![
                format!("{indent}{}{denied}", subject(record)),
                detail(record, "pid").unwrap_or_default(),
            ],
        ));
        pending.extend(
            children
                .remove(&record.step)
                .into_iter()
                .flatten()
                .rev()
                .map(|child| (depth + 1, child)),
        );
    }
    rows
}

fn denials(out: &mut Formatter<'_>, records: &[AuditRecord]) -> fmt::Result {
    let row = |(record, times): (&AuditRecord, usize)| {
        let rule = record.rule.clone().unwrap_or_default();
        let reason = detail(record, "reason").unwrap_or_default();
        (trouble(record), vec![time(record), subject(record), times.to_string(), rule, reason])
    };
    let rows = digest::denials(records).into_iter().map(row);
    table(out, "Denials", &["first", "action", "times", "rule", "reason"], rows)
}

fn sandbox(out: &mut Formatter<'_>, records: &[AuditRecord]) -> fmt::Result {
    let Some((first, last)) = records.first().zip(records.last()) else { return Ok(()) };
    writeln!(
        out,
        "<h2>{}</h2>",
        escape(&format!("Task {}, by agent {}", last.task_id, first.agent))
    )?;
    writeln!(
        out,
        "<p>{}</p>",
        escape(&format!("Sandbox {}, from {}. Times are in UTC.", first.sandbox, first.timestamp))
    )?;
    let of = |event: &'static str| records.iter().filter(move |record| record.event == event);
    denials(out, records)?;

    let answers = of("approval").filter(|record| record.result != Outcome::Started);
    let answer = |record: &AuditRecord| {
        (
            Some(record.result),
            vec![time(record), subject(record), record.result.to_string(), remarks(record)],
        )
    };
    table(out, "Approvals", &["time", "action", "result", "details"], answers.map(answer))?;
    let change = |record| {
        (
            trouble(record),
            vec![subject(record), remarks(record), detail(record, "sha256").unwrap_or_default()],
        )
    };
    let is_listed = |record: &&AuditRecord| !digest::is_ignored_change(record);
    let ignored = digest::ignored_files(records)
        .into_iter()
        .map(|(top, count)| (None, vec![top, format!("{count} that git ignores"), String::new()]));
    let changes = of("change").filter(is_listed).map(change).chain(ignored);
    table(out, "Changed files", &["path", "change", "SHA-256"], changes)?;
    let step = |record| {
        (
            trouble(record),
            vec![
                time(record),
                record.event.clone(),
                record.result.to_string(),
                subject(record),
                remarks(record),
            ],
        )
    };
    let head = ["time", "event", "result", "subject", "details"];
    let ended = || records.iter().filter(|record| record.result != Outcome::Started);
    let traffic =
        ended().filter(|record| ["resolve", "connect", "request"].contains(&&*record.event));
    table(out, "Network", &head, traffic.map(step))?;
    let leases = ended().filter(|record| record.event.starts_with("credential"));
    table(out, "Credentials", &head, leases.map(step))?;
    let used = |record| {
        Some((
            trouble(record),
            vec![
                if record.event == "sandbox" {
                    "the whole sandbox".into()
                } else {
                    subject(record)
                },
                usage(record)?,
            ],
        ))
    };
    table(
        out,
        "Resource use",
        &["by", "used"],
        of("sandbox").chain(of("command")).filter_map(used),
    )?;
    table(out, "Process tree", &["program", "pid"], process_tree(records).into_iter())?;
    table(out, "Timeline", &head, records.iter().filter(is_listed).map(step))
}

impl fmt::Display for HtmlReport {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">"
        )?;
        writeln!(
            out,
            "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        )?;
        let title = if self.steps.is_some() { "History" } else { "Audit report" };
        writeln!(out, "<title>{title}</title><style>{}</style>", include_str!("report.css"))?;
        if let Some(steps) = &self.steps {
            steps.fmt(out)?;
        }
        let Some(Verification { records, head, findings }) = &self.verification else {
            return Ok(());
        };
        writeln!(out, "<h1>Audit report</h1>")?;
        if findings.is_empty() {
            writeln!(
                out,
                "<p class=success>The chain of {records} records is whole, and ends in {}.</p>",
                escape(head)
            )?;
        } else {
            table(
                out,
                "Problems with the log",
                &["problem"],
                findings.iter().map(|finding| (Some(Outcome::Failure), vec![finding.to_string()])),
            )?;
        }
        if self.records > MOST_RECORDS {
            writeln!(
                out,
                "<p class=failure>Only the first {MOST_RECORDS} of {} records are shown.</p>",
                self.records
            )?;
        }
        let summaries = self.sandboxes.iter().map(|records| (None, digest::summary(records)));
        table(out, "Summary", &digest::SUMMARY_HEADINGS, summaries)?;
        self.sandboxes.iter().try_for_each(|records| sandbox(out, records))
    }
}
