//! Brings the user's newer files and commits into a sandbox. It is the merge of an apply, in the other
//! direction, and moves the merge base to the directory's version of all that it carries over.

mod commits;
mod files;
mod moved_on;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use cofferdam_layers::LayerStore;
use cofferdam_runtime::{Error, Result, SyncOptions, Synced, WorkStage};
pub(crate) use moved_on::has_moved_on;

use crate::apply::recovery;
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::changes::{are_alike, budget, edit};
use crate::freeze::{self, Freezer};
use crate::ledger::carry_over;
use crate::live::send::Manner;
use crate::live::{Detail, Session};
use crate::scan::{Depth, exposure};
use crate::state::{Origin, Part, Parts, State, Trees};
use crate::{Collector, HostWorkspace, WriteMode};

/// The note on a sandbox that goes on from saved work.
pub(crate) const MOVED_ON: &str =
    "the directory has moved on; \"cofferdam sync\" brings its newer files and commits in";
/// A command may write a file just as it is to be replaced, so the plan is made again.
const MOST_ATTEMPTS: u32 = 3;

/// The three sides of a sync, and what it makes of two of them.
struct Plan<'a> {
    origin: &'a Origin,
    /// The user's directory, and what was found there.
    host: &'a Trees,
    host_origin: &'a Origin,
    merge_base: Trees,
    sandbox: Trees,
    report: Synced,
    conflicts: Vec<PathBuf>,
}

impl Collector {
    /// Whether the user's directory has changed since the last sync looked at it.
    pub async fn needs_sync(&self) -> Result<bool> {
        let collector = self.clone();
        run_cancellable(&self.options.progress, move |_| {
            let (start, synced) = {
                let mut turn = collector.turn();
                let session = turn.session()?;
                (session.start.clone(), session.synced.clone())
            };
            let origin = &start.state.origin;
            let Some(synced) = synced else { return Ok(true) };
            let root = collector.directory_to_sync(origin)?;
            let seen = versions(&mut HostWorkspace::scan_workspace(
                &root,
                &origin.rules,
                Depth::Versions,
                start.store.as_deref(),
            )?);
            Ok(moved_on::differs(origin, &synced, &seen))
        })
        .await
    }

    /// Brings all of it in, or nothing. It finishes even if the future is dropped.
    pub async fn sync(&self, options: &SyncOptions) -> Result<Synced> {
        let collector = self.clone();
        let options = options.clone();
        run_blocking(move || {
            let job = Job::new(&collector.options.progress);
            collector.sync_now(collector.turn().session()?, &options, &job)
        })
        .await
    }

    fn directory_to_sync(&self, origin: &Origin) -> Result<PathBuf> {
        let reason = match (self.options.write_mode, &origin.directory) {
            (WriteMode::Isolated, Some(directory)) => return Ok(directory.path()),
            (WriteMode::Isolated, None) => "the workspace did not start on a directory of yours",
            (WriteMode::ReadOnly, _) => {
                "a read-only workspace cannot be written; a new sandbox sees the newer files"
            }
            _ => "a read-write workspace is the directory itself, and needs no sync",
        };
        Err(Error::invalid("request", reason))
    }

    fn sync_now(&self, session: &mut Session, options: &SyncOptions, job: &Job) -> Result<Synced> {
        let start = session.start.clone();
        let rules = &start.state.origin.rules;
        let root = self.directory_to_sync(&start.state.origin)?;
        let failed = |error| Error::io("sync from", &root, error);
        // An apply must not move the merge base past the files that are frozen here.
        let _turn = recovery::open_settled(&root, start.store.as_deref(), job, failed)?;
        let mut scanned =
            HostWorkspace::scan_workspace(&root, rules, Depth::Versions, start.store.as_deref())?;
        exposure::check(&scanned, rules, start.store.as_deref())?;
        session.synced = Some(versions(&mut scanned));
        let freezer =
            Freezer { rules, store: start.store.as_deref(), copy_limit: start.copy_limit, job };
        let frozen = freezer.freeze(scanned)?;
        let mut attempts = 1;
        loop {
            match self.merge_in(session, (&frozen.stacks.trees(), &frozen.origin), options, job) {
                Err(error) if error.io_kind() == Some(ErrorKind::StaleNetworkFileHandle) => {
                    if attempts == MOST_ATTEMPTS {
                        let cause =
                            io::Error::other("a command keeps writing the same files; sync again");
                        return Err(failed(cause));
                    }
                    attempts += 1;
                }
                result => return result,
            }
        }
    }

    fn merge_in(
        &self,
        session: &mut Session,
        (host, host_origin): (&Trees, &Origin),
        options: &SyncOptions,
        job: &Job,
    ) -> Result<Synced> {
        let failed = |error| Error::io("sync", &self.options.path, error);
        let state = self.capture(session, Detail::Content, job)?;
        let Some(basis) = self.compare(&state, job)?.basis else { return Ok(Synced::default()) };
        job.begin(WorkStage::Syncing);
        let current = state.current.trees();
        let mut plan = Plan {
            origin: &state.origin,
            host,
            host_origin,
            merge_base: basis.merge_base,
            sandbox: current.clone(),
            report: Synced::default(),
            conflicts: Vec::new(),
        };
        let held_back = plan.add_commits(budget(self.options.disk_limit))?;
        plan.add_files(&held_back, &session.start.private, options).map_err(failed)?;
        if !plan.conflicts.is_empty() {
            plan.conflicts.sort();
            plan.conflicts.dedup();
            return Err(Error::SyncConflict { paths: plan.conflicts });
        }

        // Objects go first, so that no ref ever leads to one that is missing.
        let mut with_objects = current.clone();
        for repository in &state.origin.repositories {
            repository
                .copy_objects(&plan.sandbox[repository.part], &mut with_objects[repository.part]);
        }
        self.send(&state, (&current, &with_objects), Manner::Careful, job)?;
        self.send(&state, (&with_objects, &plan.sandbox), Manner::Careful, job)?;
        if session.saves_captures {
            self.capture(session, Detail::Content, job)?;
        }
        // The merge base moves last. Until then, the user's edits only look like the sandbox's own.
        let note = |stored: &mut State, layers: &LayerStore| {
            let before = state.merge_base.trees();
            let mut base = stored.base.trees();
            for part in Part::ALL {
                let mut news = Vec::new();
                // What an apply has written comes back with another time, and is still the sandbox's work.
                for found in before[part].compare(&plan.merge_base[part]) {
                    news.extend((!are_alike(&found.path, found.old, found.new)?).then_some(found));
                }
                edit(&mut base[part], news.iter().map(|found| (&*found.path, found.new)));
            }
            for repository in &state.origin.repositories {
                let part = repository.part;
                if !crate::git::export::stands_alike(
                    repository,
                    &before[part],
                    &plan.merge_base[part],
                )? {
                    repository.copy_state(&plan.merge_base[part], &mut base[part]);
                }
            }
            stored.base = stored.base.showing(&base, layers)?;
            let merge_base = carry_over(&before, &plan.merge_base, stored.merge_base.trees());
            stored.merge_base = stored.merge_base.showing(&merge_base, layers)?;
            stored.origin = Arc::new(plan.origin_after());
            Ok(())
        };
        session.ledger.update(note).map_err(failed)?;
        Ok(plan.report)
    }
}

impl Plan<'_> {
    /// The secrets that the user has made since must never be overwritten either, and a repository that
    /// has just come in as files is one from now on.
    fn origin_after(&self) -> Origin {
        let mut origin = self.origin.clone();
        origin.hidden.clone_from(&self.host_origin.hidden);
        origin.edited.extend(self.host_origin.edited.iter().cloned());
        let new = self.host_origin.repositories.iter().filter(|found| {
            let has_head = |trees: &Trees| {
                trees[found.part].get(&found.git_directory().join("HEAD")).is_some()
            };
            !self.origin.repositories.contains(found) && has_head(&self.merge_base)
        });
        origin.repositories.extend(new.cloned());
        origin.repositories.sort_by_key(|repository| repository.work_tree.iter().count());
        origin
    }
}

/// The version of each file that a scan has found.
fn versions(scanned: &mut HostWorkspace) -> Trees {
    Parts::new(|part| {
        let Some(scanned) = scanned.part_mut(part) else { return Default::default() };
        freeze::prepare(scanned, part);
        scanned.tree.clone()
    })
}

/// Whether a path of the workspace is in the git directory of one of these repositories.
fn is_in_git_directory(origin: &Origin, path: &std::path::Path) -> bool {
    let holds = |found: &crate::git::repository::Repository| {
        found.part == Part::Workspace && path.starts_with(&found.common)
    };
    origin.repositories.iter().any(holds) || crate::git::control::is_within_jj(path)
}
