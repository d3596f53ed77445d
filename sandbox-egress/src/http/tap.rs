//! Shows the head of a request as it was sent.
//!
//! Given both a `Content-Length` and chunks, hyper drops the length unseen. That is safe, but such a
//! request is an attempt at smuggling, and is better refused.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use hyper::header::{CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING};
use hyper::http::request::Parts;
use memchr::memmem;
use tokio::io::{AsyncRead, ReadBuf};

use super::head::LARGEST_HEAD;
use crate::sync::lock;

/// What has been read since the last response began. Absent while a request is under way.
#[derive(Clone, Default)]
pub(super) struct Tap(Arc<Mutex<Option<Vec<u8>>>>);

impl Tap {
    pub(super) fn open(&self) {
        *lock(&self.0) = Some(Vec::new());
    }

    /// Puts back a length that was dropped.
    pub(super) fn close(&self, head: &mut Parts) {
        let Some(seen) =
            lock(&self.0).take().filter(|_| head.headers.contains_key(TRANSFER_ENCODING))
        else {
            return;
        };
        let Some(start) =
            memmem::find(&seen, format!("{} {} HTTP/", head.method, head.uri).as_bytes())
        else {
            return;
        };
        let mut lines = seen[start..]
            .split(|byte| *byte == b'\n')
            .take_while(|line| !line.trim_ascii().is_empty());
        if lines.any(|line| line.to_ascii_lowercase().starts_with(b"content-length:")) {
            head.headers.insert(CONTENT_LENGTH, HeaderValue::from(0));
        }
    }
}

pub(super) struct Tapped<S>(pub(super) S, pub(super) Tap);

impl<S: AsyncRead + Unpin> AsyncRead for Tapped<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        if let Some(seen) = &mut *lock(&self.1.0) {
            let read = &buffer.filled()[before..];
            seen.extend_from_slice(&read[..read.len().min(LARGEST_HEAD - seen.len())]);
        }
        Poll::Ready(Ok(()))
    }
}

crate::duplex::write_through!(Tapped.0);
