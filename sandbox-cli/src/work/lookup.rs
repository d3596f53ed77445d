//! From the words on a command line to a piece of saved work, and to paths in it.

use std::path::{Component, Path, PathBuf};

use clap::Args;
use cofferdam::remote::RemoteSandbox;
use cofferdam::storage::{SavedWork, WorkState, WorkStore};
use cofferdam::text::printable;
use cofferdam::{ApplyOptions, Changes, Error, Result, Sandbox};

use super::store::{SANDBOX_LABEL, short_id};
use crate::host::current_directory;
use crate::named::Named;
use crate::output::say;

// What `diff` and `apply` have in common. A doc comment would replace their descriptions in the help.
#[derive(Args)]
pub(super) struct Selection {
    /// An id, the start of one, or the name of a sandbox [default: the newest work of the current directory]
    work: Option<String>,
    /// Include the files that git ignores
    #[arg(long)]
    pub(super) ignored: bool,
    /// Only these files and directories
    #[arg(last = true, value_name = "PATH")]
    pub(super) paths: Vec<PathBuf>,
}

pub(super) async fn by_id(store: &WorkStore, id: &str) -> Result<SavedWork> {
    let none = || {
        Error::invalid(
            "work",
            format!("no saved work has the id \"{id}\"; \"cofferdam ls\" lists it all"),
        )
    };
    store.find(id).await?.ok_or_else(none)
}

/// A piece of work, and how to reach it.
pub(super) struct Found {
    pub(super) work: SavedWork,
    /// What to call it in a command: its sandbox's name, or else its short id.
    pub(super) word: String,
    /// Its sandbox, if that is a named one that is running.
    pub(super) live: Option<RemoteSandbox>,
}

impl Found {
    pub(super) async fn changes(&self) -> Result<Changes> {
        match &self.live {
            Some(sandbox) => sandbox.changes().await,
            None => self.work.changes().await,
        }
    }
}

/// The named sandbox that this work belongs to.
fn owner_of(work: &SavedWork) -> Result<Option<Named>> {
    let is_owner = |named: &Named| {
        named.read().is_ok_and(|record| record.work_ids().any(|id| id == work.id()))
    };
    Ok(Named::all()?.into_iter().find(is_owner))
}

/// The work's directory, if the current one is that or is inside it.
pub(super) fn directory_around_us(work: &SavedWork) -> Option<PathBuf> {
    current_directory().ok()?.ancestors().find(|above| work.is_for(above)).map(Path::to_owned)
}

impl Selection {
    /// The work to undo. A named sandbox may have several pieces that were applied, and the newest is meant.
    pub(super) async fn find_applied(&self, store: &WorkStore) -> Result<SavedWork> {
        let name = match &self.work {
            Some(word) if Named::find(word)?.is_some() => word.clone(),
            Some(word) => return by_id(store, word).await,
            None => {
                let newest = newest_here(store).await?;
                let Some(name) = newest.label(SANDBOX_LABEL) else { return Ok(newest) };
                name.into()
            }
        };
        let is_meant = |work: &SavedWork| work.label(SANDBOX_LABEL) == Some(&name);
        let applied =
            store.list().await?.into_iter().filter(|work| work.can_be_undone() && is_meant(work));
        applied
            .max_by_key(SavedWork::saved_at)
            .ok_or_else(|| Error::invalid("request", "no apply is left to undo"))
    }

    /// Returns `None`, and says so, for a named sandbox that has no work.
    pub(super) async fn find(&self, store: &WorkStore) -> Result<Option<Found>> {
        let work = match &self.work {
            None => newest_here(store).await?,
            Some(word) => match Named::find(word)? {
                None => by_id(store, word).await?,
                Some(named) => {
                    let Some(work) = named.work(store).await? else {
                        say(format_args!("{word} has no changes that are not in its directory"));
                        return Ok(None);
                    };
                    work
                }
            },
        };
        if let Some(problem) = work.problem() {
            return Err(Error::Other(problem.into()));
        }
        if work.state() == WorkState::Checkpoint {
            let time = humantime::format_rfc3339_seconds(work.saved_at());
            say(format_args!(
                "this is the checkpoint of {time}; what the sandbox did after that is not in it"
            ));
        }
        let owner = owner_of(&work)?;
        let live = match &owner {
            Some(named) if work.state() == WorkState::Running => Some(named.connect().await?),
            _ => None,
        };
        let word = owner.map_or_else(|| short_id(work.id()).into(), |named| named.name);
        Ok(Some(Found { work, word, live }))
    }

    /// Paths are given as for any command, from the current directory. From outside the work's
    /// directory, they start at its top.
    pub(super) fn options(&self, work: &SavedWork) -> Result<ApplyOptions> {
        let options = ApplyOptions::new().include_ignored(self.ignored);
        if self.paths.is_empty() {
            return Ok(options);
        }
        let paths: Result<Vec<PathBuf>> =
            self.paths.iter().map(|path| in_workspace(work, path)).collect();
        Ok(options.only(paths?))
    }

    /// A path that selects nothing is most likely mistyped, and must not pass for a success.
    pub(super) fn check_paths(&self, work: &SavedWork, changes: &Changes) -> Result<()> {
        for named in &self.paths {
            let path = in_workspace(work, named)?;
            let all = changes.iter().chain(changes.withheld());
            let beneath: Vec<_> = all.filter(|change| change.path.starts_with(&path)).collect();
            let problem = match () {
                () if beneath.is_empty() => "the work has no change there",
                () if !self.ignored && beneath.iter().all(|change| change.is_ignored) => {
                    "git ignores it; add --ignored"
                }
                () => continue,
            };
            return Err(Error::invalid("path", format!("{}: {problem}", named.display())));
        }
        Ok(())
    }
}

/// Work for the nearest directory above comes first, so that a subdirectory finds its project's.
async fn newest_here(store: &WorkStore) -> Result<SavedWork> {
    let current = current_directory()?;
    let all = store.list().await?;
    for directory in current.ancestors() {
        let mut own = all.iter().filter(|work| work.is_for(directory));
        let can_be_read = |work: &&SavedWork| match work.state() {
            WorkState::Running => owner_of(work).is_ok_and(|owner| owner.is_some()),
            _ => work.applied_from().is_none(),
        };
        if let Some(work) = own.clone().find(can_be_read).or_else(|| own.next()) {
            return Ok(work.clone());
        }
    }
    let unreadable =
        all.iter().find_map(SavedWork::problem).map(|problem| format!(", and {problem}"));
    let reason = format!(
        "none is saved for {}{}; \"cofferdam ls\" lists it all",
        printable(current),
        unreadable.unwrap_or_default()
    );
    Err(Error::invalid("work", reason))
}

fn in_workspace(work: &SavedWork, named: &Path) -> Result<PathBuf> {
    let around = directory_around_us(work);
    let root = around.as_deref().or(work.directory()).unwrap_or("/".as_ref());
    let start = if around.is_some() { current_directory()? } else { root.into() };
    let mut absolute = PathBuf::new();
    // The path may exist only in the work, so `..` cannot be left to the kernel.
    for part in start.join(named).components() {
        match part {
            Component::ParentDir => drop(absolute.pop()),
            other => absolute.push(other),
        }
    }
    let outside =
        |_| Error::invalid("path", format!("{} is outside {}", named.display(), root.display()));
    absolute.strip_prefix(root).map(Path::to_owned).map_err(outside)
}
