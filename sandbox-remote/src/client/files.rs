//! The files of a served sandbox.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use cofferdam_core::backend::Files;
use cofferdam_core::{Error, Metadata, Result, Transfer, async_trait};

use super::link::Link;
use crate::protocol::{FileRequest, Request};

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
}
