//! Reading and writing files of any size in bounded memory.

use futures_util::stream::{self, BoxStream, StreamExt};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio_util::io::StreamReader;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Result;

/// The most that one write takes, and so holds in memory.
const LARGEST_PIECE: usize = 256 << 10;

type Step<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// An open file of a sandbox, from [`reader`](crate::Sandbox#method.reader).
///
/// An `io::Error` from it has the cause's kind, and holds the [`Error`](crate::Error) itself.
pub struct FileReader(StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>);

impl FileReader {
    /// Waits for the first piece, so that a missing file is an error here and not in the first read.
    pub(crate) async fn open(mut source: Box<dyn FileSource>) -> Result<Self> {
        let Some(first) = source.next().await? else {
            return Ok(Self(StreamReader::new(stream::empty().boxed())));
        };
        let rest = stream::unfold(Some(source), async |source| {
            let Some(mut source) = source else { return Some((Err(failed_earlier()), None)) };
            match source.next().await {
                Ok(piece) => Some((Ok(piece?), Some(source))),
                Err(error) => Some((Err(error.into()), None)),
            }
        });
        Ok(Self(StreamReader::new(stream::iter([Ok(first)]).chain(rest.fuse()).boxed())))
    }
}

impl AsyncRead for FileReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

/// New content for a file of a sandbox, from [`writer`](crate::Sandbox#method.writer).
///
/// **The file changes only at [`finish`](Self::finish) or `shutdown`,** and then all at once. A flush
/// does not change it. If the writer fails or is dropped first, the file keeps its old content.
#[must_use = "the file changes only when the writer is finished"]
pub struct FileWriter(Writing);

enum Writing {
    Ready(Box<dyn FileSink>),
    /// The step gives the sink back, unless it was the last.
    Waiting(Step<Option<Box<dyn FileSink>>>),
    Finished,
    Failed,
}

impl FileWriter {
    pub(crate) fn new(sink: Box<dyn FileSink>) -> Self {
        Self(Writing::Ready(sink))
    }

    /// Puts all that was written in the file's place.
    pub async fn finish(mut self) -> io::Result<()> {
        std::future::poll_fn(|context| Pin::new(&mut self).poll_shutdown(context)).await
    }

    fn poll_settled(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let step = match &mut self.0 {
            Writing::Waiting(step) => ready!(step.as_mut().poll(context)),
            Writing::Failed => return Poll::Ready(Err(failed_earlier())),
            Writing::Ready(_) | Writing::Finished => return Poll::Ready(Ok(())),
        };
        self.0 = Writing::Failed;
        self.0 = step?.map_or(Writing::Finished, Writing::Ready);
        Poll::Ready(Ok(()))
    }

    /// Once it has settled, a writer is either ready or finished.
    fn take_sink(&mut self) -> Option<Box<dyn FileSink>> {
        match std::mem::replace(&mut self.0, Writing::Finished) {
            Writing::Ready(sink) => Some(sink),
            _ => None,
        }
    }
}

impl AsyncWrite for FileWriter {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_settled(context))?;
        let Some(mut sink) = self.take_sink() else {
            let cause = "the file has been finished";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, cause)));
        };
        let count = data.len().min(LARGEST_PIECE);
        let piece = Bytes::copy_from_slice(&data[..count]);
        self.0 = Writing::Waiting(Box::pin(async move {
            sink.write(piece).await?;
            Ok(Some(sink))
        }));
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_settled(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_settled(context))?;
        if let Some(sink) = self.take_sink() {
            self.0 = Writing::Waiting(Box::pin(async move { sink.finish().await.map(|()| None) }));
        }
        self.poll_settled(context)
    }
}

/// A stream that has failed must never look like one that has reached its end.
fn failed_earlier() -> io::Error {
    io::Error::other("the transfer has failed earlier")
}

cofferdam_core::debug_shows!(FileReader);

cofferdam_core::debug_shows!(FileWriter);

/// The content behind a [`FileReader`].
#[async_trait]
pub trait FileSource: Send {
    /// The next piece, or `None` at the end. It is not called again after the end or an error.
    async fn next(&mut self) -> Result<Option<Bytes>>;
}

/// The file behind a [`FileWriter`]. If it is dropped unfinished, the file must keep
/// its old content.
#[async_trait]
pub trait FileSink: Send {
    /// Adds a piece to the new content.
    async fn write(&mut self, piece: Bytes) -> Result<()>;
    /// Puts the new content in the file's place.
    async fn finish(self: Box<Self>) -> Result<()>;
}
