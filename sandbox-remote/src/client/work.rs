//! Changes and snapshots whose content the server holds.

use std::any::Any;
use std::collections::BTreeMap;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use cofferdam_leftovers::{Readers, write_whole};
use cofferdam_runtime::backend::{ChangeStore, CopyOptions, SnapshotStore};
use cofferdam_runtime::encoding::{Encode, Encoded};
use cofferdam_runtime::{
    Applied, ApplyOptions, Changes, Error, LineCounts, Result, Snapshot, Workspace, async_trait,
};
use cofferdam_workspace::blocking::run_blocking;

use super::files::absolute;
use super::link::{Link, OnServer};
use crate::protocol::{LineCountsByPath, Request, WorkRequest};

pub(super) async fn changes(link: &Link, request: WorkRequest) -> Result<Changes> {
    let (store, (changes, refs, notes)) = link.hold(Request::Work(request)).await?;
    Ok(Changes::new(changes, Arc::new(store)).with_refs(refs).with_notes(notes))
}

pub(super) async fn in_json<T: serde::de::DeserializeOwned>(
    link: &Link,
    request: WorkRequest,
) -> Result<T> {
    let json: String = link.call(Request::Work(request)).await?;
    serde_json::from_str(&json).map_err(Error::other)
}

pub(super) async fn snapshot(link: &Link, options: CopyOptions) -> Result<Snapshot> {
    let request = Request::Work(WorkRequest::Snapshot(options));
    let (store, left_out) = link.hold(request).await?;
    let snapshot = Snapshot::new(Workspace::empty(), Arc::new(store));
    Ok(snapshot.with_left_out(Vec::<PathBuf>::decode(left_out)))
}

pub(super) async fn restore(link: &Link, snapshot: &Snapshot) -> Result<()> {
    let store: &dyn Any = &**snapshot.store();
    let own =
        store.downcast_ref::<OnServer>().filter(|store| store.link.shares_connection_with(link));
    let Some(store) = own else {
        let reason = "it was not taken over this connection; give it to Workspace::from_snapshot";
        return Err(Error::invalid("snapshot", reason));
    };
    link.call(Request::Work(WorkRequest::Restore(store.handle))).await
}

impl OnServer {
    /// `name` is what to call the destination in an error.
    async fn download_to<W: Write + Send + 'static>(
        &self,
        request: WorkRequest,
        mut out: W,
        name: &Path,
    ) -> Result<W> {
        let (mut piece, mut call): (Bytes, _) = self.link.open(Request::Work(request)).await?;
        loop {
            let is_last = piece.is_empty();
            let name = name.to_owned();
            out = run_blocking(move || {
                let written = if is_last { out.flush() } else { out.write_all(&piece) };
                written.map(|()| out).map_err(|error| Error::io("write", name, error))
            })
            .await?;
            if is_last {
                return Ok(out);
            }
            piece = call.next().await?;
        }
    }

    /// A regular file gets its name only when it is whole.
    async fn download_file(&self, request: WorkRequest, path: &Path) -> Result<()> {
        let failed = |error| Error::io("create a file in", std::env::temp_dir(), error);
        let spool = tempfile::tempfile().map_err(failed)?;
        let mut spool = self.download_to(request, spool, path).await?;
        let path = path.to_owned();
        run_blocking(move || {
            let fill = |mut file: &std::fs::File| {
                spool.rewind()?;
                io::copy(&mut spool, &mut file).map(drop)
            };
            write_whole(&path, Readers::Any, fill).map_err(|error| Error::io("write", path, error))
        })
        .await
    }
}

#[async_trait]
impl ChangeStore for OnServer {
    async fn save_patch(&self, file: &Path, options: &ApplyOptions) -> Result<()> {
        self.download_file(WorkRequest::Patch(self.handle, options.clone()), file).await
    }

    async fn write_patch(&self, out: Box<dyn Write + Send>, options: &ApplyOptions) -> Result<()> {
        let request = WorkRequest::Patch(self.handle, options.clone());
        self.download_to(request, out, "the patch".as_ref()).await.map(drop)
    }

    async fn write_commits(&self, out: Box<dyn Write + Send>) -> Result<()> {
        self.download_to(WorkRequest::Commits(self.handle), out, "the commits".as_ref())
            .await
            .map(drop)
    }

    async fn line_counts(&self, options: &ApplyOptions) -> Result<BTreeMap<PathBuf, LineCounts>> {
        let request = WorkRequest::LineCounts(self.handle, options.clone());
        let counts: LineCountsByPath = self.link.call(Request::Work(request)).await?;
        Ok(counts.into_iter().map(|(path, count)| (PathBuf::decode(path), count)).collect())
    }

    async fn digests(&self) -> Result<BTreeMap<PathBuf, String>> {
        let digests: Vec<(Encoded, String)> =
            self.link.call(Request::Work(WorkRequest::Digests(self.handle))).await?;
        Ok(digests.into_iter().map(|(path, digest)| (PathBuf::decode(path), digest)).collect())
    }

    async fn apply(&self, directory: &Path, options: &ApplyOptions) -> Result<Applied> {
        let request = WorkRequest::Apply(self.handle, absolute(directory)?, options.clone());
        self.link.call(Request::Work(request)).await
    }
}

#[async_trait]
impl SnapshotStore for OnServer {
    async fn save(&self, file: &Path) -> Result<()> {
        self.download_file(WorkRequest::DownloadSnapshot(self.handle), file).await
    }

    async fn download(&self) -> Result<Option<Snapshot>> {
        let failed = |error| Error::io("create a file in", std::env::temp_dir(), error);
        let file = tempfile::NamedTempFile::with_prefix("cofferdam.").map_err(failed)?;
        let file = self
            .download_to(WorkRequest::DownloadSnapshot(self.handle), file, "the snapshot".as_ref())
            .await?;
        cofferdam_workspace::open_snapshot(file.path()).await.map(Some)
    }
}
