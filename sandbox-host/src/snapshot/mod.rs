//! Snapshots: a host directory, and all that a sandbox has laid over it.

mod base;
mod capture;
mod format;
mod read;
mod replay;
mod write;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base::Base;
use cofferdam_core::backend::SnapshotStore;
use cofferdam_core::{Error, Result, Snapshot, Workspace, WorkspaceSource, async_trait};
use cofferdam_wire::EntryKind;
pub use read::open_snapshot;
use tokio::sync::OnceCell;

use crate::blocking;
use crate::changes::spool::Spool;
use crate::changes::{Collector, Item};

struct Frozen {
    /// Absent for a workspace that started empty.
    base: Option<Arc<Base>>,
    /// Parents come first, and each path's parent is here too.
    layer: BTreeMap<PathBuf, Item>,
    /// The layer's paths that the user had changed on the host too.
    contested: BTreeSet<PathBuf>,
    spool: Spool,
    /// Since 1970.
    taken: Duration,
}

/// Whether a path's parent is the root, or a directory of the layer.
fn has_directory_above(layer: &BTreeMap<PathBuf, Item>, path: &Path) -> bool {
    path.parent().is_some_and(|parent| {
        parent.as_os_str().is_empty()
            || matches!(layer.get(parent), Some(Some((entry, _))) if entry.kind == EntryKind::Directory)
    })
}

struct Store(Arc<Frozen>);

#[async_trait]
impl SnapshotStore for Store {
    async fn check(&self) -> Result<()> {
        let (Some(base), taken) = (self.0.base.clone(), self.0.taken) else { return Ok(()) };
        blocking::to_the_end(move || base.check_unchanged_since(taken)).await
    }

    async fn save(&self, file: &Path) -> Result<()> {
        let (frozen, file) = (self.0.clone(), file.to_owned());
        blocking::to_the_end(move || {
            write::save(&frozen, &file)
                .map_err(|error| Error::io("save the snapshot to", file, error))
        })
        .await
    }
}

/// Takes and restores the snapshots of one sandbox.
pub(crate) struct Snapshots {
    workspace: Workspace,
    collector: Collector,
    base: OnceCell<Arc<Base>>,
}

impl Snapshots {
    pub(crate) fn new(workspace: &Workspace, collector: Collector) -> Self {
        Self { workspace: workspace.clone(), collector, base: OnceCell::new() }
    }

    fn check_isolated(&self) -> Result<()> {
        let WorkspaceSource::ReadWrite(_) = self.workspace.source() else { return Ok(()) };
        let reason = "a read-write workspace is the host's own directory, and has no snapshots; use copy-on-write";
        Err(Error::invalid("request", reason))
    }

    pub(crate) async fn take(&self) -> Result<Snapshot> {
        self.check_isolated()?;
        let (source, parent) = (self.workspace.source(), self.collector.spool.clone());
        let base = match self.collector.origin.clone() {
            None => None,
            Some(origin) => {
                // A clone goes with its sandbox.
                let (is_clone, workspace) =
                    (matches!(source, WorkspaceSource::Git(_)), self.workspace.clone());
                let make = move || match is_clone {
                    true => Base::copy_of(&origin, &workspace, &parent).map(Arc::new),
                    false => Ok(Arc::new(Base::borrowed(origin))),
                };
                Some(self.base.get_or_try_init(|| blocking::to_the_end(make)).await?.clone())
            }
        };
        let start = match (source, base.as_ref().map(|base| base.origin.root())) {
            (_, None) => Workspace::empty(),
            (WorkspaceSource::ReadOnly(_), Some(root)) => Workspace::read_only(root),
            (_, Some(root)) => Workspace::copy_on_write(root),
        };
        let start =
            self.workspace.patterns().iter().fold(start.at(self.workspace.path()), Workspace::hide);
        let frozen = blocking::cancellable(capture::capture(self.collector.clone(), base)).await?;
        Ok(Snapshot::new(start, Arc::new(Store(Arc::new(frozen)))))
    }

    pub(crate) async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        self.check_isolated()?;
        let store: &dyn Any = &**snapshot.store();
        let own = self.base.get().map(|base| &base.origin).or(self.collector.origin.as_ref());
        let fits = |store: &&Store| {
            store.0.base.as_ref().map(|base| base.origin.root()) == own.map(|origin| origin.root())
        };
        let Some(Store(frozen)) = store.downcast_ref().filter(fits) else {
            let reason = "it started from another workspace; give it to Workspace::from_snapshot";
            return Err(Error::invalid("snapshot", reason));
        };
        // This sandbox's own snapshots must keep a directory of that snapshot's alive.
        if let Some((base, origin)) = frozen.base.as_ref().zip(self.collector.origin.clone()) {
            self.base.set(Arc::new(base.seen_as(origin))).ok();
        }
        blocking::cancellable(replay::replay(self.collector.clone(), frozen.clone())).await
    }
}
