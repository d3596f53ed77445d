//! Brings a merge base up to the user's commits that a sandbox has taken in, as by a rebase on them.
//! Both sides then have those commits, so their files are nobody's change.

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{Directory, Draft, Node};

use super::commit::filtered_files;
use super::export::Export;
use super::history::entries_between;
use super::quarantine::Quarantine;
use super::standing::{Head, Moves, Staged, Standing};
use super::view::View;
use super::{Git, SYMLINK};
use crate::private::temporary_layers;
use crate::state::{Part, Trees};

/// Returns whether the merge base has moved. `view` is of that, and moves with it.
pub(super) fn catch_up(
    export: &Export<'_>,
    quarantine: &Quarantine,
    view: &View,
    before: &Standing,
    after: &Standing,
    merge_base: &mut Trees,
) -> io::Result<bool> {
    let git = &view.git;
    let Some(shared) = shared_head(export, git, &before.head, &after.head) else {
        return Ok(false);
    };
    let mut entries = entries_between(git, &before.head.commit, &shared.commit)?;
    entries.retain(|(path, _)| !export.is_concealed(path));

    let paths = entries.iter().map(|(path, _)| &**path).collect();
    let filtered = filtered_files(git, export.repository, export.current, &paths)?;
    let draft = temporary_layers().draft();
    let current = &export.current[Part::Workspace];
    let files = &mut merge_base[Part::Workspace];
    for (tracked, staged) in &entries {
        let path = export.repository.work_tree.join(tracked);
        let is_sparse = after.index.get(tracked).is_some_and(|it| it.flags.skip_worktree);
        match staged {
            None => remove(&path, files, current),
            Some(staged) if staged.is_submodule() || is_sparse => {}
            // The sandbox's own file has been through git's filters, as the user's has.
            Some(staged) if filtered.get(tracked) == Some(&staged.id) => {
                put(&path, current.get(&path).cloned(), files, current);
            }
            Some(staged) => {
                put(&path, Some(read(git, &path, staged, current, &draft)?), files, current)
            }
        }
    }

    let mut moves = Moves::default();
    for (path, staged) in entries {
        let flags = after.index.get(&path).map(|it| it.flags).unwrap_or_default();
        moves.index.push((path, staged.map(|staged| Staged { flags, ..staged })));
    }
    if let Some((branch, commit)) = shared.branch.as_ref().zip(shared.commit.as_ref())
        && !before.refs.get(branch).is_some_and(|tip| git.is_ancestor(commit, tip))
    {
        moves.refs.insert(branch.clone(), Some(commit.clone()));
    }
    moves.head = Some(shared);
    let holder = &mut merge_base[export.repository.part];
    quarantine.add_packs_to(holder)?;
    view.move_into(&moves.for_merge_base(&before.head), holder)?;
    Ok(true)
}

/// The newest commit that the user's checkout and the sandbox's both have, if the merge base has not.
fn shared_head(export: &Export<'_>, git: &Git, before: &Head, after: &Head) -> Option<Head> {
    let own = after.commit.as_ref().filter(|_| after.commit != before.commit)?;
    // A repository that the user's git cannot read has nothing in common with the sandbox's.
    let host = Head::read(&export.origin.host_git(export.repository)?).ok()?;
    // A look at some other branch says nothing of the branch that the work is for.
    if host.branch != before.branch && host.branch != after.branch {
        return None;
    }
    let shared = git.optional_text(&["merge-base", own, host.commit.as_ref()?]).ok()??;
    let is_known = before.commit.as_ref().is_some_and(|known| git.is_ancestor(&shared, known));
    (!is_known).then_some(Head { branch: host.branch, commit: Some(shared) })
}

/// The directories above it get the modes that the sandbox has, which git does not keep.
fn put(path: &Path, node: Option<Node>, files: &mut Directory, current: &Directory) {
    let above: Vec<&Path> = path.ancestors().skip(1).collect();
    for directory in above.into_iter().rev() {
        if files.directory(directory).is_none() && current.directory(directory).is_some() {
            files.put(directory, current.get(directory).cloned());
        }
    }
    files.graft(path, node);
}

/// git removes a directory with its last file.
fn remove(path: &Path, files: &mut Directory, current: &Directory) {
    if files.directory(path).is_none() {
        files.graft(path, None);
    }
    let mut directory = parent_of(path);
    while files.directory(directory).is_some_and(Directory::is_empty)
        && current.directory(directory).is_none()
    {
        files.graft(directory, None);
        directory = parent_of(directory);
    }
}

fn read(
    git: &Git,
    path: &Path,
    staged: &Staged,
    current: &Directory,
    draft: &Draft,
) -> io::Result<Node> {
    git.stream(&["cat-file", "blob", &staged.id], io::empty(), |blob| {
        if staged.mode == SYMLINK {
            let mut target = Vec::new();
            blob.take(cofferdam_layers::paths::MAX_PATH as u64).read_to_end(&mut target)?;
            return Ok(Node::Symlink(PathBuf::from(std::ffi::OsStr::from_bytes(&target))));
        }
        // git keeps only the executable bit.
        let is_executable = staged.mode & 0o100 != 0;
        let own = current.file(path).map(|file| file.mode);
        let own = own.filter(|mode| (mode & 0o100 != 0) == is_executable);
        draft.add(path, own.unwrap_or(staged.mode), blob).map(Node::File)
    })
}
