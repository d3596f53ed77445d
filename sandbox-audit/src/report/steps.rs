//! The part of a page that shows the steps of some work.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};
use std::path::Path;

use cofferdam_core::text::count;
use cofferdam_core::{AuditRecord, Cause, Outcome, Step};

use super::{MOST_ROWS, denials, escape, table, time};
use crate::timeline::subject;

/// A longer patch is folded away at first.
const MOST_OPEN_LINES: usize = 60;

#[derive(Debug, Default)]
pub(super) struct Steps {
    pub(super) title: String,
    pub(super) notes: Vec<String>,
    pub(super) all: Vec<Shown>,
}

#[derive(Debug)]
pub(super) struct Shown {
    pub(super) step: Step,
    pub(super) patch: String,
    pub(super) is_whole: bool,
}

/// Works like `escape`, but keeps the ends of lines and the tabs.
fn escape_block(text: &str) -> String {
    let line = |line: &str| line.split('\t').map(escape).collect::<Vec<_>>().join("\t");
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}

fn notes(out: &mut Formatter<'_>, notes: &[String]) -> fmt::Result {
    notes.iter().try_for_each(|note| writeln!(out, "<p class=failure>{}</p>", escape(note)))
}

impl fmt::Display for Steps {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "<h1>History</h1>")?;
        writeln!(
            out,
            "<p>{}: {}. Times are in UTC.</p>",
            escape(&self.title),
            count(self.all.len(), "step")
        )?;
        notes(out, &self.notes)?;
        self.files(out)?;
        self.all.iter().try_for_each(|shown| shown.fmt(out))
    }
}

impl Steps {
    fn files(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut by_path = BTreeMap::<&Path, Vec<String>>::new();
        for Shown { step, .. } in &self.all {
            for file in &step.files {
                let link = format!(
                    "<a class={} href=\"#step-{}\">{}</a>",
                    kind_of(file),
                    step.step,
                    step.label()
                );
                by_path.entry(&file.path).or_default().push(link);
            }
        }
        writeln!(out, "<table id=files><tr><th>file<th>steps that changed it")?;
        for (path, links) in by_path.iter().take(MOST_ROWS) {
            writeln!(
                out,
                "<tr><td>{}</td><td>{}</td></tr>",
                escape(&path.to_string_lossy()),
                links.join(" ")
            )?;
        }
        writeln!(out, "</table>")?;
        match by_path.len().saturating_sub(MOST_ROWS) {
            0 => Ok(()),
            more => notes(
                out,
                &[format!("{more} more are not shown; \"cofferdam history --json\" has them.")],
            ),
        }
    }
}

fn kind_of(file: &cofferdam_core::Change) -> &'static str {
    match file.kind {
        cofferdam_core::ChangeKind::Added => "success",
        cofferdam_core::ChangeKind::Deleted => "failure",
        _ => "started",
    }
}

fn cause(out: &mut Formatter<'_>, cause: &Cause) -> fmt::Result {
    let end = match cause.exit {
        Some(0) => "<span class=success>exit 0</span>".into(),
        Some(exit) => format!("<span class=failure>exit {exit}</span>"),
        None if cause.is_running => "<span class=started>running</span>".into(),
        None => String::new(),
    };
    // The whole command shows when the pointer rests on its call.
    let [whole, call] = [escape(&cause.command), escape_block(&cause.call())];
    writeln!(out, "<p class=cause><code title=\"{whole}\">{call}</code> {end}</p>")
}

impl fmt::Display for Shown {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let step = &self.step;
        writeln!(
            out,
            "<section id=step-{}><h2>Step {} <small>{}</small></h2>",
            step.step,
            step.label(),
            escape(&step.time)
        )?;
        step.causes.iter().try_for_each(|it| cause(out, it))?;
        notes(out, &step.notes)?;

        let (denied, allowed): (Vec<_>, Vec<_>) =
            step.records.iter().partition(|it| it.result == Outcome::Denied);
        let (approved, requests): (Vec<_>, Vec<_>) =
            allowed.into_iter().partition(|it| it.approver.is_some());
        let row = |record: &AuditRecord| {
            let why = [&record.rule, &record.approver].into_iter().flatten().cloned();
            (None, [time(record), subject(record)].into_iter().chain(why).collect())
        };
        if !requests.is_empty() {
            table(out, "Requests", &["time", "request", "rule"], requests.into_iter().map(row))?;
        }
        if !denied.is_empty() {
            denials(out, &step.records)?;
        }
        if !approved.is_empty() {
            table(
                out,
                "Approvals",
                &["time", "action", "rule", "by"],
                approved.into_iter().map(row),
            )?;
        }
        self.diff(out)?;
        writeln!(out, "</section>")
    }
}

impl Shown {
    fn diff(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let files: Vec<String> = self.step.files.iter().map(ToString::to_string).collect();
        let open = if self.patch.lines().count() <= MOST_OPEN_LINES { " open" } else { "" };
        let summary = escape(&cofferdam_core::text::first_few(&files));
        write!(out, "<details{open}><summary>{summary}</summary><pre>")?;
        let mut is_in_hunks = false;
        let mut is_in_binary = false;
        for line in self.patch.split_terminator('\n') {
            // A line of content starts with a mark, so it cannot pass for a heading.
            let is_heading = line.starts_with("diff --git ");
            is_in_hunks = !is_heading && (is_in_hunks || line.starts_with("@@"));
            let class = match line.as_bytes().first() {
                _ if is_heading => "file",
                _ if is_in_binary => continue,
                _ if !is_in_hunks
                    && ["index ", "--- ", "+++ "].iter().any(|it| line.starts_with(it)) =>
                {
                    continue;
                }
                Some(b'+') => "added",
                Some(b'-') => "removed",
                Some(b'@') => "hunk",
                _ => "same",
            };
            is_in_binary = line == "GIT binary patch";
            write!(out, "<span class={class}>{}</span>", escape_block(line))?;
        }
        writeln!(out, "</pre></details>")?;
        if self.is_whole {
            return Ok(());
        }
        notes(
            out,
            &[format!(
                "The patch is cut off; \"cofferdam diff --step {}\" has all of it.",
                self.step.step
            )],
        )
    }
}
