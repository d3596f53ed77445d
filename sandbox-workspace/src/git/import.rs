//! Brings a sandbox's commits into the user's repository, and never costs the user a commit.
//!
//! A ref moves only from where the sandbox found it. The checked-out branch moves only together with
//! all of its files. A tip that cannot take its own name gets `cofferdam/ID/NAME`.

use std::io;
use std::path::Path;

use cofferdam_layers::HostDir;
use cofferdam_runtime::text::{command_line, printable};

use super::change::{DETACHED, IndexUpdate, RefUpdate, RepositoryChange};
use super::export::Commits;
use super::standing::{Moves, STASH, Standing};
use super::target::TargetRepository;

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
    is_diverted: bool,
    /// A commit on top of the sandbox's `HEAD`, with further edits to the files that were diverted.
    uncommitted: Option<String>,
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
            Some(repository) => Ok(Some(Self {
                change,
                repository,
                work_id,
                direction,
                is_diverted: false,
                uncommitted: None,
                notes: Vec::new(),
            })),
            None if change.refs.is_empty() || direction == Direction::Undo => Ok(None),
            None => Err(io::Error::other("there is no repository to take them")),
        }
    }

    /// Why the user's checkout cannot follow the sandbox's, if it has gone its own way.
    pub(crate) fn divergence(&self) -> io::Result<Option<String>> {
        self.divergence_of(&Standing::read(&self.repository.git)?)
    }

    fn divergence_of(&self, host: &Standing) -> io::Result<Option<String>> {
        let RepositoryChange { head_before: before, head_after: after, refs, .. } = self.change;
        if let Some(operation) = self.repository.unfinished() {
            return Ok(Some(format!("you are in the middle of a {operation}")));
        }
        if host.head == *after {
            return Ok(None);
        }
        if host.head.branch != before.branch {
            return Ok(Some("you have checked out another branch".into()));
        }
        if host.head != *before {
            return Ok(Some("your checkout has moved on".into()));
        }
        let Some(branch) = after.branch.as_ref().filter(|_| after.branch != before.branch) else {
            return Ok(None);
        };
        let update = refs.iter().find(|update| update.name == *branch);
        let expected = update.map_or(&after.commit, |update| &update.before);
        let tip = host.refs.get(branch);
        Ok(if self.repository.checked_out()?.contains(branch) {
            Some("their branch is checked out in another worktree".into())
        } else if tip != expected.as_ref() && tip != after.commit.as_ref() {
            Some("their branch has moved on the host".into())
        } else {
            None
        })
    }

    /// Notes that the files of the sandbox's commits stay out of the work tree. `tip` has those files as
    /// the sandbox has them, committed or not.
    pub(crate) fn divert(&mut self, tip: Option<String>) {
        self.is_diverted = true;
        self.uncommitted = tip.filter(|tip| Some(tip) != self.change.head_after.commit.as_ref());
    }

    /// Adds the objects, which changes nothing that the user can see.
    pub(crate) fn add_objects(&mut self, commits: &Commits) -> io::Result<()> {
        self.repository
            .add_objects(commits, self.change.new_ids().chain(self.uncommitted.as_deref()))
    }

    /// The change from where the repository stands now, which is where an undo goes back to. Returns
    /// `None` if the repository has all of it already.
    pub(crate) fn pending(&self) -> io::Result<Option<RepositoryChange>> {
        let host = Standing::read(&self.repository.git)?;
        let is_ref_pending = |update: &RefUpdate| {
            update.name != DETACHED && host.refs.get(&update.name) != update.after.as_ref()
        };
        let is_entry_pending =
            |update: &IndexUpdate| host.index.get(&update.path) != update.after.as_ref();
        let mut pending = self.change.clone();
        pending.refs.retain(is_ref_pending);
        pending.index.retain(is_entry_pending);
        for update in &mut pending.refs {
            update.before = host.refs.get(&update.name).cloned();
        }
        pending.head_before = host.head;
        Ok((!pending.is_empty()).then_some(pending))
    }

    /// Whether the user has committed on top of what was applied, which an undo must know.
    pub(crate) fn is_built_upon(&self) -> io::Result<bool> {
        let host = Standing::read(&self.repository.git)?;
        let applied = &self.change.head_before.commit;
        let Some((applied, now)) = applied.as_ref().zip(host.head.commit.as_ref()) else {
            return Ok(false);
        };
        let git = &self.repository.git;
        // If the user had that commit all along, what stands on it is not built on the apply.
        let had_it = self.change.head_after.commit.as_ref().is_some_and(|earlier| {
            git.is_ancestor(applied, earlier) && git.is_ancestor(earlier, now)
        });
        Ok(!had_it && applied != now && git.is_ancestor(applied, now))
    }

    /// Moves the refs, `HEAD` and the index. Doing so again finishes one that was cut off. Returns what
    /// the user should know, and the moves that the repository now has in common with the sandbox.
    pub(crate) fn finish(mut self, has_all_files: bool) -> io::Result<(Vec<String>, Moves)> {
        let change = self.change;
        let mut host = Standing::read(&self.repository.git)?;
        let divergence = self.divergence_of(&host)?;
        let follows = has_all_files && divergence.is_none() && self.move_head(&mut host)?;
        let checked_out = self.repository.checked_out()?;
        let mut moves = Moves::default();
        for update in &change.refs {
            let obstacle = if update.name == DETACHED || update.name == STASH {
                None
            } else if !checked_out.contains(&update.name) {
                self.move_ref(update, &mut host).err()
            } else if host.refs.get(&update.name) != update.before.as_ref() {
                Some("it has moved on the host")
            } else if self.repository.unfinished().is_some() {
                divergence.as_deref()
            } else if host.head.branch.as_ref() != Some(&update.name) {
                Some("it is checked out in another worktree")
            } else if !has_all_files && !self.is_diverted {
                Some("it is checked out, and not all of its files were applied")
            } else {
                Some("it is checked out, and HEAD could not follow the sandbox's")
            };
            self.settle(update, obstacle, &host, follows)?;
            match &update.after {
                Some(id) if update.name == STASH => moves.note_stash(id),
                _ if update.name == DETACHED || update.name == STASH => {}
                after if host.refs.get(&update.name) == after.as_ref() => {
                    moves.refs.insert(update.name.clone(), after.clone());
                }
                _ => {}
            }
        }
        if follows {
            let is_untouched = |update: &&IndexUpdate| {
                host.index.get(&update.path) == update.before.as_ref()
                    && !host.index.is_unmerged(&update.path)
            };
            let entry = |update: &IndexUpdate| (update.path.clone(), update.after.clone());
            let untouched: Vec<_> = change.index.iter().filter(is_untouched).map(entry).collect();
            self.repository.update_index(&untouched)?;
            moves.head = Some(change.head_after.clone());
            moves.index = change.index.iter().map(entry).collect();
        } else if let Some(reason) = divergence.filter(|_| self.is_diverted) {
            self.name_the_way_in(&reason, &host)?;
        } else if has_all_files && change.head_before != change.head_after && self.notes.is_empty()
        {
            self.note(
                "HEAD has stayed where it is, so the sandbox's files show as uncommitted changes",
            );
        }
        Ok((self.notes, moves))
    }

    /// Says how to get the files that were kept out of the work tree.
    fn name_the_way_in(&mut self, reason: &str, host: &Standing) -> io::Result<()> {
        let head = &self.change.head_after;
        let Some(tip) = self.uncommitted.as_ref().or(head.commit.as_ref()) else { return Ok(()) };
        if host.head.commit.as_ref().is_some_and(|own| self.repository.git.is_ancestor(tip, own)) {
            return Ok(());
        }
        let own_name = head.branch.as_deref().unwrap_or(DETACHED);
        let name = match host.refs.get(own_name) {
            Some(id) if id == tip => own_name.into(),
            _ => self.give_name(&self.side_name(own_name), tip)?,
        };
        let merge = command_line(["git", "merge", "--autostash", &short(&name)]);
        self.note(format_args!(
            "the files of the sandbox's commits were not written, because {reason}; \"{merge}\" brings them in"
        ));
        Ok(())
    }

    /// Makes the host's `HEAD` the sandbox's, from where the sandbox found it. Returns whether the two
    /// are the same now.
    fn move_head(&mut self, host: &mut Standing) -> io::Result<bool> {
        let change = self.change;
        let after = &change.head_after;
        if host.head == *after {
            return Ok(true);
        }
        let own_name = after.branch.as_deref().unwrap_or(DETACHED);
        let update = change.refs.iter().find(|update| update.name == own_name);
        if change.is_head_withheld || update.is_some_and(|update| update.touches_hidden) {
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
    fn move_ref(&mut self, update: &RefUpdate, host: &mut Standing) -> Result<(), &'static str> {
        let current = host.refs.get(&update.name);
        if current == update.after.as_ref() {
            return Ok(());
        }
        if update.touches_hidden {
            return Err("its commits touch a hidden file");
        }
        let after = update.after.as_deref();
        let is_fast_forward = || {
            update.name.starts_with("refs/heads/")
                && self.direction == Direction::Apply
                && current
                    .zip(after)
                    .is_some_and(|(now, new)| self.repository.git.is_ancestor(now, new))
        };
        if current != update.before.as_ref() && !is_fast_forward() {
            return Err("it has moved on the host");
        }
        let backed_up = current.map_or(Ok(()), |before| self.back_up(&update.name, before, after));
        backed_up
            .and_then(|()| self.repository.swap_ref(&update.name, current.map(|id| &**id), after))
            .map_err(|_| "git could not move it")?;
        match after {
            Some(after) => host.refs.insert(update.name.clone(), after.into()),
            None => host.refs.remove(&update.name),
        };
        Ok(())
    }

    /// Keeps commits reachable that a move would leave behind, as after an amend or a deletion.
    fn back_up(&mut self, name: &str, before: &str, after: Option<&str>) -> io::Result<()> {
        if after.is_some_and(|after| self.repository.git.is_ancestor(before, after)) {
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
        host: &Standing,
        head_follows: bool,
    ) -> io::Result<()> {
        let side_name = self.side_name(&update.name);
        let current = host.refs.get(&update.name);
        let has_arrived = match &*update.name {
            DETACHED => head_follows || update.commits.is_empty(),
            STASH => update.commits.is_empty(),
            _ => current == update.after.as_ref(),
        };
        if has_arrived {
            // Commits that are known only from their side branch still need it.
            let has_own_place = update.name != STASH && (update.name != DETACHED || head_follows);
            let is_spare = has_own_place
                && host.refs.get(&side_name) == update.after.as_ref()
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
            Some(current) != update.before.as_ref()
                && self.repository.git.is_ancestor(after, current)
        };
        if update.name != STASH && current.is_some_and(has_moved_past) {
            return Ok(());
        }
        let is_head = Some(after) == self.change.head_after.commit.as_ref();
        let tip =
            self.uncommitted.as_ref().filter(|_| is_head && update.name.starts_with("refs/heads/"));
        let side_name = short(&self.give_name(&side_name, tip.unwrap_or(after))?);
        match obstacle {
            Some(reason) => self.note(format_args!(
                "{name} has stayed where it is, because {reason}; the sandbox's commits are on {side_name}"
            )),
            None => self.note(format_args!("the sandbox's {name} is on the branch {side_name}")),
        }
        Ok(())
    }

    fn side_name(&self, name: &str) -> String {
        let namespaces = ["refs/tags/", "refs/notes/"];
        let namespace = namespaces.into_iter().find(|prefix| name.starts_with(prefix));
        format!(
            "{}cofferdam/{}/{}",
            namespace.unwrap_or("refs/heads/"),
            self.work_id,
            unqualified(name)
        )
    }

    /// Makes a ref of ours lead to a commit, and returns its name. If an earlier one of that name has
    /// other commits, or is checked out, a number is added.
    fn give_name(&self, wanted: &str, id: &str) -> io::Result<String> {
        for number in 1..=MOST_SIDE_NAMES {
            let name = if number == 1 { wanted.to_owned() } else { format!("{wanted}-{number}") };
            match self.repository.resolve(&name)? {
                Some(existing) if existing == id => return Ok(name),
                Some(existing) if self.can_advance(&name, &existing, id)? => {
                    return self
                        .repository
                        .swap_ref(&name, Some(&existing), Some(id))
                        .map(|()| name);
                }
                Some(_) => {}
                None => return self.repository.swap_ref(&name, None, Some(id)).map(|()| name),
            }
        }
        Err(io::Error::other(format!("too many refs are named after {wanted}")))
    }

    fn can_advance(&self, name: &String, existing: &str, id: &str) -> io::Result<bool> {
        Ok(name.starts_with("refs/heads/")
            && self.repository.git.is_ancestor(existing, id)
            && !self.repository.checked_out()?.contains(name))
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
    let prefixes = ["refs/heads/", "refs/tags/", "refs/notes/", "refs/"];
    prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}

fn short(name: &str) -> String {
    match name.strip_prefix("refs/tags/") {
        Some(tag) => format!("the tag {tag}"),
        None if name.starts_with("refs/notes/") => name.into(),
        None => unqualified(name).into(),
    }
}
