//! The requests on files.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use cofferdam_core::encoding::Encode;
use cofferdam_core::{Error, Result};
use tokio::io::AsyncWriteExt;

use super::connection::{Exchange, Held};
use crate::protocol::{FileRequest, Handle};

pub(super) async fn answer(
    exchange: &mut Exchange,
    path: &Path,
    request: FileRequest,
) -> Result<()> {
    let sandbox = exchange.served.sandbox.clone();
    if matches!(
        request,
        FileRequest::CopyIn(_) | FileRequest::CopyOut(_) | FileRequest::Collect(..)
    ) {
        exchange.check_host_grant()?;
    }
    match request {
        FileRequest::Read { offset, length } => {
            exchange.reply(Bytes::from(sandbox.read_range(path, offset, length).await?)).await
        }
        FileRequest::Write(content) => {
            sandbox.write(path, content).await?;
            exchange.reply(()).await
        }
        FileRequest::Stat => exchange.reply(sandbox.stat(path).await?).await,
        FileRequest::List => exchange.reply(sandbox.list(path).await?).await,
        FileRequest::Remove => {
            sandbox.remove(path).await?;
            exchange.reply(()).await
        }
        FileRequest::CopyIn(host) => exchange.reply(sandbox.copy_in(host, path).await?).await,
        FileRequest::CopyOut(host) => exchange.reply(sandbox.copy_out(path, host).await?).await,
        FileRequest::Collect(patterns, host) => {
            exchange.reply(sandbox.collect(patterns, host).await?).await
        }
        FileRequest::Append(content) => {
            sandbox.append(path, content).await?;
            exchange.reply(()).await
        }
        FileRequest::CreateDirectory => {
            sandbox.create_dir(path).await?;
            exchange.reply(()).await
        }
        FileRequest::Rename(to) => {
            sandbox.rename(path, to).await?;
            exchange.reply(()).await
        }
        FileRequest::SetMode(mode) => {
            sandbox.set_mode(path, mode).await?;
            exchange.reply(()).await
        }
        FileRequest::RealPath => exchange.reply(sandbox.real_path(path).await?.encode()).await,
        FileRequest::Source => {
            let mut source = sandbox.files().source(path).await?;
            exchange.reply(()).await?;
            while let Some(piece) = source.next().await? {
                exchange.reply(Some(piece)).await?;
            }
            exchange.reply(None::<Bytes>).await
        }
        FileRequest::Sink => {
            let writer = sandbox.writer(path).await?;
            let handle = exchange.hold(Held::File(Arc::new(writer.into())));
            exchange.reply(handle).await
        }
    }
}

pub(super) async fn take_piece(
    exchange: &mut Exchange,
    handle: Handle,
    piece: Option<Bytes>,
) -> Result<()> {
    let writer = exchange.connection.get(handle, |held| match held {
        Held::File(writer) => Some(writer.clone()),
        _ => None,
    })?;
    let mut writer = writer.lock().await;
    let written = match piece {
        Some(piece) => writer.write_all(&piece).await,
        None => writer.shutdown().await,
    };
    written.map_err(|error| error.downcast().unwrap_or_else(|other| Error::Other(other.into())))?;
    exchange.reply(()).await
}
