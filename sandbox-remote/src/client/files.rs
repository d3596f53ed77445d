//! The files of a served sandbox.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use cofferdam_core::backend::{FileSink, FileSource, Files};
use cofferdam_core::encoding::{Encode, Encoded};
use cofferdam_core::{Error, Metadata, Result, Transfer, async_trait};

use super::link::{Link, OpenCall};
use crate::protocol::{FileRequest, Handle, Request};

/// The server has another working directory than we have.
pub(super) fn absolute(host: &Path) -> Result<PathBuf> {
    std::path::absolute(host).map_err(|error| Error::io("find", host, error))
}

#[async_trait]
impl Files for Link {
    async fn read(&self, path: &Path, offset: u64, length: u64) -> Result<Vec<u8>> {
        let content: Bytes =
            self.call(Request::File(path.into(), FileRequest::Read { offset, length })).await?;
        Ok(content.into())
    }

    async fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.call(Request::File(path.into(), FileRequest::Write(Bytes::copy_from_slice(content))))
            .await
    }

    async fn stat(&self, path: &Path) -> Result<Metadata> {
        self.call(Request::File(path.into(), FileRequest::Stat)).await
    }

    async fn list(&self, path: &Path) -> Result<Vec<Metadata>> {
        self.call(Request::File(path.into(), FileRequest::List)).await
    }

    async fn remove(&self, path: &Path) -> Result<()> {
        self.call(Request::File(path.into(), FileRequest::Remove)).await
    }

    async fn copy_in(&self, host: &Path, path: &Path) -> Result<Transfer> {
        self.call(Request::File(path.into(), FileRequest::CopyIn(absolute(host)?))).await
    }

    async fn copy_out(&self, path: &Path, host: &Path) -> Result<Transfer> {
        self.call(Request::File(path.into(), FileRequest::CopyOut(absolute(host)?))).await
    }

    async fn collect(&self, root: &Path, patterns: &[String], host: &Path) -> Result<Transfer> {
        self.call(Request::File(
            root.into(),
            FileRequest::Collect(patterns.into(), absolute(host)?),
        ))
        .await
    }

    async fn append(&self, path: &Path, content: &[u8]) -> Result<()> {
        let request = FileRequest::Append(Bytes::copy_from_slice(content));
        self.call(Request::File(path.into(), request)).await
    }

    async fn create_dir(&self, path: &Path) -> Result<()> {
        self.call(Request::File(path.into(), FileRequest::CreateDirectory)).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.call(Request::File(from.into(), FileRequest::Rename(to.into()))).await
    }

    async fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        self.call(Request::File(path.into(), FileRequest::SetMode(mode))).await
    }

    async fn real_path(&self, path: &Path) -> Result<PathBuf> {
        let real: Encoded = self.call(Request::File(path.into(), FileRequest::RealPath)).await?;
        Ok(PathBuf::decode(real))
    }

    async fn source(&self, path: &Path) -> Result<Box<dyn FileSource>> {
        let ((), call) = self.open(Request::File(path.into(), FileRequest::Source)).await?;
        Ok(Box::new(ServedSource(call)))
    }

    async fn sink(&self, path: &Path) -> Result<Box<dyn FileSink>> {
        let (handle, call) = self.open(Request::File(path.into(), FileRequest::Sink)).await?;
        Ok(Box::new(ServedSink { link: self.clone(), handle, _call: call }))
    }
}

struct ServedSource(OpenCall);

#[async_trait]
impl FileSource for ServedSource {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        self.0.next().await
    }
}

struct ServedSink {
    link: Link,
    handle: Handle,
    _call: OpenCall,
}

#[async_trait]
impl FileSink for ServedSink {
    async fn write(&mut self, piece: Bytes) -> Result<()> {
        self.link.call(Request::Piece(self.handle, Some(piece))).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.link.call(Request::Piece(self.handle, None)).await
    }
}
