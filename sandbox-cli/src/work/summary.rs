//! Lists changes for a person: a build directory takes one line, not thousands.

use std::path::{Path, PathBuf};

pub(crate) use cofferdam::text::count;
use cofferdam::text::printable;
use cofferdam::{Change, ChangeKind, Changes, FileType, RefChange};

/// More changes than this, all alike, under one top directory are counted instead of listed.
const MOST_ALIKE: usize = 20;
const MOST_LINES: usize = 200;
const MOST_COMMITS: usize = 20;

/// One line of a list, and the file or directory that it stands for.
pub(crate) struct Line {
    pub(crate) text: String,
    pub(crate) path: PathBuf,
    is_notable: bool,
}

/// Whether a change stands for a repository's commits and staged files.
pub(crate) fn is_repository(change: &Change) -> bool {
    change.path.ends_with(".git")
        && change.kind == ChangeKind::Modified
        && change.file_type == FileType::Directory
        && change.withheld.is_none()
}

/// Whether a change must be named, however many others there are.
fn is_notable(change: &Change) -> bool {
    change.runs_by_itself() || change.leads_out()
}

pub(crate) fn lines(changes: &[&Change]) -> Vec<Line> {
    fn top(change: &Change) -> &Path {
        change.path.iter().next().map_or(Path::new(""), Path::new)
    }
    let mut lines = Vec::new();
    for group in changes.chunk_by(|first, second| top(first) == top(second)) {
        let folded = fold(top(group[0]), group);
        let is_folded = folded.is_some();
        lines.extend(folded);
        for change in group.iter().filter(|change| !is_folded || is_notable(change)) {
            lines.push(Line {
                text: describe(change),
                path: change.path.clone(),
                is_notable: is_notable(change),
            });
        }
    }
    lines
}

/// One line for all the changes under a top directory, if they are many and alike.
fn fold(directory: &Path, group: &[&Change]) -> Option<Line> {
    let are_all = |kind| group.iter().all(|change| change.kind == kind);
    let is_ignored = group.iter().all(|change| change.is_ignored);
    if group.len() <= MOST_ALIKE || group.iter().any(|change| change.withheld.is_some()) {
        return None;
    }
    let letter = match group[0].kind {
        ChangeKind::Added if are_all(ChangeKind::Added) => 'A',
        ChangeKind::Deleted if are_all(ChangeKind::Deleted) => 'D',
        _ if is_ignored => 'M',
        _ => return None,
    };
    let files = count(group.len(), if is_ignored { "ignored file" } else { "file" });
    let text = format!("{letter} {}/ ({files})", printable(directory));
    Some(Line { text, path: directory.into(), is_notable: false })
}

pub(crate) fn describe(change: &Change) -> String {
    let target = change.link_target.as_ref().map(|target| format!(" -> {}", printable(target)));
    let named = format!("{change}{}", target.unwrap_or_default());
    match change.withheld {
        Some(reason) => format!("{named} ({reason})"),
        None if change.is_ignored => format!("{named} (ignored)"),
        None if is_repository(change) => format!("{named} (branches, tags or staged files)"),
        None if change.runs_by_itself() => format!("{named} (tools act on it by themselves)"),
        None => named,
    }
}

/// The lines beneath a heading. `whole_list` says how to see those that do not fit.
pub(crate) fn table(heading: &str, changes: &[&Change], whole_list: &str) -> String {
    let mut text = format!("{heading}:");
    let mut more = 0;
    for (number, line) in lines(changes).into_iter().enumerate() {
        if number < MOST_LINES || line.is_notable {
            text += &format!("\n  {}", line.text);
        } else {
            more += 1;
        }
    }
    if more > 0 {
        text += &format!("\n  and {more} more{whole_list}");
    }
    text
}

/// A branch or a tag, with the subjects of its new commits, and the paths that only those touch.
pub(crate) fn commits(changed: &RefChange, changes: &Changes) -> String {
    let name =
        match (changed.name.strip_prefix("refs/heads/"), changed.name.strip_prefix("refs/tags/")) {
            (Some(branch), _) => printable(branch),
            (_, Some(tag)) => format!("the tag {}", printable(tag)),
            _ if changed.name == "refs/stash" => "the stash".into(),
            _ => printable(&changed.name),
        };
    let mut text = match (&changed.before, &changed.after, changed.commits.len()) {
        (_, None, _) => format!("{name} is deleted"),
        (None, Some(id), 0) => format!("{name} is new, at {id:.7}"),
        (Some(_), Some(id), 0) => format!("{name} has moved to {id:.7}"),
        (.., commits) => format!("{} on {name}", count(commits, "commit")),
    };
    if !changed.repository.as_os_str().is_empty() {
        text += &format!(" in {}", printable(&changed.repository));
    }
    if changed.withheld.is_some() {
        text += " (left out, because a hidden file is touched)";
    }
    if !changed.commits.is_empty() {
        text.push(':');
    }
    for commit in changed.commits.iter().take(MOST_COMMITS) {
        text += &format!("\n  {commit}");
    }
    if let Some(more @ 1..) = changed.commits.len().checked_sub(MOST_COMMITS) {
        text += &format!("\n  and {more} more");
    }
    let beyond = changed.paths_beyond(changes.all());
    for path in beyond.iter().take(MOST_LINES) {
        text += &format!("\n  only in commits: {}", printable(path));
    }
    if let Some(more @ 1..) = beyond.len().checked_sub(MOST_LINES) {
        text += &format!("\n  and {more} more; \"cofferdam diff --commits\" shows them all");
    }
    text
}

/// The changes without those that only stand for commits, which are listed by themselves.
pub(crate) fn without_commits<'a>(
    changes: impl Iterator<Item = &'a Change>,
    refs: &[RefChange],
) -> Vec<&'a Change> {
    let is_listed =
        |change: &Change| refs.iter().any(|changed| changed.repository.join(".git") == change.path);
    changes.filter(|change| !(is_repository(change) && is_listed(change))).collect()
}
