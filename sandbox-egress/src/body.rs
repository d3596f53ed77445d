//! Bodies, and taking secrets out of them as they stream.

use std::io::Write;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use cofferdam_core::BoxError;
use flate2::write::MultiGzDecoder;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::HeaderMap;
use hyper::body::Frame;
use hyper::header::HeaderValue;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Sleep, sleep, timeout};

use crate::Scrubber;
use crate::duplex::pump;
use crate::refusal::Refusal;

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pub(crate) fn full(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(Into::into).boxed_unsync()
}

pub(crate) async fn read_whole(mut body: Body, limit: usize) -> Result<Bytes, BoxError> {
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        whole.extend_from_slice(&frame?.into_data().unwrap_or_default());
        if whole.len() > limit {
            return Err(format!("it exceeds {} MiB", limit >> 20).into());
        }
    }
    Ok(whole.into())
}

pub(crate) fn scrub_headers(headers: &mut HeaderMap, scrubber: &Scrubber) {
    let mut scrubber = scrubber.clone().keeping_length(false);
    for value in headers.values_mut() {
        let clean = scrubber.whole(Bytes::copy_from_slice(value.as_bytes()));
        if clean != value.as_bytes() {
            *value = HeaderValue::from_maybe_shared(clean).unwrap_or(HeaderValue::from_static(""));
        }
    }
}

pub(crate) struct Scrubbed {
    body: Body,
    scrubber: Scrubber,
    pause: Option<Pin<Box<Sleep>>>,
    /// The trailers that are still to be sent, once the data has ended.
    end: Option<Option<HeaderMap>>,
}

impl Scrubbed {
    pub(crate) fn wrap(body: Body, scrubber: Scrubber) -> Body {
        Self { body, scrubber, pause: None, end: None }.boxed_unsync()
    }
}

impl hyper::body::Body for Scrubbed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let Self { body, scrubber, pause, end } = &mut *self;
        while end.is_none() {
            let data = match Pin::new(&mut *body).poll_frame(context)? {
                Poll::Pending if !scrubber.can_release() => return Poll::Pending,
                Poll::Pending => {
                    ready!(
                        pause
                            .get_or_insert_with(|| Box::pin(sleep(Scrubber::PAUSE)))
                            .as_mut()
                            .poll(context)
                    );
                    scrubber.release()
                }
                Poll::Ready(frame) => match frame.map(Frame::into_data) {
                    Some(Ok(data)) => scrubber.push(data),
                    last => {
                        let rest = scrubber.finish();
                        let mut trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                        for trailers in trailers.iter_mut() {
                            scrub_headers(trailers, scrubber);
                        }
                        *end = Some(trailers);
                        rest
                    }
                },
            };
            *pause = None;
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        Poll::Ready(
            end.as_mut().and_then(Option::take).map(|trailers| Ok(Frame::trailers(trailers))),
        )
    }
}

/// Undoes gzip a little at a time, however well it compresses.
pub(crate) struct Unzipped {
    body: Body,
    input: Bytes,
    decoder: Option<MultiGzDecoder<Vec<u8>>>,
}

impl Unzipped {
    pub(crate) fn wrap(body: Body) -> Body {
        Self { body, input: Bytes::new(), decoder: Some(MultiGzDecoder::new(Vec::new())) }
            .boxed_unsync()
    }
}

impl hyper::body::Body for Unzipped {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let Self { body, input, decoder: slot } = &mut *self;
        while let Some(decoder) = slot {
            if !decoder.get_ref().is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(
                    std::mem::take(decoder.get_mut()).into(),
                ))));
            } else if !input.is_empty() {
                // One write inflates at most the decoder's own buffer.
                input.advance(decoder.write(input)?);
                decoder.flush()?;
            } else if let Some(frame) = ready!(Pin::new(&mut *body).poll_frame(context)?) {
                *input = frame.into_data().unwrap_or_default();
            } else if let Some(rest) = slot.take().map(MultiGzDecoder::finish).transpose()? {
                return Poll::Ready(Some(Ok(Frame::data(rest.into()))));
            }
        }
        Poll::Ready(None)
    }
}

/// Copies the bytes that follow an upgrade, without any secret.
pub(crate) async fn pump_scrubbed(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    scrubber: Option<Scrubber>,
) -> Result<(), Refusal> {
    let Some(mut scrubber) = scrubber else {
        return pump(from, to, Vec::with_capacity(4096)).await;
    };
    let mut buffer = BytesMut::new();
    let mut has_ended = false;
    while !has_ended {
        buffer.reserve(32 << 10);
        let reading = from.read_buf(&mut buffer);
        let read = if scrubber.can_release() {
            timeout(Scrubber::PAUSE, reading).await.ok()
        } else {
            Some(reading.await)
        };
        let count = read.transpose().map_err(Refusal::upstream)?;
        has_ended = count == Some(0);
        let data = match count {
            None => scrubber.release(),
            Some(0) => scrubber.finish(),
            Some(_) => scrubber.push(buffer.split().freeze()),
        };
        to.write_all(&data).await.and(to.flush().await).map_err(Refusal::upstream)?;
    }
    // All data has been passed on, and the other side may have closed already.
    to.shutdown().await.ok();
    Ok(())
}
