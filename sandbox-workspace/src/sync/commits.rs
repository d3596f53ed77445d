//! Brings the user's commits into a sandbox's repositories. `.git` is never merged as files: objects are
//! added, and a ref moves only if the sandbox has left it alone.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use cofferdam_runtime::text::{command_line, printable};
use cofferdam_runtime::{Error, Result};

use super::Plan;
use crate::git::export::{is_unsound, stands_alike};
use crate::git::quarantine::Quarantine;
use crate::git::repository::Repository;
use crate::git::standing::{Moves, Standing};
use crate::git::view::View;
use crate::git::{self, paths_between};

/// Where a branch arrives that the sandbox has moved too.
const HOST_REMOTE: &str = "refs/remotes/host/";

/// Where one repository stands on each side.
struct Sides {
    host: Standing,
    base: Standing,
    own: Standing,
}

/// What a sync does to one repository.
#[derive(Default)]
struct Outcome {
    own: Moves,
    base: Moves,
    /// The branches that have moved, and those that have arrived beside the sandbox's own.
    moved: Vec<String>,
    beside: Vec<String>,
    conflicts: Vec<PathBuf>,
}

impl Plan<'_> {
    /// Returns the work trees in which the sandbox's checkout does not follow the user's commits.
    pub(super) fn add_commits(&mut self, budget: u64) -> Result<BTreeSet<PathBuf>> {
        let mut held_back = BTreeSet::new();
        let is_on_both_sides = |found: &&Repository| self.host_origin.repositories.contains(found);
        let repositories: Vec<_> =
            self.origin.repositories.iter().filter(is_on_both_sides).collect();
        for repository in repositories.into_iter().filter(|_| git::is_installed()) {
            let dot_git = repository.work_tree.join(".git");
            for (who, trees) in [("you are", self.host), ("the sandbox is", &self.sandbox)] {
                if let Some(operation) = repository.unfinished(&trees[repository.part]) {
                    let reason = format!(
                        "nothing was synced, because {who} in the middle of a {operation}; finish or abort that first"
                    );
                    return Err(Error::Unfinished(reason));
                }
            }
            match self.add_repository(repository, budget) {
                Ok(true) => {}
                Ok(false) => _ = held_back.insert(repository.work_tree.clone()),
                Err(error) if is_unsound(&error) => {
                    let note = format!("no commits are brought to {}: {error}", dot_git.display());
                    self.report.notes.push(printable(note));
                }
                Err(error) => return Err(Error::io("bring the commits to", dot_git, error)),
            }
        }
        Ok(held_back)
    }

    /// Returns whether the sandbox's checkout now has the files of all of the user's commits.
    fn add_repository(&mut self, repository: &Repository, budget: u64) -> io::Result<bool> {
        let part = repository.part;
        let host = &self.host[part];
        let base = &mut self.merge_base[part];
        let own = &mut self.sandbox[part];
        if stands_alike(repository, base, host)? {
            return Ok(true);
        }
        // The user's side is read where no object of the sandbox's can stand in for a real one.
        let trusted = Quarantine::new(repository, &[base, host], None)?;
        let of_host = View::new(&trusted, host)?;
        let of_base = View::new(&trusted, base)?;
        let quarantine = Quarantine::new(repository, &[base, host], None)?;
        let of_own = View::new(&quarantine, own)?;
        quarantine.admit(&of_own.git, own, base, budget)?;
        let sides = Sides {
            host: Standing::read(&of_host.git)?,
            base: Standing::read_merge_base(&of_base.git)?,
            own: Standing::read(&of_own.git)?,
        };
        let committed =
            paths_between(&of_host.git, &sides.base.head.commit, &sides.host.head.commit)?;
        let follows = sides.can_follow();
        let outcome = sides.merge(follows, &committed);
        if !outcome.own.is_empty() || !outcome.base.is_empty() {
            let base_moves = outcome.base.clone().for_merge_base(&sides.base.head);
            for (view, moves, holder) in
                [(&of_own, &outcome.own, own), (&of_base, &base_moves, base)]
            {
                repository.copy_objects(host, holder);
                view.move_into(moves, holder)?;
            }
        }

        let place = match repository.work_tree.file_name() {
            Some(_) => format!("in {}, ", printable(&repository.work_tree)),
            None => String::new(),
        };
        self.report
            .branches
            .extend(outcome.moved.iter().map(|branch| format!("{place}{}", printable(branch))));
        for branch in &outcome.beside {
            let rebase = command_line(["git", "rebase", &format!("host/{branch}")]);
            let branch = printable(branch);
            self.report.notes.push(format!(
                "{place}both sides have moved {branch}, so yours has arrived as host/{branch}; inside, \"{rebase}\" takes it in"
            ));
        }
        if !follows && outcome.beside.is_empty() && !outcome.own.is_empty() && !committed.is_empty()
        {
            let note = "the sandbox has a checkout of its own, so the files of your commits were not written";
            self.report.notes.push(format!("{place}{note}"));
        }
        self.conflicts.extend(outcome.conflicts.iter().map(|path| repository.work_tree.join(path)));
        Ok(follows || committed.is_empty())
    }
}

impl Sides {
    /// Whether the sandbox's checkout can be where the user's is, at no cost to a commit of its own.
    fn can_follow(&self) -> bool {
        let Self { host, base, own } = self;
        let is_left_alone = |branch: &String| {
            [base.refs.get(branch), host.refs.get(branch)].contains(&own.refs.get(branch))
        };
        own.head == host.head
            || (own.head == base.head && host.head.branch.iter().all(is_left_alone))
    }

    fn merge(&self, follows: bool, committed: &BTreeSet<PathBuf>) -> Outcome {
        let Self { host, base, own } = self;
        let mut outcome = Outcome::default();
        let is_carried = |name: &String| {
            !name.starts_with(HOST_REMOTE)
                && (name.starts_with("refs/remotes/")
                    || !host.other_refs.contains_key(name) && !base.other_refs.contains_key(name))
        };
        let [host_refs, base_refs, own_refs] = [host, base, own]
            .map(|side| side.refs.iter().chain(&side.other_refs).collect::<BTreeMap<_, _>>());
        let names: BTreeSet<&String> = host_refs.keys().chain(base_refs.keys()).copied().collect();
        for name in names.into_iter().filter(|name| is_carried(name)) {
            let [theirs, common, ours] =
                [&host_refs, &base_refs, &own_refs].map(|refs| refs.get(name).copied());
            let branch = name.strip_prefix("refs/heads/");
            let is_pinned = !follows && own.head.branch.as_ref() == Some(name);
            if theirs == common {
                continue;
            } else if theirs == ours {
                outcome.base.refs.insert(name.clone(), theirs.cloned());
            } else if ours == common && !is_pinned {
                outcome.move_ref(name, theirs);
                outcome
                    .moved
                    .extend(branch.filter(|it| !it.starts_with("cofferdam/")).map(str::to_owned));
            } else if let Some(branch) = branch.filter(|_| theirs.is_some()) {
                let beside = format!("{HOST_REMOTE}{branch}");
                if own_refs.get(&beside).copied() != theirs {
                    outcome.move_ref(&beside, theirs);
                    outcome.beside.push(branch.into());
                }
            }
        }
        if follows {
            outcome.own.head = (own.head != host.head).then(|| host.head.clone());
            outcome.base.head = (base.head != host.head).then(|| host.head.clone());
            self.merge_index(&mut outcome, committed);
        }
        outcome
    }

    fn merge_index(&self, outcome: &mut Outcome, committed: &BTreeSet<PathBuf>) {
        let Self { host, base, own } = self;
        for path in base.index.changed_in(&host.index) {
            let [theirs, common, ours] = [host, base, own].map(|side| side.index.get(path));
            outcome.base.index.push((path.into(), theirs.cloned()));
            if ours == common && !own.index.is_unmerged(path) {
                outcome.own.index.push((path.into(), theirs.cloned()));
            } else if ours != theirs && committed.contains(path) && own.head != host.head {
                // The sandbox's next commit would take the user's back.
                outcome.conflicts.push(path.into());
            }
        }
    }
}

impl Outcome {
    fn move_ref(&mut self, name: &str, id: Option<&String>) {
        self.own.refs.insert(name.into(), id.cloned());
        self.base.refs.insert(name.into(), id.cloned());
    }
}
