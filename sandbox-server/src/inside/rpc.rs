//! The Connect protocol, with JSON messages.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

use crate::refusal::{Answer, LARGEST_MESSAGE, Refusal, parse_json};

const MESSAGE: u8 = 0;
const END: u8 = 2;
/// A proxy on the way may close a stream that is silent for longer.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const MOST_WAITING: usize = 16;

/// An error ends the stream, and so does dropping every sender.
pub(super) type Sender = mpsc::Sender<Answer<Value>>;
pub(super) type Receiver = mpsc::Receiver<Answer<Value>>;

pub(super) fn channel() -> (Sender, Receiver) {
    mpsc::channel(MOST_WAITING)
}

fn error_of(refusal: &Refusal) -> Value {
    let code = match refusal.status {
        StatusCode::BAD_REQUEST => "invalid_argument",
        StatusCode::FORBIDDEN => "permission_denied",
        StatusCode::NOT_FOUND => "not_found",
        StatusCode::CONFLICT => "already_exists",
        StatusCode::PAYLOAD_TOO_LARGE | StatusCode::TOO_MANY_REQUESTS => "resource_exhausted",
        StatusCode::NOT_IMPLEMENTED => "unimplemented",
        StatusCode::BAD_GATEWAY => "unavailable",
        StatusCode::GATEWAY_TIMEOUT => "deadline_exceeded",
        _ => "internal",
    };
    json!({ "code": code, "message": refusal.message })
}

/// The failure of a call that has one answer.
pub(super) struct Failure(Refusal);

impl<E: Into<Refusal>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0.status, Json(error_of(&self.0))).into_response()
    }
}

pub(super) type Unary = Result<Json<Value>, Failure>;

/// How long the client lets the call take.
pub(super) fn timeout_in(headers: &HeaderMap) -> Option<Duration> {
    headers.get("connect-timeout-ms")?.to_str().ok()?.parse().ok().map(Duration::from_millis)
}

/// The messages of a call that streams in either direction.
pub(super) fn messages<T: DeserializeOwned + 'static>(body: Body) -> BoxStream<'static, Answer<T>> {
    let reader = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    let mut codec = LengthDelimitedCodec::builder();
    let frames = codec.length_field_offset(1).max_frame_length(LARGEST_MESSAGE).new_read(reader);
    let damaged = |_| Refusal::invalid("a message exceeds 4 MiB, or is cut off");
    frames.map(move |frame| parse_json(&frame.map_err(damaged)?)).boxed()
}

pub(super) async fn first_message<T: DeserializeOwned + 'static>(body: Body) -> Answer<T> {
    messages(body).next().await.unwrap_or_else(|| Err(Refusal::invalid("the call has no message")))
}

fn envelope(kind: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[kind][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into()
}

/// Streams what arrives. `keepalive` is the message that stands for nothing.
pub(super) fn respond(opened: Answer<Receiver>, keepalive: Value) -> Response {
    let next = async |(opened, keepalive): (Option<Answer<Receiver>>, Value)| {
        let mut receiver = match opened? {
            Ok(receiver) => receiver,
            Err(refusal) => {
                return Some((
                    envelope(END, &json!({ "error": error_of(&refusal) })),
                    (None, keepalive),
                ));
            }
        };
        Some(match tokio::time::timeout(KEEPALIVE_INTERVAL, receiver.recv()).await {
            Err(_) => (envelope(MESSAGE, &keepalive), (Some(Ok(receiver)), keepalive)),
            Ok(Some(Ok(message))) => (envelope(MESSAGE, &message), (Some(Ok(receiver)), keepalive)),
            Ok(Some(Err(refusal))) => (Bytes::new(), (Some(Err(refusal)), keepalive)),
            Ok(None) => (envelope(END, &json!({})), (None, keepalive)),
        })
    };
    let body = stream::unfold((Some(opened), keepalive), next).map(Ok::<_, Infallible>);
    ([(header::CONTENT_TYPE, "application/connect+json")], Body::from_stream(body)).into_response()
}

/// A stream that has just this message.
pub(super) fn only(message: Value) -> Receiver {
    let (sender, receiver) = channel();
    // A new channel has room.
    sender.try_send(Ok(message)).ok();
    receiver
}
