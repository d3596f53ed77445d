//! The new commits behind each ref, and the paths that they touch. git is asked once for all refs, so
//! that the cost grows only as fast as the history.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_layers::format::StoredPath;

use super::Git;
use super::change::{DETACHED, RefUpdate, RepositoryChange};
use super::standing::Staged;

const LONGEST_SUBJECT: usize = 200;
/// This many branches list all of their new commits. Later refs list those that no earlier one has.
const MOST_LISTED_IN_FULL: usize = 32;

#[derive(Default)]
struct NewCommit {
    id: String,
    subject: String,
    parents: Vec<String>,
    paths: Vec<PathBuf>,
    /// Whether it, or a new commit before it, touches a hidden file.
    touches_hidden: bool,
}

struct History {
    /// Children come before their parents.
    commits: Vec<NewCommit>,
    positions: HashMap<String, usize>,
}

/// Adds each ref's new commits, and the paths that it touches.
pub(super) fn describe(
    git: &Git,
    change: &mut RepositoryChange,
    revisions: &str,
    is_concealed: &dyn Fn(&Path) -> bool,
) -> io::Result<()> {
    let history = History::read(git, revisions, is_concealed)?;
    let mut head_paths = BTreeSet::new();
    if change.head_before.commit != change.head_after.commit {
        head_paths = paths_between(git, &change.head_before.commit, &change.head_after.commit)?;
    }
    let in_workspace = |path: &PathBuf| StoredPath(change.work_tree.join(path));
    change.is_head_withheld = head_paths.iter().any(|path| is_concealed(path));
    change.head_paths = head_paths.iter().map(in_workspace).collect();

    let is_head = |update: &RefUpdate| {
        update.name == DETACHED || Some(&update.name) == change.head_after.branch.as_ref()
    };
    let is_notes = |update: &RefUpdate| update.name.starts_with("refs/notes/");
    let is_tag = |update: &RefUpdate| update.name.starts_with("refs/tags/");
    let mut updates: Vec<&mut RefUpdate> =
        change.refs.iter_mut().filter(|it| it.after.is_some()).collect();
    updates.sort_by_key(|update| (!is_head(update), is_notes(update), is_tag(update)));
    // This suffix leads through any tags to a commit.
    let tips = updates.iter().flat_map(|update| &update.after).map(|id| format!("{id}^{{}}"));
    let tips = git.answers(&["cat-file", "--batch-check=%(objectname)"], tips)?;
    let mut listed = HashSet::new();
    for (number, (update, tip)) in updates.into_iter().zip(tips).enumerate() {
        let tip = history.positions.get(&tip).copied();
        let commits = if number < MOST_LISTED_IN_FULL && !is_tag(update) {
            history.reachable(tip, &mut HashSet::new())
        } else {
            history.reachable(tip, &mut listed)
        };
        listed.extend(commits.iter().map(|commit| history.positions[&commit.id]));
        update.commits = commits.iter().map(|it| (it.id.clone(), it.subject.clone())).collect();
        let mut paths: BTreeSet<PathBuf> = commits.iter().flat_map(|it| it.paths.clone()).collect();
        if update.before.is_some() && update.name.starts_with("refs/heads/") {
            paths.extend(paths_between(git, &update.before, &update.after)?);
        }
        update.touches_hidden = tip.is_some_and(|tip| history.commits[tip].touches_hidden)
            || paths.iter().any(|path| is_concealed(path));
        if is_head(update) {
            paths.extend(head_paths.iter().cloned());
        }
        // The files of notes are named after commits, and are never checked out.
        if !is_notes(update) {
            update.paths = paths.iter().map(in_workspace).collect();
        }
    }
    Ok(())
}

/// The commits of these revisions, each as a short id and a subject, and all paths that they touch.
pub(super) fn summary(git: &Git, revisions: &str) -> io::Result<(Vec<String>, BTreeSet<PathBuf>)> {
    let commits = History::read(git, revisions, &|_| false)?.commits;
    let lines = commits.iter().map(|it| format!("{:.8} {}", it.id, it.subject)).collect();
    Ok((lines, commits.into_iter().flat_map(|commit| commit.paths).collect()))
}

impl History {
    fn read(git: &Git, revisions: &str, is_concealed: &dyn Fn(&Path) -> bool) -> io::Result<Self> {
        let arguments = ["log", "--stdin", "-z", "--topo-order", "--format=%H %P%n%s"];
        let has_tips = revisions.lines().any(|line| !line.starts_with('^'));
        let log = if has_tips { git.bytes(&arguments, revisions.as_bytes())? } else { Vec::new() };
        let mut history = Self { commits: Vec::new(), positions: HashMap::new() };
        for (ids, subject) in
            String::from_utf8_lossy(&log).split('\0').filter_map(|it| it.split_once('\n'))
        {
            let mut ids = ids.split_whitespace().map(str::to_owned);
            let id = ids.next().unwrap_or_default();
            let subject = subject.chars().take(LONGEST_SUBJECT).collect();
            history.positions.insert(id.clone(), history.commits.len());
            history.commits.push(NewCommit {
                id,
                subject,
                parents: ids.collect(),
                ..NewCommit::default()
            });
        }
        history.add_paths(git)?;
        for position in (0..history.commits.len()).rev() {
            let commit = &history.commits[position];
            let touches_hidden = commit.paths.iter().any(|path| is_concealed(path))
                || history
                    .parents_of(position)
                    .any(|parent| history.commits[parent].touches_hidden);
            history.commits[position].touches_hidden = touches_hidden;
        }
        Ok(history)
    }

    fn add_paths(&mut self, git: &Git) -> io::Result<()> {
        let ids: String = self.commits.iter().map(|commit| format!("{}\n", commit.id)).collect();
        let arguments =
            ["diff-tree", "--stdin", "-r", "-z", "-c", "--root", "--raw", "--no-renames"];
        let listing = git.bytes(&arguments, ids.as_bytes())?;
        // Each field is an id, or a description that starts with a colon and is followed by a path.
        let mut fields = listing.split(|&byte| byte == 0);
        let mut position = None;
        while let Some(field) = fields.next() {
            if !field.starts_with(b":") {
                position = self.positions.get(String::from_utf8_lossy(field).trim()).copied();
                continue;
            }
            let Some((position, path)) = position.zip(fields.next()) else {
                return Err(io::Error::other("git lists its commits in an unknown form"));
            };
            self.commits[position].paths.push(OsStr::from_bytes(path).into());
        }
        Ok(())
    }

    fn parents_of(&self, position: usize) -> impl Iterator<Item = usize> {
        self.commits[position].parents.iter().filter_map(|id| self.positions.get(id).copied())
    }

    /// The new commits behind a tip that are not among those seen, the newest first.
    fn reachable(&self, tip: Option<usize>, seen: &mut HashSet<usize>) -> Vec<&NewCommit> {
        let mut found = BTreeSet::new();
        let mut pending = Vec::from_iter(tip);
        while let Some(position) = pending.pop() {
            if seen.insert(position) {
                found.insert(position);
                pending.extend(self.parents_of(position));
            }
        }
        found.into_iter().map(|position| &self.commits[position]).collect()
    }
}

/// Each path at which two commits differ, with what the second has there. A branch with no commit yet
/// counts as empty.
pub(super) fn entries_between(
    git: &Git,
    before: &Option<String>,
    after: &Option<String>,
) -> io::Result<Vec<(PathBuf, Option<Staged>)>> {
    let [before, after] = [before, after].map(|id| id.as_deref().unwrap_or(git.empty_tree()));
    let arguments = ["diff-tree", "-r", "-z", "--raw", "--no-renames", before, after];
    let listing = git.bytes(&arguments, io::empty())?;
    let mut fields = listing.split(|&byte| byte == 0);
    let mut entries = Vec::new();
    while let Some((description, path)) = fields.next().zip(fields.next()) {
        let description = String::from_utf8_lossy(description);
        let [_, mode, _, id, _] = description.split(' ').collect::<Vec<_>>()[..] else {
            return Err(io::Error::other("git lists a commit's files in an unknown form"));
        };
        let mode = u32::from_str_radix(mode, 8).map_err(io::Error::other)?;
        entries.push((OsStr::from_bytes(path).into(), (mode != 0).then(|| Staged::new(mode, id))));
    }
    Ok(entries)
}

pub(crate) fn paths_between(
    git: &Git,
    before: &Option<String>,
    after: &Option<String>,
) -> io::Result<BTreeSet<PathBuf>> {
    Ok(entries_between(git, before, after)?.into_iter().map(|(path, _)| path).collect())
}
