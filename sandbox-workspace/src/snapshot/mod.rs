//! Snapshots as an application holds them: a state, and perhaps an environment.

mod environment;
mod format;
mod hiding;
mod read;
mod write;

use std::any::Any;
use std::io;
use std::path::Path;
use std::sync::Arc;

use cofferdam_layers::{Content, Node};
use cofferdam_leftovers::{Readers, write_whole};
use cofferdam_runtime::backend::SnapshotStore;
use cofferdam_runtime::{Error, Limit, Result, Snapshot, Workspace, WorkspaceSource, async_trait};
pub use environment::Environment;
pub(crate) use hiding::Hiding;
pub use read::open_snapshot;

use crate::blocking::{Job, run_blocking};
use crate::changes::{are_alike, edit};
use crate::live::{Detail, Session};
use crate::private::{Private, temporary_layers};
use crate::saved::WorkDirectory;
use crate::state::{Part, Stacks, State};
use crate::{Collector, StepKeeper, WriteMode};

#[expect(clippy::large_enum_variant, reason = "it is only ever held behind a pointer")]
pub(crate) enum Source {
    Taken {
        state: State,
        revealed: Private,
    },
    /// Saved work, as it is when a sandbox starts on it.
    Saved(WorkDirectory),
}

struct Store {
    source: Source,
    environment: Option<Arc<Environment>>,
}

fn store_of(snapshot: &Snapshot) -> Option<&Store> {
    let store: &dyn Any = &**snapshot.store();
    store.downcast_ref()
}

/// What a workspace starts from, if that is a snapshot.
pub(crate) fn source_of(workspace: &Workspace) -> Result<Option<&Source>> {
    let Some(snapshot) = workspace.snapshot() else { return Ok(None) };
    let foreign = || Error::invalid("snapshot", "it comes from another kind of backend");
    Ok(Some(&store_of(snapshot).ok_or_else(foreign)?.source))
}

pub(crate) fn state_of(snapshot: &Snapshot) -> Result<State> {
    match store_of(snapshot).map(|store| &store.source) {
        Some(Source::Taken { state, .. }) => Ok(state.clone()),
        _ => Err(Error::invalid("snapshot", "it is not from a sandbox of this process")),
    }
}

pub(crate) fn to_continue(work: &WorkDirectory, directory: Option<&Path>) -> Workspace {
    let store = Store { source: Source::Saved(work.clone()), environment: None };
    let start = directory.map_or_else(Workspace::empty, Workspace::copy_on_write);
    Workspace::from_snapshot(&Snapshot::new(start, Arc::new(store)))
}

#[async_trait]
impl SnapshotStore for Store {
    async fn save(&self, file: &Path) -> Result<()> {
        let Source::Taken { state, .. } = &self.source else {
            return Err(Error::invalid(
                "snapshot",
                "saved work is no snapshot until a sandbox takes one",
            ));
        };
        let state = state.clone();
        let environment = self.environment.clone();
        let file = file.to_owned();
        run_blocking(move || {
            let fill = |out: &std::fs::File| write::write(&state, environment.as_deref(), out);
            let saved = write_whole(&file, Readers::Owner, fill);
            saved.map_err(|error| Error::io("save the snapshot to", file, error))
        })
        .await
    }
}

impl Collector {
    fn check_has_snapshots(&self) -> Result<()> {
        if self.options.write_mode != WriteMode::Direct {
            return Ok(());
        }
        let reason = "a read-write workspace is the host's own directory, and has no snapshots; use copy-on-write";
        Err(Error::invalid("request", reason))
    }

    /// Records the workspace as it is now. `workspace` is what the sandbox was made with. With a step, it has
    /// the files of that step beside the newest ignored ones.
    pub async fn snapshot(
        &self,
        workspace: &Workspace,
        environment: Option<Environment>,
        step: Option<(&StepKeeper, u64)>,
    ) -> Result<Snapshot> {
        self.check_has_snapshots()?;
        let (mut state, revealed) = self
            .in_turn(move |collector, session, job| {
                let state = collector.capture(session, Detail::Content, job)?;
                check_whole(&state)?;
                Ok((state, session.start.revealed.clone()))
            })
            .await?;
        if let Some((keeper, step)) = step {
            state = keeper.state_at(step, state).await?;
        }
        let mut start =
            match (workspace.source(), state.origin.directory.as_ref().map(|it| it.path())) {
                (_, None) => Workspace::empty(),
                (WorkspaceSource::ReadOnly(_), Some(root)) => Workspace::read_only(root),
                (_, Some(root)) => Workspace::copy_on_write(root),
            };
        for pattern in workspace.patterns() {
            start = start.hide(pattern);
        }
        let store = Store {
            source: Source::Taken { state, revealed },
            environment: environment.map(Arc::new),
        };
        Ok(Snapshot::new(start.in_place_of(workspace), Arc::new(store)))
    }

    /// Puts the workspace back as it was at a snapshot.
    pub async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        self.check_has_snapshots()?;
        let snapshot = snapshot.clone();
        self.in_turn(move |collector, session, job| collector.restore_now(session, &snapshot, job))
            .await
    }

    fn restore_now(&self, session: &mut Session, snapshot: &Snapshot, job: &Job) -> Result<()> {
        let own = &session.start.state.origin;
        let fits = |state: &State| match (&own.directory, &state.origin.directory) {
            (Some(own), Some(other)) => own.inode == other.inode && own.is(&other.path()),
            (own_directory, other) => {
                own_directory.is_none()
                    && other.is_none()
                    && own.repositories == state.origin.repositories
            }
        };
        let wanted = match store_of(snapshot).map(|store| &store.source) {
            Some(Source::Taken { state, .. }) if fits(state) => state,
            _ => {
                let reason =
                    "it started from another workspace; give it to Workspace::from_snapshot";
                return Err(Error::invalid("snapshot", reason));
            }
        };
        let wanted = wanted.hiding(&own.rules.patterns, Hiding::All, &temporary_layers())?;
        let now = self.capture(session, Detail::Content, job)?;
        let merge_base = merge_base_after_restore(&now, &wanted);
        let merge_base =
            merge_base.map_err(|error| Error::io("restore", &self.options.path, error))?;
        self.switch(session, (&now, &State { merge_base, ..wanted }), job)
    }
}

/// What was synced since the snapshot is no longer common to both sides, or it would look deleted. What
/// was applied since stays common, so that taking it out of the directory is a change like any other.
pub(crate) fn merge_base_after_restore(now: &State, then: &State) -> io::Result<Stacks> {
    let mut trees = now.merge_base.trees();
    for part in Part::ALL {
        let base_now = now.base[part].tree();
        let base_then = then.base[part].tree();
        let merge_base_then = then.merge_base[part].tree();
        let mut synced = Vec::new();
        for found in base_now.compare(base_then) {
            let is_data = now.origin.is_bookkeeping(part, &found.path);
            if !is_data && !are_alike(&found.path, found.old, found.new)? {
                synced.push(found.path);
            }
        }
        edit(&mut trees[part], synced.iter().map(|path| (&**path, merge_base_then.get(path))));
        for repository in now.origin.repositories.iter().filter(|found| found.part == part) {
            if !crate::git::export::stands_alike(repository, base_now, base_then)? {
                repository.copy_state(merge_base_then, &mut trees[part]);
            }
        }
    }
    Ok(Stacks::unstacked(trees))
}

/// A snapshot that lacked a file would take that away at a restore.
fn check_whole(state: &State) -> Result<()> {
    for found in state.base[Part::Workspace].tree().compare(state.current[Part::Workspace].tree()) {
        match found.new {
            Some(Node::Directory(directory)) if directory.is_cut_off => {
                let cause =
                    io::Error::other("what is beneath it is nested more than 256 levels deep");
                return Err(Error::io("take a snapshot of", found.path, cause));
            }
            Some(Node::File(file)) if matches!(file.content, Content::TooLarge) => {
                return Err(Error::LimitReached(Limit::Disk));
            }
            _ => {}
        }
    }
    Ok(())
}
