//! The requests on files.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use cofferdam_runtime::backend::{FileAnswer, FileOperation};
use cofferdam_runtime::{Error, Result};

use super::connection::{Exchange, Held};
use crate::protocol::Handle;

pub(super) async fn answer(
    exchange: &mut Exchange,
    path: &Path,
    mut operation: FileOperation,
) -> Result<()> {
    if operation.host_path().is_some() {
        exchange.check_host_grant()?;
    }
    match exchange.served.sandbox.file(path, operation).await? {
        FileAnswer::Source(mut source) => {
            exchange.reply(()).await?;
            while let Some(piece) = source.next().await? {
                exchange.reply(Some(piece)).await?;
            }
            exchange.reply(None::<Bytes>).await
        }
        FileAnswer::Sink(sink) => {
            let handle = exchange.hold(Held::File(Arc::new(Some(sink).into())));
            exchange.reply(handle).await
        }
        answer => exchange.reply(answer).await,
    }
}

pub(super) async fn take_piece(
    exchange: &mut Exchange,
    handle: Handle,
    piece: Option<Bytes>,
) -> Result<()> {
    let slot = exchange.connection.get(handle, |held| match held {
        Held::File(slot) => Some(slot.clone()),
        _ => None,
    })?;
    let mut slot = slot.lock().await;
    // The sink is put back only after a piece that went in whole, so a file with a gap is never finished.
    let mut sink = slot
        .take()
        .ok_or_else(|| Error::invalid("request", "the file is finished, or has failed"))?;
    match piece {
        Some(piece) => {
            sink.write(piece).await?;
            *slot = Some(sink);
        }
        None => sink.finish().await?,
    }
    exchange.reply(()).await
}
