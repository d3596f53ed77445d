//! Bodies, and taking secrets out of them as they stream.

use std::io::Write;

use bytes::{Buf, Bytes};
use cofferdam_runtime::BoxError;
use flate2::write::MultiGzDecoder;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::HeaderMap;
use hyper::body::Frame;
use hyper::header::HeaderValue;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::Scrubber;
use crate::duplex::pump;
use crate::refusal::Refusal;

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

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

/// The same body without any secret.
pub(crate) fn scrubbed(body: Body, scrubber: Scrubber) -> Body {
    let batches = stream::try_unfold(Some((body, scrubber)), scrub_next);
    let frames = batches.map_ok(|batch| stream::iter(batch).map(Ok::<_, BoxError>)).try_flatten();
    StreamBody::new(frames).boxed_unsync()
}

/// A body that has not ended yet, and what was held back of it.
type Scrubbing = Option<(Body, Scrubber)>;

async fn scrub_next(state: Scrubbing) -> Result<Option<(Vec<Frame<Bytes>>, Scrubbing)>, BoxError> {
    let Some((mut body, mut scrubber)) = state else { return Ok(None) };
    let data_of = |data: Bytes| Vec::from_iter((!data.is_empty()).then(|| Frame::data(data)));
    let next = if scrubber.can_release() {
        timeout(Scrubber::PAUSE, body.frame()).await
    } else {
        Ok(body.frame().await)
    };
    let Ok(next) = next else {
        return Ok(Some((data_of(scrubber.release()), Some((body, scrubber)))));
    };
    let trailers = match next.transpose()?.map(Frame::into_data) {
        Some(Ok(data)) => return Ok(Some((data_of(scrubber.push(data)), Some((body, scrubber))))),
        last => last.and_then(|frame| frame.err()?.into_trailers().ok()),
    };
    let mut rest = data_of(scrubber.finish());
    if let Some(mut trailers) = trailers {
        scrub_headers(&mut trailers, &scrubber);
        rest.push(Frame::trailers(trailers));
    }
    Ok(Some((rest, None)))
}

/// Undoes gzip a little at a time, however well it compresses.
pub(crate) fn unzipped(body: Body) -> Body {
    let start = (body, Bytes::new(), MultiGzDecoder::new(Vec::new()));
    let frames = stream::try_unfold(Some(start), |state| async {
        let Some((mut body, mut input, mut decoder)) = state else { return Ok(None) };
        while decoder.get_ref().is_empty() {
            if !input.is_empty() {
                // One write inflates at most the decoder's own buffer.
                input.advance(decoder.write(&input)?);
                decoder.flush()?;
            } else if let Some(frame) = body.frame().await {
                input = frame?.into_data().unwrap_or_default();
            } else {
                return Ok::<_, BoxError>(Some((Frame::data(decoder.finish()?.into()), None)));
            }
        }
        let output = Bytes::from(std::mem::take(decoder.get_mut()));
        Ok(Some((Frame::data(output), Some((body, input, decoder)))))
    });
    StreamBody::new(frames).boxed_unsync()
}

/// Copies the bytes that follow an upgrade, without any secret.
pub(crate) async fn pump_scrubbed(
    from: impl AsyncRead + Send + Unpin + 'static,
    to: &mut (impl AsyncWrite + Unpin),
    scrubber: Option<Scrubber>,
) -> Result<(), Refusal> {
    let buffer = Vec::with_capacity(4096);
    let Some(scrubber) = scrubber else { return pump(from, to, buffer).await };
    let frames = ReaderStream::with_capacity(from, 32 << 10).map_ok(Frame::data).err_into();
    let clean = scrubbed(StreamBody::new(frames).boxed_unsync(), scrubber).into_data_stream();
    pump(StreamReader::new(TryStreamExt::map_err(clean, std::io::Error::other)), to, buffer).await
}
