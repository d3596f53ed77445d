//! The files of a served sandbox.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use cofferdam_runtime::backend::{FileAnswer, FileOperation, FileSink, FileSource};
use cofferdam_runtime::{Error, Result, async_trait};

use super::link::{Link, OnServer, OpenCall};
use crate::protocol::Request;

/// The server has another working directory than we have.
pub(super) fn absolute(host: &Path) -> Result<PathBuf> {
    std::path::absolute(host).map_err(|error| Error::io("find", host, error))
}

pub(super) async fn perform(
    link: &Link,
    path: &Path,
    mut operation: FileOperation,
) -> Result<FileAnswer> {
    if let Some(host) = operation.host_path() {
        *host = absolute(host)?;
    }
    let request = |operation| Request::File(path.into(), operation);
    match operation {
        FileOperation::OpenReader => {
            let ((), call) = link.open(request(operation)).await?;
            Ok(FileAnswer::Source(Box::new(ServedSource(call))))
        }
        FileOperation::OpenWriter => {
            let (sink, ()) = link.hold(request(operation)).await?;
            Ok(FileAnswer::Sink(Box::new(sink)))
        }
        _ => link.call(request(operation)).await,
    }
}

struct ServedSource(OpenCall);

#[async_trait]
impl FileSource for ServedSource {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        self.0.next().await
    }
}

#[async_trait]
impl FileSink for OnServer {
    async fn write(&mut self, piece: Bytes) -> Result<()> {
        self.link.call(Request::Piece(self.handle, Some(piece))).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.link.call(Request::Piece(self.handle, None)).await
    }
}
