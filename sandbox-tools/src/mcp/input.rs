//! Bounds the client's messages, and notices when they end.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::watch;

const LONGEST_MESSAGE: usize = 32 << 20;

pub(super) struct Input<R> {
    reader: R,
    line_length: usize,
    ending: watch::Sender<Option<Result<(), String>>>,
}

pub(super) struct Ended(watch::Receiver<Option<Result<(), String>>>);

pub(super) fn watch<R>(reader: R) -> (Input<R>, Ended) {
    let (ending, ended) = watch::channel(None);
    (Input { reader, line_length: 0, ending }, Ended(ended))
}

impl Ended {
    pub(super) async fn wait(&self) {
        // A sender that is gone also means that the input has ended.
        self.0.clone().wait_for(Option::is_some).await.ok();
    }

    pub(super) fn fault(&self) -> Option<String> {
        self.0.borrow().clone()?.err()
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for Input<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let has_room = buffer.remaining() > 0;
        let mut result = ready!(Pin::new(&mut self.reader).poll_read(context, buffer));
        let new = &buffer.filled()[before..];
        self.line_length =
            memchr::memrchr(b'\n', new).map_or(self.line_length + new.len(), |end| new.len() - end);
        if self.line_length > LONGEST_MESSAGE {
            result = Err(io::Error::other("it exceeds 32 MiB"));
        }
        if result.is_err() || (new.is_empty() && has_room) {
            self.ending.send_replace(Some(result.as_ref().copied().map_err(ToString::to_string)));
            buffer.set_filled(before);
        }
        Poll::Ready(result)
    }
}
