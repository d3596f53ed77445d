//! The requests on changes and snapshots.

use bytes::Bytes;
use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_runtime::encoding::Encode;
use cofferdam_runtime::{Changes, Error, Result, Snapshot};
use cofferdam_workspace::WorkStore;
use tokio::io::AsyncReadExt;

use super::connection::{Exchange, Held};
use crate::protocol::{Handle, LineCountsByPath, WorkRequest};

const PIECE: usize = 128 << 10;
const FILE: &str = "content";

pub(super) async fn answer(exchange: &mut Exchange, request: WorkRequest) -> Result<()> {
    let sandbox = exchange.served.sandbox.clone();
    match request {
        WorkRequest::Changes => lend(exchange, sandbox.changes().await?).await,
        WorkRequest::ChangesWithoutIgnored => {
            lend(exchange, sandbox.changes_without_ignored().await?).await
        }
        WorkRequest::ChangesIn(step) => lend(exchange, sandbox.changes_in(step).await?).await,
        WorkRequest::History => exchange.reply(json(sandbox.history().await?)?).await,
        WorkRequest::Rewind(step) => {
            exchange.finish(async move { json(sandbox.rewind(step).await?) }).await
        }
        WorkRequest::Revert(step) => {
            exchange.finish(async move { json(sandbox.revert(step).await?) }).await
        }
        WorkRequest::SaveFork(step) => {
            exchange.check_host_grant()?;
            let unsaved = || Error::invalid("request", "the sandbox saves its work in no store");
            let store =
                WorkStore::open(sandbox.info().spec().work().store.as_ref().ok_or_else(unsaved)?)?;
            exchange.reply(store.save_fork(&*sandbox, step).await?).await
        }
        WorkRequest::ChangedFiles => exchange.reply(sandbox.changed_files().await?).await,
        WorkRequest::Patch(handle, options) => {
            let place = temporary_place()?;
            changes(exchange, handle)?.select(&options).save_patch(place.path().join(FILE)).await?;
            send_file(exchange, &place).await
        }
        WorkRequest::Commits(handle) => {
            let place = temporary_place()?;
            let path = place.path().join(FILE);
            let file =
                std::fs::File::create(&path).map_err(|error| Error::io("create", path, error))?;
            changes(exchange, handle)?.write_commits(file).await?;
            send_file(exchange, &place).await
        }
        WorkRequest::LineCounts(handle, options) => {
            let counts = changes(exchange, handle)?.select(&options).line_counts().await?;
            let counts: LineCountsByPath =
                counts.into_iter().map(|(path, count)| (path.encode(), count)).collect();
            exchange.reply(counts).await
        }
        WorkRequest::Digests(handle) => {
            let digests = changes(exchange, handle)?.store().digests().await?;
            let digests: Vec<_> =
                digests.into_iter().map(|(path, it)| (path.encode(), it)).collect();
            exchange.reply(digests).await
        }
        WorkRequest::Apply(handle, directory, mut options) => {
            exchange.check_host_grant()?;
            // A client that may not answer requests may not bring its own answer either.
            if exchange.connection.server.approvals.is_none() {
                options.take_approver();
            }
            let changes = changes(exchange, handle)?;

            exchange.finish(async move { changes.apply(directory, &options).await }).await
        }
        WorkRequest::Snapshot(options) => {
            let snapshot = sandbox.take_snapshot(options).await?;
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
        WorkRequest::Sync(options) => {
            exchange.check_host_grant()?;

            exchange.finish(async move { sandbox.sync(&options).await }).await
        }
        WorkRequest::NeedsSync => {
            exchange.check_host_grant()?;
            exchange.reply(sandbox.needs_sync().await?).await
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

fn json(value: impl serde::Serialize) -> Result<String> {
    serde_json::to_string(&value).map_err(Error::other)
}

async fn lend(exchange: &mut Exchange, changes: Changes) -> Result<()> {
    let handle = exchange.hold(Held::Changes(changes.clone()));
    exchange.reply((handle, (changes.all(), changes.refs(), changes.notes()))).await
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
fn temporary_place() -> Result<OwnedDirectory> {
    OwnedDirectory::new(&temporary_directory(), "download")
}

async fn send_file(exchange: &mut Exchange, place: &OwnedDirectory) -> Result<()> {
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
