//! The requests on changes and snapshots.

use bytes::Bytes;
use cofferdam_core::encoding::Encode;
use cofferdam_core::remote::all_changes;
use cofferdam_core::{Changes, Error, Result, Snapshot};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;

use super::connection::{Exchange, Held};
use crate::protocol::{Handle, HeldChanges, LineCountsByPath, WorkRequest};

const PIECE: usize = 128 << 10;
const FILE: &str = "content";

pub(super) async fn answer(exchange: &mut Exchange, request: WorkRequest) -> Result<()> {
    let sandbox = exchange.served.sandbox.clone();
    match request {
        WorkRequest::Changes => {
            let changes = sandbox.changes().await?;
            let described = HeldChanges {
                changes: all_changes(&changes),
                refs: changes.refs().into(),
                notes: changes.notes().into(),
                handle: exchange.hold(Held::Changes(changes)),
            };
            exchange.reply(described).await
        }
        WorkRequest::ChangedFiles => exchange.reply(sandbox.changed_files().await?).await,
        WorkRequest::Patch(handle, options) => {
            let place = temporary_place()?;
            changes(exchange, handle)?.save_patch_with(place.path().join(FILE), &options).await?;
            send_file(exchange, &place).await
        }
        WorkRequest::LineCounts(handle, options) => {
            let counts = changes(exchange, handle)?.line_counts(&options).await?;
            let counts: LineCountsByPath =
                counts.into_iter().map(|(path, count)| (path.encode(), count)).collect();
            exchange.reply(counts).await
        }
        WorkRequest::Apply(handle, directory, options) => {
            exchange.check_host_grant()?;
            let changes = changes(exchange, handle)?;
            // The apply's last record must be written even if the client vanishes.
            let applied =
                tokio::spawn(async move { changes.apply(directory, &options).await }).await;
            exchange.reply(applied.map_err(|error| Error::Other(error.into()))??).await
        }
        WorkRequest::Snapshot(options) => {
            let snapshot = sandbox.snapshot_with(options).await?;
            let left_out: Vec<_> = snapshot.left_out().iter().map(Encode::encode).collect();
            let handle = exchange.hold(Held::Snapshot(snapshot));
            exchange.reply((handle, left_out)).await
        }
        WorkRequest::SaveSystemLayer(file) => {
            exchange.check_host_grant()?;
            exchange.reply(sandbox.save_system_layer(&file).await?).await
        }
        WorkRequest::LoadSystemLayer(file) => {
            exchange.check_host_grant()?;
            sandbox.load_system_layer(&file).await?;
            exchange.reply(()).await
        }
        WorkRequest::CheckSnapshot(handle) => {
            snapshot(exchange, handle)?.store().check().await?;
            exchange.reply(()).await
        }
        WorkRequest::DownloadSnapshot(handle) => {
            let place = temporary_place()?;
            snapshot(exchange, handle)?.save(place.path().join(FILE)).await?;
            send_file(exchange, &place).await
        }
        WorkRequest::Restore(handle) => {
            sandbox.restore(&snapshot(exchange, handle)?).await?;
            exchange.reply(()).await
        }
    }
}

fn changes(exchange: &Exchange, handle: Handle) -> Result<Changes> {
    exchange.connection.get(handle, |held| match held {
        Held::Changes(changes) => Some(changes.clone()),
        _ => None,
    })
}

fn snapshot(exchange: &Exchange, handle: Handle) -> Result<Snapshot> {
    exchange.connection.get(handle, |held| match held {
        Held::Snapshot(snapshot) => Some(snapshot.clone()),
        _ => None,
    })
}

/// Content goes through a file, so that a slow client holds up no thread.
fn temporary_place() -> Result<TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let place = tempfile::Builder::new().prefix("cofferdam.").permissions(private).tempdir();
    place.map_err(|error| Error::io("create a directory in", std::env::temp_dir(), error))
}

async fn send_file(exchange: &mut Exchange, place: &TempDir) -> Result<()> {
    let path = place.path().join(FILE);
    let failed = |error| Error::io("read", &path, error);
    let mut file = tokio::fs::File::open(&path).await.map_err(failed)?;
    // With no name, the file goes even if this process is killed. Else it goes with its directory.
    std::fs::remove_file(&path).ok();
    let mut buffer = vec![0; PIECE];
    loop {
        let count = file.read(&mut buffer).await.map_err(failed)?;
        exchange.reply(Bytes::copy_from_slice(&buffer[..count])).await?;
        if count == 0 {
            return Ok(());
        }
    }
}
