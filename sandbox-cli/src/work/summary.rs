//! Lists changes for a person: a build directory takes one line, not thousands.

use std::path::{Path, PathBuf};

use cofferdam::text::printable;
use cofferdam::{Change, ChangeKind, FileType, RefChange};

/// More changes than this, all alike, under one top directory are counted instead of listed.
const MOST_ALIKE: usize = 20;
const MOST_LINES: usize = 200;
const MOST_COMMITS: usize = 20;

/// One line of a list, and the file or directory that it stands for.
pub(crate) struct Line {
    pub(crate) text: String,
    pub(crate) path: PathBuf,
}

/// Whether a change stands for a repository's commits and staged files.
pub(crate) fn is_repository(change: &Change) -> bool {
    change.path.ends_with(".git")
        && change.kind == ChangeKind::Modified
        && change.file_type == FileType::Directory
        && change.withheld.is_none()
}

pub(crate) fn lines(changes: &[&Change]) -> Vec<Line> {
    fn top(change: &Change) -> &Path {
        change.path.iter().next().map_or(Path::new(""), Path::new)
    }
    let mut lines = Vec::new();
    for group in changes.chunk_by(|first, second| top(first) == top(second)) {
        let directory = top(group[0]);
        let is_many =
            group.len() > MOST_ALIKE && group.iter().all(|change| change.withheld.is_none());
        let are_all = |kind| group.iter().all(|change| change.kind == kind);
        let is_ignored = group.iter().all(|change| change.is_ignored);
        let letter = match () {
            () if is_many && are_all(ChangeKind::Added) => 'A',
            () if is_many && are_all(ChangeKind::Deleted) => 'D',
            () if is_many && is_ignored => 'M',
            () => {
                lines.extend(
                    group
                        .iter()
                        .map(|change| Line { text: describe(change), path: change.path.clone() }),
                );
                continue;
            }
        };
        let files = count(group.len(), if is_ignored { "ignored file" } else { "file" });
        lines.push(Line {
            text: format!("{letter} {}/ ({files})", printable(directory)),
            path: directory.into(),
        });
    }
    lines
}

pub(crate) fn describe(change: &Change) -> String {
    match change.withheld {
        Some(reason) => format!("{change} ({reason})"),
        None if change.is_ignored => format!("{change} (ignored)"),
        None if is_repository(change) => format!("{change} (branches, tags or staged files)"),
        None => change.to_string(),
    }
}

/// The lines beneath a heading. `whole_list` says how to see those that do not fit.
pub(crate) fn table(heading: &str, changes: &[&Change], whole_list: &str) -> String {
    let mut texts: Vec<String> = lines(changes).into_iter().map(|line| line.text).collect();
    if texts.len() > MOST_LINES {
        let more = texts.len() - MOST_LINES;
        texts.truncate(MOST_LINES);
        texts.push(format!("and {more} more{whole_list}"));
    }
    format!("{heading}:\n  {}", texts.join("\n  "))
}

/// A branch or a tag, with the subjects of its new commits.
pub(crate) fn commits(changed: &RefChange) -> String {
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

pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
