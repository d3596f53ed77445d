//! From the words on a command line to a piece of saved work, and to paths in it.

use std::path::{Component, Path, PathBuf};

use clap::Args;
use cofferdam::named::NamedSandbox;
use cofferdam::remote::RemoteSandbox;
use cofferdam::storage::{SavedWork, Store, WorkState, WorkStore};
use cofferdam::text::printable;
use cofferdam::{ApplyOptions, Changes, Error, History, Result, Sandbox};

use super::ids::short_id;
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
    let reason = format!("no saved work has the id \"{id}\"; \"cofferdam ls\" lists it all");
    store.find(id).await?.ok_or_else(|| Error::invalid("work", reason))
}

/// A piece of work, and how to reach it.
pub(crate) struct Found {
    pub(crate) work: SavedWork,
    /// What to call it in a command: its sandbox's name, or else its short id.
    pub(super) word: String,
    /// Its sandbox, if that is a named one that is running.
    pub(super) live: Option<RemoteSandbox>,
}

impl Found {
    /// Returns `None`, and says so, for a named sandbox that has no work.
    pub(crate) async fn named(store: &Store, word: Option<&str>) -> Result<Option<Self>> {
        let work = match word {
            None => newest_here(store).await?,
            Some(word) => match NamedSandbox::find(store, word)? {
                None => by_id(store.work(), word).await?,
                Some(named) => {
                    let Some(work) = named.work().await? else {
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
        let owner = NamedSandbox::owning(store, &work)?;
        let live = match &owner {
            Some(named) if work.state() == WorkState::Running => Some(named.connect().await?),
            _ => None,
        };
        Ok(Some(Self { word: word_for(store, &work)?, work, live }))
    }

    /// Works like [`named`](Self::named), where a sandbox with no work is an error.
    pub(crate) async fn with_steps(store: &Store, word: Option<&str>) -> Result<Self> {
        let none = || Error::invalid("request", "only a copy-on-write workspace has steps");
        Self::named(store, word).await?.ok_or_else(none)
    }

    pub(super) async fn history(&self) -> Result<History> {
        match &self.live {
            Some(sandbox) => sandbox.history().await,
            None => self.work.history().await,
        }
    }

    pub(super) async fn changes_in(&self, step: u64) -> Result<Changes> {
        match &self.live {
            Some(sandbox) => sandbox.changes_in(step).await,
            None => self.work.changes_in(step).await,
        }
    }

    pub(super) async fn changes(&self, needs_ignored: bool) -> Result<Changes> {
        match &self.live {
            Some(sandbox) if needs_ignored => sandbox.changes().await,
            Some(sandbox) => sandbox.changes_without_ignored().await,
            None => self.work.changes().await,
        }
    }
}

fn word_for(store: &Store, work: &SavedWork) -> Result<String> {
    Ok(NamedSandbox::owning(store, work)?
        .map_or_else(|| short_id(work.id()).into(), |named| named.name().into()))
}

pub(crate) fn current_directory() -> Result<PathBuf> {
    std::env::current_dir().map_err(|error| Error::io("find", "the current directory", error))
}

/// The work's directory, if the current one is that or is inside it.
pub(super) fn directory_around_us(work: &SavedWork) -> Option<PathBuf> {
    current_directory().ok()?.ancestors().find(|above| work.is_for(above)).map(Path::to_owned)
}

impl Selection {
    /// The work to undo. By default, it is the one that was last applied here.
    pub(super) async fn find_applied(&self, store: &Store) -> Result<Found> {
        let work = match &self.work {
            Some(word) => match NamedSandbox::find(store, word)? {
                Some(named) => named.work().await?,
                None => Some(by_id(store.work(), word).await?),
            },
            None => {
                let directory = directory_around_us(&newest_here(store).await?);
                let is_here =
                    |work: &SavedWork| directory.as_ref().is_some_and(|it| work.is_for(it));
                let all = store.work().list().await?;
                all.into_iter().filter(is_here).max_by_key(SavedWork::applied_at)
            }
        };
        let work = work.ok_or_else(|| Error::invalid("request", "no apply is left to undo"))?;
        Ok(Found { word: word_for(store, &work)?, work, live: None })
    }

    /// Returns `None`, and says so, for a named sandbox that has no work.
    pub(super) async fn find(&self, store: &Store) -> Result<Option<Found>> {
        Found::named(store, self.work.as_deref()).await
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
            let problem = if beneath.is_empty() {
                "the work has no change there"
            } else if !self.ignored && beneath.iter().all(|change| change.is_ignored) {
                "git ignores it; add --ignored"
            } else {
                continue;
            };
            return Err(Error::invalid("path", format!("{}: {problem}", named.display())));
        }
        Ok(())
    }
}

/// Work for the nearest directory above comes first, so that a subdirectory finds its project's.
async fn newest_here(store: &Store) -> Result<SavedWork> {
    let current = current_directory()?;
    let all = store.work().list().await?;
    for directory in current.ancestors() {
        let mut own = all.iter().filter(|work| work.is_for(directory));
        let can_be_read = |work: &&SavedWork| match work.state() {
            WorkState::Running => {
                NamedSandbox::owning(store, work).is_ok_and(|owner| owner.is_some())
            }
            // A named sandbox has saved work even if it has done nothing.
            _ => {
                work.has_displaced_files()
                    || work.file_count() + work.commit_count() + work.ignored_count() > 0
                    || NamedSandbox::owning(store, work).is_ok_and(|owner| owner.is_none())
            }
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

pub(super) fn in_workspace(work: &SavedWork, named: &Path) -> Result<PathBuf> {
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
