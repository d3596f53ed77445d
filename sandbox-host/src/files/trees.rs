//! The guest's trees, as the workspace crate reaches them from threads that may block.

use cofferdam_image::Observer;
use std::future::Future;
use std::path::{Path, PathBuf};

use cofferdam_runtime::{Error, Result};
use cofferdam_wire::{self as wire, OsBytes, PARTIAL_PREFIX, Request};
use cofferdam_workspace::blocking::Job;
use cofferdam_workspace::{Entry, EntryKind, EntrySink, Outgoing, SandboxFiles, Timestamp};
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

impl SandboxFiles for GuestFiles {
    fn list(&self, root: &Path, job: &Job) -> Result<Vec<Entry>> {
        let root = &self.gate.real_path(root);
        let purpose = Purpose("list the changes in", root.into());
        let stream = self.channel.open(&Request::Changes(OsBytes::new(root)), purpose)?;
        let is_partial = |entry: &Entry| {
            let name = entry.path.file_name().unwrap_or_default().as_encoded_bytes();
            matches!(entry.kind, EntryKind::WrittenFile { .. })
                && name.starts_with(PARTIAL_PREFIX.as_bytes())
        };
        let entries = block_on(job, listing(stream))?.into_iter().map(from_wire);
        Ok(entries.filter(|entry| !is_partial(entry)).collect())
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
