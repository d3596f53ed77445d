//! The guest's trees, as the workspace crate reaches them from threads that may block.

use cofferdam_image::Observer;
use std::future::Future;
use std::path::{Path, PathBuf};

use cofferdam_runtime::{Error, Result};
use cofferdam_wire::{self as wire, OsBytes, PARTIAL_PREFIX, Request};
use cofferdam_workspace::blocking::Job;
use cofferdam_workspace::{
    Entry, EntryKind, EntrySink, Listing, Outgoing, SandboxFiles, Timestamp,
};
use tokio::runtime::Handle;

use super::upload::Upload;
use super::{Allowance, GuestFiles, listing};
use crate::channel::Purpose;

/// Runs a future on this thread, until it ends or nobody waits for the job any more.
pub(crate) fn block_on<T>(job: &Job, work: impl Future<Output = Result<T>>) -> Result<T> {
    Handle::current().block_on(async {
        tokio::select! {
            biased;
            () = job.abandoned() => Err(Error::Other("it was abandoned".into())),
            result = work => result,
        }
    })
}

impl GuestFiles {
    async fn list_changes(&self, root: &Path, skipped: &[PathBuf]) -> Result<Vec<Entry>> {
        let root = &self.gate.real_path(root);
        let request = Request::Changes {
            root: OsBytes::new(root),
            skipped: skipped.iter().map(OsBytes::new).collect(),
        };
        let stream = self.channel.open(&request, Purpose("list the changes in", root.into()))?;
        let is_partial = |entry: &Entry| {
            let name = entry.path.file_name().unwrap_or_default().as_encoded_bytes();
            matches!(entry.kind, EntryKind::WrittenFile { .. })
                && name.starts_with(PARTIAL_PREFIX.as_bytes())
        };
        let entries = listing(stream).await?.into_iter().map(from_wire);
        Ok(entries.filter(|entry| !is_partial(entry)).collect())
    }

    /// Fills in the entries of each place that the sandbox can write.
    pub(crate) async fn list_all(&self, places: Vec<Listing>) -> Result<Vec<Listing>> {
        let mut listings = Vec::new();
        for place in places {
            match self.list_changes(&place.root, &place.skipped).await {
                Err(error) if place.part.is_shown_read_only(&error) => {}
                entries => listings.push(Listing { entries: entries?, ..place }),
            }
        }
        Ok(listings)
    }
}

impl SandboxFiles for GuestFiles {
    fn list(&self, root: &Path, skipped: &[PathBuf], job: &Job) -> Result<Vec<Entry>> {
        block_on(job, self.list_changes(root, skipped))
    }

    fn fetch(
        &self,
        root: &Path,
        paths: &[PathBuf],
        sink: &mut dyn EntrySink,
        job: &Job,
    ) -> Result<()> {
        // The collector asks for twice the disk limit at most, and files may grow while it does.
        let left = self.largest_transfer.saturating_add(self.largest_transfer / 2);
        let allowance = Allowance { left, is_sparse: true };
        block_on(job, self.fetch_named(&self.gate.real_path(root), paths, sink, allowance))
    }

    fn unpack<'a>(
        &self,
        root: &Path,
        entries: &mut dyn Iterator<Item = Result<Outgoing<'a>>>,
        job: &Job,
    ) -> Result<()> {
        let root = &self.gate.real_path(root);
        let upload = Upload::begin(&self.channel, (Request::Unpack, root), Observer::default())?;
        block_on(job, upload.send_all(entries))
    }

    fn breach(&self, what: String) -> Error {
        self.channel.breach(what)
    }
}

pub(super) fn from_wire(entry: wire::Entry) -> Entry {
    let wire::Entry { path, kind, mode, size, modified: (seconds, nanos), .. } = entry;
    Entry { path: path.as_path().into(), kind, mode, size, time: Timestamp { seconds, nanos } }
}

pub(super) fn to_wire(entry: &Entry) -> wire::Entry {
    let Entry { path, kind, mode, size, time } = entry.clone();
    let modified = (time.seconds, time.nanos);
    wire::Entry { path: OsBytes::new(path), kind, mode, size, modified, owner: (0, 0) }
}
