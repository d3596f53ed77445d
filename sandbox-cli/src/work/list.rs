//! `cofferdam ls`.

use std::time::SystemTime;

use cofferdam::storage::SavedWork;
use cofferdam::text::printable;
use cofferdam::{Result, WorkProgress};
use serde_json::{Value, json};

use super::store::{COMMAND_LABEL, open_store, short_id};
use super::summary::count;
use super::watch::Watcher;
use crate::output::{print, say};

const LONGEST_COMMAND: usize = 40;

pub(crate) async fn list(as_json: bool) -> Result<u8> {
    let mut watcher = Watcher::new(WorkProgress::new(), false)?;
    let store = open_store()?.with_progress(watcher.progress.clone());
    let all = match watcher.run(store.list()).await {
        Ok(all) => all,
        Err(error) => {
            say(&error);
            return Ok(watcher.status_of(&error));
        }
    };
    if as_json {
        print(format_args!("{:#}\n", all.iter().map(to_json).collect::<Value>()))?;
        return Ok(0);
    }
    if all.is_empty() {
        say("no work is saved");
        return Ok(0);
    }
    let heading = ["WORK", "STATE", "SAVED", "CHANGES", "DIRECTORY", "COMMAND"].map(String::from);
    let rows: Vec<[String; 6]> = [heading].into_iter().chain(all.iter().map(to_row)).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    for row in &rows {
        let cells: Vec<String> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        print(format_args!("{}\n", cells.join("  ").trim_end()))?;
    }
    for problem in all.iter().filter_map(SavedWork::problem) {
        say(problem);
    }
    Ok(0)
}

fn to_json(work: &SavedWork) -> Value {
    let time = |time| humantime::format_rfc3339_seconds(time).to_string();
    json!({
        "id": work.id(),
        "state": work.state().to_string(),
        "problem": work.problem(),
        "directory": work.directory().map(|directory| directory.to_string_lossy()),
        "command": work.label(COMMAND_LABEL),
        "agent": work.agent(),
        "task": work.task(),
        "started": time(work.started_at()),
        "saved": time(work.saved_at()),
        "files": work.file_count(),
        "ignored": work.ignored_count(),
        "commits": work.commit_count(),
        "location": work.location().to_string_lossy(),
    })
}

fn to_row(work: &SavedWork) -> [String; 6] {
    let counts = [
        (work.file_count(), "file"),
        (work.commit_count(), "commit"),
        (work.ignored_count(), "ignored file"),
    ];
    let counts = counts.into_iter().filter(|(number, _)| *number > 0);
    let changes: Vec<String> = counts.map(|(number, noun)| count(number as usize, noun)).collect();
    let mut command = printable(work.label(COMMAND_LABEL).unwrap_or_default());
    if command.chars().count() > LONGEST_COMMAND {
        command = command.chars().take(LONGEST_COMMAND - 3).chain("...".chars()).collect();
    }
    [
        short_id(work.id()).into(),
        work.state().to_string(),
        age(work.saved_at()),
        if changes.is_empty() { "-".into() } else { changes.join(", ") },
        work.directory().map_or("-".into(), printable),
        command,
    ]
}

fn age(time: SystemTime) -> String {
    let seconds = time.elapsed().unwrap_or_default().as_secs();
    let units = [(24 * 3600, "d"), (3600, "h"), (60, "min")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, "s"));
    format!("{} {unit} ago", seconds / length)
}
