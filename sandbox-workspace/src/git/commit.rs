//! Makes a commit of files that a sandbox has not committed.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_layers::{Node, RegularFile};

use super::export::Commits;
use super::repository::Repository;
use super::staged::Index;
use super::standing::{Staged, update_index};
use super::view::View;
use super::{EXECUTABLE, Git, REGULAR, SYMLINK, index};
use crate::state::{Part, Trees};

const MESSAGE: &str = "Uncommitted work from a sandbox";

/// Of these paths in the work tree, each file that is as the sandbox's git last saw it, and that git has
/// staged through a filter, with its id. Any other file's own bytes say what it is.
pub(super) fn filtered_files(
    git: &Git,
    repository: &Repository,
    current: &Trees,
    paths: &HashSet<&Path>,
) -> io::Result<HashMap<PathBuf, String>> {
    let path = repository.index_path();
    let is_readable = |file: &&RegularFile| file.is_kept() && file.size <= index::LARGEST;
    let Some(index_file) = current[repository.part].file(&path).filter(is_readable) else {
        return Ok(HashMap::new());
    };
    let mut clean = Vec::new();
    index::entries(&index_file.read(&path)?, |entry| {
        let file = || current[Part::Workspace].file(&repository.work_tree.join(entry.path));
        let file = paths.contains(entry.path).then(file).flatten();
        if let Some(file) = file.filter(|file| entry.summary().matches(file, index_file.modified)) {
            clean.push((entry.path.to_owned(), entry.object_id(), file.size));
        }
    });
    let ids = clean.iter().map(|(_, id, _)| id);
    let sizes = git.answers(&["cat-file", "--batch-check=%(objectsize)"], ids)?;
    let is_filtered = |size: u64, staged: &str| staged.parse().is_ok_and(|it: u64| it != size);
    let filtered = clean.into_iter().zip(sizes).filter(|((.., size), it)| is_filtered(*size, it));
    Ok(filtered.map(|((path, id, _), _)| (path, id)).collect())
}

/// Commits what the sandbox has at these paths of the workspace, on top of its `HEAD`. Returns that
/// commit, or `HEAD`'s own if it has all of it. The same work always gives the same commit.
pub(crate) fn commit_files(
    commits: &Commits,
    current: &Trees,
    paths: &BTreeSet<PathBuf>,
) -> io::Result<Option<String>> {
    let repository = &commits.quarantine.repository;
    let head = &commits.change.head_after.commit;
    let git = View::new(&commits.quarantine, &current[repository.part])?.git;
    let staged = Index::read(&git)?;
    let tracked = paths.iter().filter_map(|path| path.strip_prefix(&repository.work_tree).ok());
    let filtered = filtered_files(&git, repository, current, &tracked.collect())?;

    let mut entries = Vec::new();
    let mut unhashed = Vec::new();
    for path in paths {
        let Ok(tracked) = path.strip_prefix(&repository.work_tree) else { continue };
        let staged = staged.get(tracked);
        let as_staged = staged.map(|it| Staged::new(it.mode, &it.id));
        let stand_in = git.work_tree().join(unhashed.len().to_string());
        match current[Part::Workspace].get(path) {
            Some(Node::File(_)) if filtered.contains_key(tracked) => {
                entries.push((tracked.into(), as_staged))
            }
            Some(Node::File(file)) => {
                io::copy(&mut file.open(path)?, &mut fs::File::create(stand_in)?)?;
                unhashed.push((tracked, if file.mode & 0o100 == 0 { REGULAR } else { EXECUTABLE }));
            }
            Some(Node::Symlink(target)) => {
                fs::write(stand_in, target.as_os_str().as_bytes())?;
                unhashed.push((tracked, SYMLINK));
            }
            _ => {
                let has_no_file =
                    staged.is_some_and(|it| it.is_submodule() || it.flags.skip_worktree);
                entries.push((tracked.into(), as_staged.filter(|_| has_no_file)));
            }
        }
    }
    let arguments = ["hash-object", "-w", "--no-filters", "--stdin-paths"];
    let ids = git.answers(&arguments, 0..unhashed.len())?;
    for ((path, mode), id) in unhashed.into_iter().zip(ids) {
        entries.push((path.into(), Some(Staged::new(mode, id))));
    }

    let own_index = git.directory().join("own-index");
    let mut git = git.with("GIT_INDEX_FILE", own_index);
    let parent = head.as_deref().unwrap_or(git.empty_tree());
    git.text(&["read-tree", parent])?;
    update_index(&git, &entries)?;
    let tree = git.text(&["write-tree"])?;
    if tree == git.text(&["rev-parse", &format!("{parent}^{{tree}}")])? {
        return Ok(head.clone());
    }
    let files = paths.iter().filter_map(|path| current[Part::Workspace].file(path));
    let written = files.map(|file| file.modified.seconds).max().unwrap_or_default();
    let date = format!("@{} +0000", written.clamp(0, i64::from(u32::MAX)));
    for (name, email, time) in [
        ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE"),
        ("GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL", "GIT_COMMITTER_DATE"),
    ] {
        git = git.with(name, "cofferdam sandbox").with(email, "sandbox@cofferdam.invalid");
        git = git.with(time, &date);
    }
    let mut arguments = vec!["commit-tree", "-m", MESSAGE, &tree];
    arguments.extend(head.iter().flat_map(|head| ["-p", head]));
    git.text(&arguments).map(Some)
}
