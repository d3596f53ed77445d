//! Tells whether the user's directory has anything that a sync would bring, and copies nothing.

use std::io;

use cofferdam_layers::{Node, Unequal};

use super::{is_in_git_directory, versions};
use crate::blocking::Job;
use crate::changes::digest_of;
use crate::changes::ignored::IgnoreRules;
use crate::git::quarantine::Quarantine;
use crate::git::repository::Repository;
use crate::git::standing::Standing;
use crate::git::view::View;
use crate::state::{Origin, Part, State, Trees};
use crate::{HostWorkspace, git};

/// Whether two scans differ in more than git's objects and the times of directories.
pub(super) fn differs(origin: &Origin, before: &Trees, now: &Trees) -> bool {
    Part::ALL.into_iter().any(|part| {
        let is_news = |found: &Unequal<'_>| {
            let is_in_git = part == Part::LinkedGit || is_in_git_directory(origin, &found.path);
            let is_state = || {
                origin
                    .repositories
                    .iter()
                    .any(|it| it.part == part && it.is_state_file(&found.path))
            };
            !is_same_directory(found) && (!is_in_git || is_state())
        };
        before[part].compare(&now[part]).iter().any(is_news)
    })
}

fn is_same_directory(found: &Unequal<'_>) -> bool {
    matches!((found.old, found.new), (Some(Node::Directory(_)), Some(Node::Directory(_))))
}

pub(crate) fn has_moved_on(scanned: &mut HostWorkspace, state: &State) -> io::Result<bool> {
    let origin = &*state.origin;
    let seen = versions(scanned);
    let merge_base = state.merge_base.trees();
    let mut rules = IgnoreRules::new(origin, &merge_base);
    for found in merge_base[Part::Workspace].compare(&seen[Part::Workspace]) {
        let is_directory =
            found.new.or(found.old).is_some_and(|node| node.as_directory().is_some());
        let is_passed_over = is_same_directory(&found)
            || is_in_git_directory(origin, &found.path)
            || rules.is_ignored(&found.path, is_directory);
        if !is_passed_over && !has_same_content(scanned, &found)? {
            return Ok(true);
        }
    }
    for repository in origin.repositories.iter().filter(|_| git::is_installed()) {
        let [frozen, now] =
            [state.base[repository.part].tree(), &seen[repository.part]].map(|tree| {
                let mut files = repository.state_files(tree);
                files.retain(|(path, _)| *path != repository.index_path());
                files
            });
        let is_untouched = frozen.len() == now.len()
            && frozen
                .iter()
                .zip(&now)
                .all(|(frozen, now)| frozen.0 == now.0 && frozen.1.is_same_version(now.1));
        // A repository that git cannot read has nothing to bring.
        if !is_untouched && has_new_commits(origin, repository, &merge_base).unwrap_or(false) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn has_same_content(
    scanned: &HostWorkspace,
    Unequal { path, old, new }: &Unequal<'_>,
) -> io::Result<bool> {
    let (Some(Node::File(old)), Some(Node::File(new))) = (old, new) else { return Ok(false) };
    if (old.size, old.mode) != (new.size, new.mode) || !old.is_kept() {
        return Ok(false);
    }
    // A file that the user has removed since the scan is news too.
    let Ok(file) = scanned.directory.open_file(path) else { return Ok(false) };
    Ok(digest_of(file, &Job::default())? == digest_of(old.open(path)?, &Job::default())?)
}

fn has_new_commits(
    origin: &Origin,
    repository: &Repository,
    merge_base: &Trees,
) -> io::Result<bool> {
    let host = Standing::read(&origin.host_git(repository).ok_or(io::ErrorKind::NotFound)?)?;
    let holder = &merge_base[repository.part];
    let quarantine = Quarantine::new(repository, &[holder], None)?;
    let known = Standing::read_merge_base(&View::new(&quarantine, holder)?.git)?;
    let is_new = |(name, id): (&String, &String)| {
        !name.contains("/cofferdam/") && known.refs.get(name) != Some(id)
    };
    Ok(host.head != known.head || host.refs.iter().any(is_new))
}
