//! Records the end of a file that is read or written piece by piece.

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::json;

use super::{InUse, Permit};
use crate::Result;
use crate::backend::{FileSink, FileSource};

pub(super) struct Recorded<T> {
    stream: T,
    account: Account,
}

struct Account {
    permit: Option<Permit>,
    bytes: u64,
    _in_use: Option<InUse>,
}

impl<T> Recorded<T> {
    pub(super) fn new(stream: T, permit: Permit, in_use: Option<InUse>) -> Self {
        Self { stream, account: Account { permit: Some(permit), bytes: 0, _in_use: in_use } }
    }
}

impl Account {
    async fn close<T>(&mut self, result: Result<T>) -> Result<T> {
        let Some(permit) = self.permit.take() else { return result };
        let bytes = self.bytes;
        permit.conclude(result, |_| json!({ "bytes": bytes })).await
    }
}

#[async_trait]
impl FileSource for Recorded<Box<dyn FileSource>> {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        match self.stream.next().await {
            Ok(Some(piece)) => {
                self.account.bytes += piece.len() as u64;
                Ok(Some(piece))
            }
            last => self.account.close(last).await,
        }
    }
}

#[async_trait]
impl FileSink for Recorded<Box<dyn FileSink>> {
    async fn write(&mut self, piece: Bytes) -> Result<()> {
        self.account.bytes += piece.len() as u64;
        match self.stream.write(piece).await {
            Ok(()) => Ok(()),
            failed => self.account.close(failed).await,
        }
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        let Self { stream, mut account } = *self;
        account.close(stream.finish().await).await
    }
}
