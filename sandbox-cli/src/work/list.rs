//! `cofferdam ls`.

use std::time::SystemTime;

use cofferdam::named::NamedSandbox;
use cofferdam::storage::{SavedWork, Shelf, Store};
use cofferdam::text::printable;
use cofferdam::{Error, Result, WorkProgress};
use serde_json::{Value, json};

use super::ids::{COMMAND_LABEL, short_id};
use super::remove::size_warning;
use super::summary::count;
use super::watch::Watcher;
use crate::named::Status;
use crate::output::{print, say};

const LONGEST_COMMAND: usize = 40;

pub(crate) async fn list(as_json: bool) -> Result<u8> {
    let mut watcher = Watcher::new(WorkProgress::new(), false)?;
    let store = Store::of_user()?.with_progress(watcher.progress.clone());
    let ask_and_list = async {
        // Each supervisor is asked at once, so that slow ones do not add up.
        let asking: Vec<_> = NamedSandbox::all(&store)?
            .into_iter()
            .map(|named| tokio::spawn(Status::of(named)))
            .collect();
        let mut statuses = Vec::new();
        for status in asking {
            statuses.push(status.await.map_err(Error::other)?);
        }
        Ok((statuses, store.work().list().await?))
    };
    let (statuses, mut all) = match watcher.run(ask_and_list).await {
        Ok(found) => found,
        Err(error) => return Ok(watcher.fail(&error)),
    };
    let mut sandboxes = Vec::new();
    for status in statuses {
        let work =
            status.work_ids.iter().find_map(|id| all.iter().find(|work| work.id() == id)).cloned();
        all.retain(|work| !status.work_ids.iter().any(|id| id == work.id()));
        sandboxes.push((status, work));
    }
    if as_json {
        let sandboxes =
            sandboxes.iter().map(|(status, work)| sandbox_to_json(status, work.as_ref()));
        print(format_args!("{:#}\n", sandboxes.chain(all.iter().map(to_json)).collect::<Value>()))?;
        return Ok(0);
    }
    let heading =
        ["SANDBOX", "STATE", "CREATED", "MEMORY", "DISK", "APPROVALS", "CHANGES", "DIRECTORY"];
    let rows = sandboxes.iter().map(|(status, work)| sandbox_to_row(status, work.as_ref()));
    let mut tables = vec![table(heading, rows)];
    let heading = ["WORK", "STATE", "SAVED", "CHANGES", "DIRECTORY", "COMMAND"];
    tables.push(table(heading, all.iter().map(to_row)));
    tables.push(table(["HOME"], store.names(Shelf::Homes)?.into_iter().map(|name| [name])));
    tables.push(table(["VOLUME"], store.names(Shelf::Volumes)?.into_iter().map(|name| [name])));
    print(tables.into_iter().flatten().collect::<Vec<_>>().join("\n"))?;
    if all.is_empty() && sandboxes.is_empty() {
        say("no work is saved");
    }
    for problem in all.iter().filter_map(SavedWork::problem) {
        say(problem);
    }
    for (status, _) in &sandboxes {
        if let Some(problem) = &status.problem {
            say(format_args!("{}: {problem}", status.name));
        }
    }
    size_warning(store.work()).await?.into_iter().for_each(say);
    Ok(0)
}

/// Returns `None` if there are no rows.
pub(crate) fn table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Option<String> {
    let rows: Vec<[String; N]> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..N).map(width).collect();
    let mut text = String::new();
    for row in &rows {
        let cells: Vec<String> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        text += cells.join("  ").trim_end();
        text.push('\n');
    }
    (rows.len() > 1).then_some(text)
}

fn sandbox_to_json(status: &Status, work: Option<&SavedWork>) -> Value {
    let mut object = work.map_or_else(|| json!({}), to_json);
    object["name"] = json!(status.name);
    object["state"] = json!(status.state);
    object["problem"] = json!(status.problem.as_deref().or(work.and_then(SavedWork::problem)));
    object["directory"] = json!(status.workspace);
    object["created"] = json!(status.created.map(timestamp));
    object["memory"] = json!(status.current_usage.map(|used| used.memory.as_u64()));
    object["disk"] = json!(status.current_usage.map(|used| used.disk.as_u64()));
    object["approvals"] = json!(status.waiting_approvals);
    object
}

fn sandbox_to_row(status: &Status, work: Option<&SavedWork>) -> [String; 8] {
    let cells = [
        Some(status.name.clone()),
        Some(status.state.into()),
        status.created.map(age),
        status.current_usage.map(|used| used.memory.to_string()),
        status.current_usage.map(|used| used.disk.to_string()),
        status.waiting_approvals.map(|number| format!("{number} waiting")),
        work.map(changes),
        status.workspace.as_ref().map(printable),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
}

pub(crate) fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

fn to_json(work: &SavedWork) -> Value {
    json!({
        "id": work.id(),
        "state": work.state().to_string(),
        "problem": work.problem(),
        "directory": work.directory().map(|directory| directory.to_string_lossy()),
        "command": work.label(COMMAND_LABEL),
        "agent": work.agent(),
        "task": work.task(),
        "started": timestamp(work.started_at()),
        "saved": timestamp(work.saved_at()),
        "files": work.file_count(),
        "ignored": work.ignored_count(),
        "commits": work.commit_count(),
        "location": work.location().to_string_lossy(),
    })
}

fn changes(work: &SavedWork) -> String {
    let counts = [
        (work.file_count(), "file"),
        (work.commit_count(), "commit"),
        (work.ignored_count(), "ignored file"),
    ];
    let counts = counts.into_iter().filter(|(number, _)| *number > 0);
    let changes: Vec<String> = counts.map(|(number, noun)| count(number as usize, noun)).collect();
    if changes.is_empty() { "-".into() } else { changes.join(", ") }
}

fn to_row(work: &SavedWork) -> [String; 6] {
    let mut command = printable(work.label(COMMAND_LABEL).unwrap_or_default());
    if command.chars().count() > LONGEST_COMMAND {
        command = command.chars().take(LONGEST_COMMAND - 3).chain("...".chars()).collect();
    }
    [
        short_id(work.id()).into(),
        work.state().to_string(),
        age(work.saved_at()),
        changes(work),
        work.directory().map_or("-".into(), printable),
        command,
    ]
}

pub(crate) fn age(time: SystemTime) -> String {
    let seconds = time.elapsed().unwrap_or_default().as_secs();
    let units = [(24 * 3600, "d"), (3600, "h"), (60, "min")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, "s"));
    format!("{} {unit} ago", seconds / length)
}
