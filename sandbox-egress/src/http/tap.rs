//! Shows the head of a request as it was sent.
//!
//! Given both a `Content-Length` and chunks, hyper drops the length unseen. That is safe, but such a
//! request is an attempt at smuggling, and is better refused.

use std::sync::Arc;

use hyper::header::{CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING};
use hyper::http::request::Parts;
use memchr::memmem;
use parking_lot::Mutex;

use super::head::LARGEST_HEAD;

/// What has been read since the last response began. Absent while a request is under way.
#[derive(Clone, Default)]
pub(super) struct Tap(Arc<Mutex<Option<Vec<u8>>>>);

impl Tap {
    pub(super) fn open(&self) {
        *self.0.lock() = Some(Vec::new());
    }

    pub(super) fn note(&self, read: &[u8]) {
        if let Some(seen) = &mut *self.0.lock() {
            seen.extend_from_slice(&read[..read.len().min(LARGEST_HEAD - seen.len())]);
        }
    }

    /// Puts back a length that was dropped.
    pub(super) fn close(&self, head: &mut Parts) {
        let seen = self.0.lock().take().unwrap_or_default();
        if !head.headers.contains_key(TRANSFER_ENCODING) {
            return;
        }
        let first_line = format!("{} {} HTTP/", head.method, head.uri);
        let Some(start) = memmem::find(&seen, first_line.as_bytes()) else { return };
        let lines = seen[start..].split(|byte| *byte == b'\n');
        let mut lines = lines.take_while(|line| !line.trim_ascii().is_empty());
        if lines.any(|line| line.to_ascii_lowercase().starts_with(b"content-length:")) {
            head.headers.insert(CONTENT_LENGTH, HeaderValue::from(0));
        }
    }
}
