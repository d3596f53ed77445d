//! The few kinds of request whose body decides what they do.

pub(crate) mod graphql;
mod json;
pub(crate) mod lfs;
pub(crate) mod model;

use bytes::Bytes;
use hyper::http::request::Parts;
use hyper::{StatusCode, header};

use crate::body::{Body, full, read_whole};
use crate::refusal::Refusal;

/// No provider of models takes more.
const LARGEST_BODY: usize = 64 << 20;

/// Reads the whole body, and leaves it in place to be sent on.
async fn peek(body: &mut Option<Body>) -> Result<Bytes, Refusal> {
    let content =
        read_whole(body.take().unwrap_or_default(), LARGEST_BODY).await.map_err(|error| {
            Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format_args!("cannot read the request's body: {error}"),
            )
        })?;
    *body = Some(full(content.clone()));
    Ok(content)
}

/// Whether the body is of this type by every header, and is not packed.
fn is_plainly(head: &Parts, kind: &str) -> bool {
    let mut kinds = head.headers.get_all(header::CONTENT_TYPE).iter().peekable();
    let is_it = |value: &header::HeaderValue| {
        value.as_bytes().split(|&byte| byte == b';').next() == Some(kind.as_bytes())
    };
    kinds.peek().is_some()
        && kinds.all(is_it)
        && !head.headers.contains_key(header::CONTENT_ENCODING)
}
