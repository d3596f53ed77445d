//! Reading and writing files of any size in bounded memory.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Result;
use crate::backend::{FileSink, FileSource};

/// The most that one write takes, and so holds in memory.
const LARGEST_PIECE: usize = 256 << 10;

type Step<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// An open file of a sandbox, from [`reader`](crate::Sandbox#method.reader).
///
/// An `io::Error` from it has the cause's kind, and holds the [`Error`](crate::Error) itself.
pub struct FileReader {
    unread: Bytes,
    state: Reading,
}

enum Reading {
    Waiting(Step<Option<(Bytes, Box<dyn FileSource>)>>),
    Ended,
    Failed,
}

impl Reading {
    fn next_of(mut source: Box<dyn FileSource>) -> Self {
        Self::Waiting(Box::pin(async move {
            let piece = source.next().await?;
            Ok(piece.map(|piece| (piece, source)))
        }))
    }
}

impl FileReader {
    /// Waits for the first piece, so that a missing file is an error here and not in the first read.
    pub(crate) async fn open(mut source: Box<dyn FileSource>) -> Result<Self> {
        Ok(match source.next().await? {
            Some(unread) => Self { unread, state: Reading::next_of(source) },
            None => Self { unread: Bytes::new(), state: Reading::Ended },
        })
    }
}

impl AsyncRead for FileReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            let step = match &mut self.state {
                Reading::Waiting(step) => ready!(step.as_mut().poll(context)),
                Reading::Ended => return Poll::Ready(Ok(())),
                Reading::Failed => return Poll::Ready(Err(failed_earlier())),
            };
            self.state = Reading::Failed;
            match step? {
                Some((piece, source)) => {
                    self.unread = piece;
                    self.state = Reading::next_of(source);
                }
                None => self.state = Reading::Ended,
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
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

impl fmt::Debug for FileReader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("FileReader").finish_non_exhaustive()
    }
}

impl fmt::Debug for FileWriter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("FileWriter").finish_non_exhaustive()
    }
}
