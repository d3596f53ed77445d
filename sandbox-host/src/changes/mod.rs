//! Works out what changed, by comparing what the guest reports with the host's directory.

mod apply;
mod binary_patch;
mod candidates;
mod compare;
mod fetch;
pub(crate) mod journal;
mod mirror;
mod node;
mod patch;
pub(crate) mod spool;
mod store;

use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use candidates::Candidates;
use cofferdam_core::backend::Spec;
use cofferdam_core::{Result, WorkspaceSource};
use cofferdam_wire::{OsBytes, Request};
pub(crate) use compare::is_edited_on_host;
pub(crate) use fetch::Item;
pub(crate) use mirror::Mirror;
use spool::Spool;
pub(crate) use store::Shared;
use store::Store;

use crate::blocking;
use crate::channel::Purpose;
use crate::files::{GuestFiles, listing};
use crate::workspace::Origin;

/// How much to find out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// Only as much content as it takes to tell whether a file changed.
    Names,
    /// All that a patch or an apply needs.
    Content,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Isolated,
    ReadOnly,
    /// The sandbox writes the host's directory, so the original content is gone.
    Direct,
}

#[derive(Clone)]
pub(crate) struct Collector {
    pub(crate) files: GuestFiles,
    pub(crate) origin: Option<Arc<Origin>>,
    pub(crate) workspace: PathBuf,
    mode: Mode,
    pub(crate) spool: PathBuf,
}

impl Collector {
    pub(crate) fn new(
        spec: &Spec,
        files: GuestFiles,
        origin: Option<Arc<Origin>>,
        spool: PathBuf,
    ) -> Self {
        let mode = match spec.workspace().source() {
            WorkspaceSource::ReadOnly(_) => Mode::ReadOnly,
            WorkspaceSource::ReadWrite(_) => Mode::Direct,
            _ => Mode::Isolated,
        };
        Self { files, origin, workspace: spec.workspace().path().into(), mode, spool }
    }

    pub(crate) async fn collect(&self, detail: Detail) -> Result<Store> {
        self.collect_among(detail, |_| {}).await
    }

    /// Every path that may differ from the host's.
    pub(crate) async fn candidates(&self) -> Result<Candidates> {
        if self.mode == Mode::ReadOnly {
            return Ok(Candidates::new());
        }
        let (request, channel) =
            (Request::Changes(OsBytes::new(&self.workspace)), &self.files.channel);
        let stream =
            channel.open(&request, Purpose("list the changes in", self.workspace.clone()))?;
        candidates::find(listing(stream).await?, self.origin.as_deref())
            .map_err(|what| channel.breach(what))
    }

    /// `narrow` may take out the paths that are of no interest.
    async fn collect_among(
        &self,
        detail: Detail,
        narrow: impl FnOnce(&mut Candidates),
    ) -> Result<Store> {
        let mut store = Store {
            differences: Vec::new(),
            spool: Spool::new(self.spool.clone()),
            origin: self.origin.clone(),
            is_direct: self.mode == Mode::Direct,
        };
        let mut candidates = self.candidates().await?;
        narrow(&mut candidates);
        if candidates.is_empty() {
            return Ok(store);
        }
        let collector = self.clone();
        blocking::cancellable(async move {
            store.differences = match collector.mode {
                Mode::Direct => compare::without_content(candidates, collector.origin.as_deref()),
                _ => {
                    compare::with_content(&collector, candidates, detail, &mut store.spool).await?
                }
            };
            Ok(store)
        })
        .await
    }
}
