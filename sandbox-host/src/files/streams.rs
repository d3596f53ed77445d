//! A request to read or to write a file, as a stream of pieces.

use cofferdam_runtime::backend::{FileSink, FileSource};
use cofferdam_runtime::{Bytes, Result, async_trait};
use cofferdam_wire::{Event, Lane};

use crate::channel::{Incoming, Stream};

#[async_trait]
impl FileSource for Stream {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        match Stream::next(self).await? {
            Incoming::Content(piece) => Ok(Some(piece)),
            Incoming::Event(Event::Done) => Ok(None),
            _ => Err(self.unexpected()),
        }
    }
}

#[async_trait]
impl FileSink for Stream {
    async fn write(&mut self, piece: Bytes) -> Result<()> {
        self.send(Lane::Content, &piece).await
    }

    async fn finish(mut self: Box<Self>) -> Result<()> {
        Stream::finish(&mut self).await
    }
}
