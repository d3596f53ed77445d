//! Brings a sandbox's commits into the user's repository, and never costs the user a commit.
//!
//! A ref moves only from where the sandbox found it. The checked-out branch moves only together with
//! all of its files. A tip that cannot take its own name gets `cofferdam/ID/NAME`.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;

use cofferdam_core::text::printable;

use super::state::{DETACHED, IndexUpdate, RefUpdate, RepositoryChange, STASH, State};
use super::target::TargetRepository;
use crate::HostDir;

/// How many names are tried for one tip, when earlier tips have the first ones.
const MOST_SIDE_NAMES: u32 = 1000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Apply,
    /// The change is a reversed one. What cannot move back stays, and gets no other name.
    Undo,
}

pub(crate) struct Import<'a> {
    change: &'a RepositoryChange,
    repository: TargetRepository,
    /// Names the side branches.
    work_id: &'a str,
    direction: Direction,
    notes: Vec<String>,
}

impl<'a> Import<'a> {
    /// Returns `None` if the directory has no repository, and no commit is lost by that.
    pub(crate) fn open(
        root: &Path,
        directory: &HostDir,
        change: &'a RepositoryChange,
        is_original: bool,
        work_id: &'a str,
        direction: Direction,
    ) -> io::Result<Option<Self>> {
        match TargetRepository::find(root, directory, change, is_original)? {
            Some(repository) => {
                Ok(Some(Self { change, repository, work_id, direction, notes: Vec::new() }))
            }
            None if change.refs.is_empty() || direction == Direction::Undo => Ok(None),
            None => Err(io::Error::other("there is no repository to take them")),
        }
    }

    pub(crate) fn change(&self) -> &'a RepositoryChange {
        self.change
    }

    /// Adds the objects, which changes nothing that the user can see.
    pub(crate) fn add_objects(&mut self, pack: Option<impl Read>) -> io::Result<()> {
        if let Some(pack) = pack {
            self.repository.add_pack(pack)?;
        }
        self.repository.check_complete(self.change.new_ids())
    }

    /// Whether the repository lacks any part of the change.
    pub(crate) fn is_pending(&self) -> io::Result<bool> {
        let host = State::read(&self.repository.git)?;
        let is_ref_pending = |update: &RefUpdate| {
            update.name != DETACHED && host.refs.get(&update.name) != update.after.as_ref()
        };
        Ok(host.head != self.change.head_after
            || self.change.refs.iter().any(is_ref_pending)
            || self
                .change
                .index
                .iter()
                .any(|update| host.staged(&update.path) != update.after.as_ref()))
    }

    /// Whether the user has committed on top of what was applied, which an undo must know.
    pub(crate) fn is_built_upon(&self) -> io::Result<bool> {
        let host = State::read(&self.repository.git)?;
        let applied = &self.change.head_before.commit;
        let Some((applied, now)) = applied.as_ref().zip(host.head.commit.as_ref()) else {
            return Ok(false);
        };
        Ok(Some(applied) != self.change.head_after.commit.as_ref()
            && applied != now
            && self.repository.is_ancestor(applied, now))
    }

    /// Moves the refs, `HEAD` and the index. Doing so again finishes one that was cut off. Returns
    /// what the user should know.
    pub(crate) fn finish(mut self, has_all_files: bool) -> io::Result<Vec<String>> {
        let change = self.change;
        let mut host = State::read(&self.repository.git)?;
        let mut checked_out = self.repository.checked_out_elsewhere(&host.head)?;
        let follows = has_all_files && self.move_head(&mut host, &checked_out)?;
        checked_out.extend(host.head.branch.clone());

        for update in &change.refs {
            let obstacle = if update.name == DETACHED || update.name == STASH {
                None
            } else if !checked_out.contains(&update.name) {
                self.move_ref(update, &mut host).err()
            } else if host.refs.get(&update.name) != update.before.as_ref() {
                Some("it has moved on the host")
            } else if host.head.branch.as_ref() != Some(&update.name) {
                Some("it is checked out in another worktree")
            } else if !has_all_files {
                Some("it is checked out, and not all of its files were applied")
            } else {
                Some("it is checked out, and HEAD could not follow the sandbox's")
            };
            self.settle(update, obstacle, &host, follows)?;
        }
        if follows {
            let is_untouched = |update: &&IndexUpdate| {
                host.staged(&update.path) == update.before.as_ref()
                    && !host.is_unmerged(&update.path)
            };
            self.repository
                .update_index(&change.index.iter().filter(is_untouched).collect::<Vec<_>>())?;
        } else if has_all_files && change.head_before != change.head_after && self.notes.is_empty()
        {
            self.note(
                "HEAD has stayed where it is, so the sandbox's files show as uncommitted changes",
            );
        }
        Ok(self.notes)
    }

    /// Makes the host's `HEAD` the sandbox's, if it still is what the sandbox started from. Returns
    /// whether the two are the same now.
    fn move_head(
        &mut self,
        host: &mut State,
        checked_out_elsewhere: &BTreeSet<String>,
    ) -> io::Result<bool> {
        let change = self.change;
        let after = &change.head_after;
        if host.head == *after {
            return Ok(true);
        }
        if host.head != change.head_before || change.is_head_withheld || change.is_contested {
            return Ok(false);
        }
        let own_name = after.branch.as_deref().unwrap_or(DETACHED);
        let update = change.refs.iter().find(|update| update.name == own_name);
        if update.is_some_and(|update| update.touches_hidden)
            || checked_out_elsewhere.contains(own_name)
        {
            return Ok(false);
        }
        if host.head.branch.is_none()
            && let Some(detached) = &host.head.commit
        {
            self.back_up(DETACHED, detached, after.commit.as_deref())?;
        }
        match &after.branch {
            Some(branch) => {
                if update.is_some_and(|update| self.move_ref(update, host).is_err())
                    || host.refs.get(branch) != after.commit.as_ref()
                {
                    return Ok(false);
                }
                if host.head.branch != after.branch {
                    self.repository.check_out(branch)?;
                    self.note(format_args!("switched to {}, as the sandbox did", short(branch)));
                }
            }
            None => {
                let before = host.head.commit.as_deref();
                if self.repository.swap_ref("HEAD", before, after.commit.as_deref()).is_err() {
                    return Ok(false);
                }
                if host.head.branch.is_some() {
                    self.note("HEAD is detached now, as the sandbox's was");
                }
            }
        }
        host.head = after.clone();
        Ok(true)
    }

    /// Fails with the reason why it must not move.
    fn move_ref(&mut self, update: &RefUpdate, host: &mut State) -> Result<(), &'static str> {
        let current = host.refs.get(&update.name);
        if current == update.after.as_ref() {
            return Ok(());
        }
        if update.touches_hidden {
            return Err("its commits touch a hidden file");
        }
        if current != update.before.as_ref() || (self.change.is_contested && current.is_some()) {
            return Err("it has moved on the host");
        }
        let after = update.after.as_deref();
        let backed_up = current.map_or(Ok(()), |before| self.back_up(&update.name, before, after));
        backed_up
            .and_then(|()| self.repository.swap_ref(&update.name, update.before.as_deref(), after))
            .map_err(|_| "git could not move it")?;
        match after {
            Some(after) => host.refs.insert(update.name.clone(), after.into()),
            None => host.refs.remove(&update.name),
        };
        Ok(())
    }

    /// Keeps commits reachable that a move would leave behind, as after an amend or a deletion.
    fn back_up(&mut self, name: &str, before: &str, after: Option<&str>) -> io::Result<()> {
        if after.is_some_and(|after| self.repository.is_ancestor(before, after)) {
            return Ok(());
        }
        let kind = if self.direction == Direction::Undo { "undone" } else { "before" };
        let backup = format!("refs/cofferdam/{}/{kind}/{}", self.work_id, unqualified(name));
        let backup = self.give_name(&backup, before)?;
        if self.direction == Direction::Apply && name != DETACHED {
            let fate = if after.is_some() { "rewritten" } else { "deleted" };
            self.note(format_args!("{} was {fate}; what it had is kept as {backup}", short(name)));
        }
        Ok(())
    }

    /// Gives a side name to a tip that has not got its own, and takes it back from one that has.
    fn settle(
        &mut self,
        update: &RefUpdate,
        obstacle: Option<&str>,
        host: &State,
        head_follows: bool,
    ) -> io::Result<()> {
        let namespace = if update.name.starts_with("refs/tags/") { "tags" } else { "heads" };
        let side_name =
            format!("refs/{namespace}/cofferdam/{}/{}", self.work_id, unqualified(&update.name));
        let current = host.refs.get(&update.name);
        let has_arrived = match &*update.name {
            DETACHED => head_follows || update.commits.is_empty(),
            STASH => update.commits.is_empty(),
            _ => current == update.after.as_ref(),
        };
        if has_arrived {
            let is_spare = host.refs.get(&side_name) == update.after.as_ref()
                && host.head.branch.as_ref() != Some(&side_name);
            if let Some(after) = update.after.as_deref().filter(|_| is_spare) {
                self.repository.swap_ref(&side_name, Some(after), None)?;
            }
            return Ok(());
        }
        if self.direction == Direction::Undo {
            return Ok(());
        }
        let name = short(&update.name);
        let Some(after) = &update.after else {
            self.note(format_args!(
                "{name} was not deleted, because {}",
                obstacle.unwrap_or_default()
            ));
            return Ok(());
        };
        if update.touches_hidden {
            // This ref is not a branch, so that nobody checks it out over the hidden file by
            // mistake.
            let aside =
                format!("refs/cofferdam/{}/withheld/{}", self.work_id, unqualified(&update.name));
            let aside = self.give_name(&aside, after)?;
            self.note(format_args!(
                "{name} was left out, because its commits touch a hidden file; they are kept as {aside}"
            ));
            return Ok(());
        }
        let has_moved_past = |current: &String| {
            Some(current) != update.before.as_ref() && self.repository.is_ancestor(after, current)
        };
        if update.name != STASH && current.is_some_and(has_moved_past) {
            return Ok(());
        }
        let side_name = short(&self.give_name(&side_name, after)?);
        match obstacle {
            Some(reason) => self.note(format_args!(
                "{name} has stayed where it is, because {reason}; the sandbox's commits are on {side_name}"
            )),
            None => self.note(format_args!("the sandbox's {name} is on the branch {side_name}")),
        }
        Ok(())
    }

    /// Makes a ref of ours lead to a commit, and returns its name. If an earlier one of that name has
    /// other commits, a number is added.
    fn give_name(&self, wanted: &str, id: &str) -> io::Result<String> {
        for number in 1..=MOST_SIDE_NAMES {
            let name = if number == 1 { wanted.to_owned() } else { format!("{wanted}-{number}") };
            match self.repository.resolve(&name)? {
                Some(existing) if existing == id => return Ok(name),
                Some(_) => {}
                None => return self.repository.swap_ref(&name, None, Some(id)).map(|()| name),
            }
        }
        Err(io::Error::other(format!("too many refs are named after {wanted}")))
    }

    fn note(&mut self, note: impl std::fmt::Display) {
        let note = if self.change.work_tree.as_os_str().is_empty() {
            note.to_string()
        } else {
            format!("in {}, {note}", self.change.work_tree.display())
        };
        self.notes.push(printable(note));
    }
}

/// The name without `refs/heads/`, `refs/tags/` or `refs/`.
fn unqualified(name: &str) -> &str {
    let prefixes = ["refs/heads/", "refs/tags/", "refs/"];
    prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}

fn short(name: &str) -> String {
    match name.strip_prefix("refs/tags/") {
        Some(tag) => format!("the tag {tag}"),
        None => unqualified(name).into(),
    }
}
