//! Changes and snapshots whose content the server holds.

use std::any::Any;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use cofferdam_core::backend::{ChangeStore, SnapshotStore};
use cofferdam_core::encoding::{Encode, Encoded};
use cofferdam_core::{
    Applied, ApplyOptions, Changes, Error, LineCounts, Result, Snapshot, SnapshotOptions,
    Workspace, async_trait,
};
use cofferdam_workspace::blocking::run_blocking;

use super::files::absolute;
use super::link::{Link, OpenCall};
use crate::protocol::{Handle, HeldChanges, LineCountsByPath, Request, WorkRequest};

/// Changes or a snapshot. The server frees them when this is dropped.
struct OnServer {
    link: Link,
    handle: Handle,
    _call: OpenCall,
}

pub(super) async fn changes(link: &Link) -> Result<Changes> {
    let (held, call): (HeldChanges, _) = link.open(Request::Work(WorkRequest::Changes)).await?;
    let store = OnServer { link: link.clone(), handle: held.handle, _call: call };
    Ok(Changes::new(held.changes, Arc::new(store)).with_refs(held.refs).with_notes(held.notes))
}

pub(super) async fn snapshot(
    link: &Link,
    workspace: &Path,
    options: SnapshotOptions,
) -> Result<Snapshot> {
    let ((handle, left_out), call): ((Handle, Vec<Encoded>), _) =
        link.open(Request::Work(WorkRequest::Snapshot(options))).await?;
    let store = OnServer { link: link.clone(), handle, _call: call };
    let snapshot = Snapshot::new(Workspace::empty().at(workspace), Arc::new(store));
    Ok(snapshot.with_left_out(left_out.into_iter().map(PathBuf::decode).collect()))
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
    async fn download_file(&self, request: WorkRequest, file: &Path) -> Result<()> {
        let failed = |error: io::Error| Error::io("write", file, error);
        if file.metadata().is_ok_and(|found| !found.is_file()) {
            let device = std::fs::File::create(file).map_err(failed)?;
            return self.download_to(request, device, file).await.map(drop);
        }
        let target = file.canonicalize().or_else(|_| std::path::absolute(file)).map_err(failed)?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(".partial-").permissions(PermissionsExt::from_mode(0o666));
        let draft = builder.tempfile_in(target.parent().unwrap_or(&target)).map_err(failed)?;
        let draft = self.download_to(request, draft, file).await?;
        draft.as_file().sync_all().map_err(failed)?;
        draft.persist(target).map(drop).map_err(|error| failed(error.error))
    }
}

#[async_trait]
impl ChangeStore for OnServer {
    async fn patch(&self) -> Result<Vec<u8>> {
        let request = WorkRequest::Patch(self.handle, ApplyOptions::new());
        self.download_to(request, Vec::new(), "the patch".as_ref()).await
    }

    async fn save_patch(&self, file: &Path) -> Result<()> {
        self.save_selected_patch(file, &ApplyOptions::new()).await
    }

    async fn save_selected_patch(&self, file: &Path, options: &ApplyOptions) -> Result<()> {
        self.download_file(WorkRequest::Patch(self.handle, options.clone()), file).await
    }

    async fn write_patch(&self, out: Box<dyn Write + Send>, options: &ApplyOptions) -> Result<()> {
        let request = WorkRequest::Patch(self.handle, options.clone());
        self.download_to(request, out, "the patch".as_ref()).await.map(drop)
    }

    async fn line_counts(&self, options: &ApplyOptions) -> Result<BTreeMap<PathBuf, LineCounts>> {
        let request = WorkRequest::LineCounts(self.handle, options.clone());
        let counts: LineCountsByPath = self.link.call(Request::Work(request)).await?;
        Ok(counts.into_iter().map(|(path, count)| (PathBuf::decode(path), count)).collect())
    }

    async fn apply(&self, directory: &Path, options: &ApplyOptions) -> Result<()> {
        self.apply_selected(directory, options).await.map(drop)
    }

    async fn apply_selected(&self, directory: &Path, options: &ApplyOptions) -> Result<Applied> {
        let request = WorkRequest::Apply(self.handle, absolute(directory)?, options.clone());
        self.link.call(Request::Work(request)).await
    }
}

#[async_trait]
impl SnapshotStore for OnServer {
    async fn check(&self) -> Result<()> {
        self.link.call(Request::Work(WorkRequest::CheckSnapshot(self.handle))).await
    }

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
