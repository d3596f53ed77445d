//! Lays the changes of other work over a newer state of the same directory.
//!
//! Wherever the directory is no longer what the work started from, the work's own merge base comes
//! along. A later apply then merges the user's edit, or names the conflict, and never takes it for
//! something that the sandbox has reverted.

use std::io;
use std::path::PathBuf;

use cofferdam_layers::Node;
use cofferdam_runtime::{ApplyOptions, Changes, Error, Result, Withheld};

use super::{Collector, Detail, WriteMode};
use crate::changes::{ChangesHandle, Changeset, Difference, are_alike, edit};
use crate::git::change::DETACHED;
use crate::git::export::{Commits, is_unsound};
use crate::git::quarantine::{Quarantine, revisions};
use crate::git::standing::{Moves, STASH, Standing};
use crate::git::view::View;
use crate::state::{Origin, Part, Stacks, State, Trees};

impl Collector {
    /// Makes other work the sandbox's own. Returns the paths that could not be put back.
    pub async fn resume(&self, work: &Changes) -> Result<Vec<PathBuf>> {
        let store: &dyn std::any::Any = &**work.store();
        let handle = store.downcast_ref::<ChangesHandle>();
        let Some(changeset) = handle.map(|handle| handle.changeset.clone()) else {
            return Err(Error::invalid(
                "work",
                "it is not from a store or a sandbox of this process",
            ));
        };
        changeset.check_is_work()?;
        changeset.check_has(&ApplyOptions::new().include_ignored(true))?;
        if self.options.write_mode != WriteMode::Isolated {
            return Err(Error::invalid(
                "request",
                "only a copy-on-write workspace can resume work",
            ));
        }
        self.in_turn(move |collector, session, job| {
            let now = collector.capture(session, Detail::Content, job)?;
            let (wanted, left_out) = lay_over(&now, &changeset)
                .map_err(|error| Error::io("resume", "the work", error))?;
            collector.switch(session, (&now, &wanted), job).map(|()| left_out)
        })
        .await
    }
}

/// The state with the changes as its own, and the paths that could not be put back. Its stacks are
/// only trees.
pub(crate) fn lay_over(state: &State, changeset: &Changeset) -> io::Result<(State, Vec<PathBuf>)> {
    let origin = &*state.origin;
    let mut current = state.current.trees();
    let mut merge_base = state.merge_base.trees();
    let mut left_out = Vec::new();
    let mut taken = Vec::new();
    let mut inherited = Vec::new();
    for Difference { path, old, new, withheld, is_ignored } in &changeset.differences {
        let has_content = new.as_ref().and_then(Node::as_file).is_some_and(|file| file.is_kept());
        let on_host = merge_base[Part::Workspace].get(path);
        match withheld {
            // Sockets and pipes went with their processes. Nor is a mere mention of a repository any work.
            Some(Withheld::SpecialFile) => continue,
            Some(Withheld::Repository) if !has_content => continue,
            Some(Withheld::HiddenOnHost) => {}
            Some(Withheld::TooDeep | Withheld::TooLarge) => left_out.push(path.clone()),
            _ if origin.hides(path) => left_out.push(path.clone()),
            // An ignored file never conflicts, so its base need not be looked at.
            _ if *is_ignored => {}
            _ if are_alike(path, on_host, new.as_ref())? => continue,
            _ if are_alike(path, on_host, old.as_ref())? => {}
            _ => inherited.push((&**path, old.as_ref())),
        }
        if left_out.last() != Some(path) {
            taken.push((&**path, new.as_ref()));
        }
    }
    edit(&mut current[Part::Workspace], taken.into_iter());
    edit(&mut merge_base[Part::Workspace], inherited.into_iter());
    for commits in &changeset.repositories {
        match lay_commits(origin, commits, &mut current, &mut merge_base) {
            Err(error) if is_unsound(&error) => left_out.push(commits.change.dot_git()),
            other => other?,
        }
    }
    Ok((
        State {
            current: Stacks::unstacked(current),
            merge_base: Stacks::unstacked(merge_base),
            ..state.clone()
        },
        left_out,
    ))
}

fn lay_commits(
    origin: &Origin,
    commits: &Commits,
    current: &mut Trees,
    merge_base: &mut Trees,
) -> io::Result<()> {
    let change = &commits.change;
    let mut repositories = origin.repositories.iter();
    let repository = repositories.find(|found| found.work_tree == change.work_tree);
    let repository = repository.ok_or_else(|| io::Error::other("the repository is gone"))?;
    let current = &mut current[repository.part];
    let merge_base = &mut merge_base[repository.part];
    let quarantine =
        Quarantine::new(repository, &[merge_base], Some(&commits.quarantine.path("")))?;
    let of_sandbox = View::new(&quarantine, current)?;
    let of_merge_base = View::new(&quarantine, merge_base)?;
    let git = &of_merge_base.git;
    let host = Standing::read_merge_base(git)?;
    let starts = change.refs.iter().filter_map(|update| update.before.as_deref());
    let wanted = change.new_ids().chain(starts).chain(change.head_before.commit.as_deref());
    quarantine.verify(git, &revisions(git, wanted, host.tips().map(String::as_str))?)?;

    let mut moves = Moves::default();
    let mut base_moves = Moves::default();
    for update in change.refs.iter().rev().filter(|update| update.name != DETACHED) {
        let on_host = host.refs.get(&update.name);
        let has_it_all = match (&update.after, on_host) {
            (Some(after), _) if update.name == STASH => of_sandbox
                .git
                .text(&["update-ref", "--create-reflog", STASH, after])
                .map(|_| true)?,
            _ if on_host == update.before.as_ref() => false,
            (Some(after), Some(tip)) => git.is_ancestor(after, tip),
            // A branch that the user has moved is not deleted.
            (after, _) => after.is_none(),
        };
        if !has_it_all {
            moves.refs.insert(update.name.clone(), update.after.clone());
            base_moves.refs.insert(update.name.clone(), update.before.clone());
        }
    }
    let before = &change.head_before;
    let after = &change.head_after;
    let is_own_branch_moved = after.branch.as_ref().is_some_and(|it| moves.refs.contains_key(it));
    if is_own_branch_moved
        || before.branch != after.branch
        || (after.branch.is_none() && before != after)
    {
        moves.head = Some(after.clone());
        base_moves.head = Some(before.clone());
    }
    for update in &change.index {
        moves.index.push((update.path.clone(), update.after.clone()));
        base_moves.index.push((update.path.clone(), update.before.clone()));
    }
    for (path, file) in &commits.large_files {
        current.put(path, Some(Node::File(file.clone())));
    }
    let base_moves = base_moves.for_merge_base(&host.head);
    for (view, moves, holder) in
        [(&of_sandbox, &moves, current), (&of_merge_base, &base_moves, merge_base)]
    {
        quarantine.add_packs_to(holder)?;
        view.move_into(moves, holder)?;
    }
    Ok(())
}
