//! Puts saved commits, refs and staged entries back into a sandbox's repository.
//!
//! The host's git makes the changes in a private copy of the refs and the index, and the files that
//! come of that are sent in. So the sandbox needs no git, and the user's repository is not touched.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Result};

use super::without_content;
use crate::base::Bases;
use crate::blocking::Job;
use crate::changes::Collector;
use crate::changes::changeset::Changeset;
use crate::entry::join;
use crate::format::StoredPath;
use crate::git::quarantine::Quarantine;
use crate::git::repository::{RefFiles, Repository};
use crate::git::state::{DETACHED, RepositoryChange, STASH, State};
use crate::git::{self, Git};
use crate::{Entry, EntryKind, HostWorkspace, LINKED_GIT, Outgoing, Timestamp};

const VIEW: &str = "resumed";

/// Returns false if the workspace no longer has the repository, or that has lost what the commits need.
pub(super) fn resume(
    collector: &Collector,
    changeset: &Changeset,
    change: &RepositoryChange,
    job: &Job,
) -> Result<bool> {
    let options = &collector.options;
    let Some(workspace) = options.workspace.as_deref().filter(|_| git::is_installed()) else {
        return Ok(false);
    };
    let mut repositories = workspace.repositories.iter();
    let Some(repository) = repositories.find(|found| found.work_tree == change.work_tree) else {
        return Ok(false);
    };
    let failed = |error| Error::io("resume the commits in", change.dot_git(), error);
    let holder = workspace.holder_of(repository);
    let host_common = join(holder.root(), &repository.common);
    let quarantine =
        Quarantine::new(&options.temporary_directory, repository, &host_common).map_err(failed)?;
    let at_start = files_at_start(collector, workspace, repository, job);
    let git = quarantine
        .view(VIEW, &repository.with_shared_indexes(holder, &at_start))
        .map_err(failed)?;
    let has_user_moved = match replay(&git, changeset, change) {
        Ok(has_user_moved) => has_user_moved,
        // git has refused, and not the operating system.
        Err(error) if error.raw_os_error().is_none() => return Ok(false),
        Err(error) => return Err(failed(error)),
    };
    if has_user_moved || change.is_contested {
        collector.originals.contest([repository.contest_mark()].iter()).map_err(failed)?;
    }

    let sent = files_to_send(&quarantine, repository, &at_start).map_err(failed)?;
    let mut entries =
        sent.iter().flat_map(|(path, source)| match outgoing(path, source.as_deref()) {
            Ok(entries) => entries.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(failed(error))],
        });
    let root = if repository.is_linked { Path::new(LINKED_GIT) } else { &options.path };
    options.files.unpack(&join(root, &repository.common), &mut entries, job)?;
    Ok(true)
}

/// The refs and the index, as the sandbox sees them.
fn files_at_start(
    collector: &Collector,
    workspace: &HostWorkspace,
    repository: &Repository,
    job: &Job,
) -> RefFiles {
    let marked =
        workspace.holder_of(repository).edits().get(&repository.index_path()).cloned().flatten();
    let index =
        marked.or_else(|| Bases::new(workspace, &collector.originals, job).start_index(repository));
    let mut files = repository.ref_files.clone();
    files.extend(index.map(|content| (StoredPath(repository.own.join("index")), content)));
    files
}

/// Returns whether the user has moved one of the same refs, so that an apply must not move it.
fn replay(git: &Git, changeset: &Changeset, change: &RepositoryChange) -> io::Result<bool> {
    if let Some(pack) = change.pack {
        git.bytes(&["index-pack", "--stdin"], changeset.content.reader(Path::new(""), pack)?)?;
    }
    let host = State::read(git)?;
    let mut has_user_moved = false;
    for update in change.refs.iter().filter(|update| update.name != DETACHED) {
        let on_host = host.refs.get(&update.name);
        if on_host != update.before.as_ref() {
            let has_it_all = match (&update.after, on_host) {
                (Some(after), Some(tip)) => {
                    git.optional_text(&["merge-base", "--is-ancestor", after, tip])?.is_some()
                }
                // A branch that the user has moved is not deleted.
                (after, _) => after.is_none(),
            };
            if has_it_all {
                continue;
            }
            has_user_moved = true;
        }
        match &update.after {
            Some(id) => {
                git.text(&["update-ref", "--no-deref", "--create-reflog", &update.name, id])?
            }
            None => git.text(&["update-ref", "--no-deref", "-d", &update.name])?,
        };
    }

    let before = &change.head_before;
    let after = &change.head_after;
    if before.branch != after.branch || (after.branch.is_none() && before != after) {
        has_user_moved |= host.head != *before && host.head != *after;
        match (&after.branch, &after.commit) {
            (Some(branch), _) => git.text(&["symbolic-ref", "HEAD", branch])?,
            (None, Some(id)) => git.text(&["update-ref", "--no-deref", "HEAD", id])?,
            (None, None) => String::new(),
        };
    }

    let no_object = "0".repeat(if change.is_sha256 { 64 } else { 40 });
    let mut lines = Vec::new();
    for update in &change.index {
        let (mode, id) = update.after.as_ref().map_or((0, &no_object), |it| (it.mode, &it.id));
        lines.extend(format!("{mode:o} {id}\t").as_bytes());
        lines.extend(update.path.as_os_str().as_bytes());
        lines.push(0);
    }
    git.bytes(&["update-index", "--replace", "-z", "--index-info"], &lines[..])?;
    Ok(has_user_moved)
}

/// By path in the common directory, the host file or directory to send, or `None` for a removal.
fn files_to_send(
    quarantine: &Quarantine<'_>,
    repository: &Repository,
    at_start: &RefFiles,
) -> io::Result<BTreeMap<PathBuf, Option<PathBuf>>> {
    let view = quarantine.path(VIEW);
    let mut files = Vec::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(view.join(&directory))? {
            let entry = entry?;
            let path = directory.join(entry.file_name());
            // `git stash list` reads the stash's log. The other logs are the host's, and stay.
            let is_wanted = repository.is_ref_file(&path)
                || path == repository.own.join("index")
                || path == Path::new("logs").join(STASH);
            if entry.file_type()?.is_dir() {
                pending.push(path);
            } else if is_wanted
                && at_start.get(&StoredPath(path.clone())) != Some(&fs::read(entry.path())?)
            {
                files.push((path, entry.path()));
            }
        }
    }
    for pack in fs::read_dir(quarantine.path("objects/pack"))? {
        let pack = pack?;
        files.push((Path::new("objects/pack").join(pack.file_name()), pack.path()));
    }

    let gone = at_start.keys().filter(|path| !view.join(&path.0).exists());
    let mut sent: BTreeMap<_, _> = gone.map(|path| (path.0.clone(), None)).collect();
    let parents = sent.keys().chain(files.iter().map(|(path, _)| path));
    let parents: Vec<PathBuf> =
        parents.flat_map(|path| path.ancestors().skip(1)).map(Into::into).collect();
    for parent in parents.into_iter().filter(|parent| !parent.as_os_str().is_empty()) {
        sent.insert(parent, Some(view.clone()));
    }
    sent.extend(files.into_iter().map(|(path, source)| (path, Some(source))));
    Ok(sent)
}

fn outgoing(path: &Path, source: Option<&Path>) -> io::Result<Vec<Outgoing<'static>>> {
    let removal = without_content(path, EntryKind::Removed, 0);
    let Some(source) = source else { return Ok(vec![removal]) };
    if source.is_dir() {
        return Ok(vec![without_content(path, EntryKind::WholeDirectory, 0o755)]);
    }
    let file = File::open(source)?;
    let size = file.metadata()?.len();
    let entry = Entry {
        path: path.into(),
        kind: EntryKind::File,
        mode: 0o644,
        size,
        time: Timestamp::now(),
    };
    let content: Box<dyn Read> = Box::new(file);
    Ok(vec![removal, (entry, content)])
}
