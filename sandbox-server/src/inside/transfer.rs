//! Reads and writes the content of files, of any size, in bounded memory.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Extension, FromRequest, Multipart, Query, Request};
use axum::http::{Method, Uri, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use cofferdam::{Child, Event, FileWriter};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::Live;
use super::user::{self, User};
use crate::keys::digest;
use crate::refusal::{Answer, Refusal};

const PIECE: usize = 128 << 10;
/// This much of a compressed upload unpacks to at most 4 MiB.
const COMPRESSED_PIECE: usize = 4 << 10;

#[derive(Deserialize)]
struct Call {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<u64>,
}

impl Call {
    fn of(uri: &Uri) -> Answer<Self> {
        Query::try_from_uri(uri).map(|Query(call)| call).map_err(Refusal::invalid)
    }
}

/// A URL that an SDK has signed with a sandbox's token, for reading or for writing one file.
pub(crate) struct SignedUrl {
    /// What is signed, before and after the token.
    around: [String; 2],
    signature: String,
}

impl SignedUrl {
    /// Returns `None` if the request is for no such URL, or for one that has expired.
    pub(crate) fn of(request: &Request) -> Option<Self> {
        let operation = match (request.uri().path(), request.method()) {
            ("/files", &Method::GET) => "read",
            ("/files", &Method::POST) => "write",
            _ => return None,
        };
        let call = Call::of(request.uri()).ok()?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        if call.signature_expiration.is_some_and(|last| last < now) {
            return None;
        }
        let before = format!(
            "{}:{operation}:{}:",
            call.path.unwrap_or_default(),
            call.username.unwrap_or_default()
        );
        let after = call.signature_expiration.map(|last| format!(":{last}")).unwrap_or_default();
        Some(Self { around: [before, after], signature: call.signature? })
    }

    pub(crate) fn fits(&self, token: &str) -> bool {
        let right =
            format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest(self.around.join(token))));
        digest(right) == digest(&self.signature)
    }
}

fn no_path() -> Refusal {
    Refusal::invalid("the request names no path")
}

pub(super) async fn download(Extension(live): Extension<Arc<Live>>, uri: Uri) -> Answer<Response> {
    let call = Call::of(&uri)?;
    let user = User::named(call.username.as_deref());
    let path = user.locate(&call.path.ok_or_else(no_path)?);
    let body = match user.script(r#"cat "$1""#, &[&path]) {
        Some(command) => output_of(live.sandbox.spawn(command).await?).await?,
        None => {
            Body::from_stream(ReaderStream::with_capacity(live.sandbox.reader(&path).await?, PIECE))
        }
    };
    // A browser must not run a sandbox's file as a page of this server.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, body).into_response())
}

/// The next piece of a command's output, or `None` once it has ended well.
async fn next_piece(child: &mut Child) -> Answer<Option<Bytes>> {
    let mut complaint = Vec::new();
    loop {
        match child.next_event().await? {
            Event::Stdout(data) => return Ok(Some(data)),
            Event::Stderr(data) if complaint.len() < PIECE => complaint.extend(data),
            Event::Exit(exit) if exit.success() => return Ok(None),
            Event::Exit(_) => return Err(user::refusal_for(&String::from_utf8_lossy(&complaint))),
            _ => {}
        }
    }
}

/// It waits for the first piece, so that a missing file is an error and no broken download.
async fn output_of(mut child: Child) -> Answer<Body> {
    let first = next_piece(&mut child).await?;
    let rest = stream::try_unfold(child, async |mut child| {
        let piece = next_piece(&mut child).await.map_err(|refusal| refusal.message)?;
        Ok::<_, String>(piece.map(|piece| (piece, child)))
    });
    Ok(Body::from_stream(stream::iter(first.map(Ok)).chain(rest)))
}

pub(super) async fn upload(
    Extension(live): Extension<Arc<Live>>,
    request: Request,
) -> Answer<Json<Value>> {
    let call = Call::of(request.uri())?;
    let user = User::named(call.username.as_deref());
    let headers = request.headers();
    let has =
        |name, start: &[u8]| headers.get(name).is_some_and(|it| it.as_bytes().starts_with(start));
    let is_compressed = has(header::CONTENT_ENCODING, b"gzip");
    if !has(header::CONTENT_TYPE, b"multipart/") {
        let path = user.locate(&call.path.ok_or_else(no_path)?);
        let content = request.into_body().into_data_stream();
        return Ok(Json(json!([write(&live, (&user, &path), content, is_compressed).await?])));
    }
    let mut form = Multipart::from_request(request, &()).await.map_err(Refusal::invalid)?;
    let mut written = Vec::new();
    while let Some(field) = form.next_field().await.map_err(Refusal::invalid)? {
        // A URL that is signed for one path must write no other.
        let named = call.path.as_deref().or(field.file_name()).ok_or_else(no_path)?;
        let path = user.locate(named);
        written.push(write(&live, (&user, &path), field, false).await?);
    }
    Ok(Json(written.into()))
}

enum Sink {
    Own(FileWriter),
    OtherUser(Child),
}

impl Sink {
    async fn write(&mut self, data: &[u8]) -> Answer<()> {
        match self {
            Self::Own(writer) => Ok(writer.write_all(data).await?),
            Self::OtherUser(child) => match child.handle().write(data).await {
                Ok(()) => Ok(()),
                // The command's own complaint says more.
                Err(error) => Err(next_piece(child).await.err().unwrap_or(error.into())),
            },
        }
    }

    async fn finish(self) -> Answer<()> {
        match self {
            Self::Own(writer) => Ok(writer.finish().await?),
            Self::OtherUser(child) => {
                child.handle().close_stdin();
                user::check(&child.wait_with_output().await?)
            }
        }
    }
}

async fn write<E: ToString>(
    live: &Live,
    (user, path): (&User, &Path),
    content: impl Stream<Item = Result<Bytes, E>>,
    is_compressed: bool,
) -> Answer<Value> {
    let mut sink = match user.script(r#"mkdir -p "${1%/*}/" && cat > "$1""#, &[path]) {
        Some(command) => Sink::OtherUser(live.sandbox.spawn(command.stdin_piped()).await?),
        None => Sink::Own(live.sandbox.writer(path).await?),
    };
    let mut decoder = is_compressed.then(|| flate2::write::MultiGzDecoder::new(Vec::new()));
    let mut content = std::pin::pin!(content);
    while let Some(piece) = content.next().await.map(|piece| piece.map_err(Refusal::invalid)) {
        let piece = piece?;
        let Some(decoder) = &mut decoder else {
            sink.write(&piece).await?;
            continue;
        };
        for part in piece.chunks(COMPRESSED_PIECE) {
            decoder.write_all(part)?;
            sink.write(&std::mem::take(decoder.get_mut())).await?;
        }
    }
    if let Some(decoder) = decoder {
        sink.write(&decoder.finish()?).await?;
    }
    sink.finish().await?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(json!({ "name": name, "type": "file", "path": path.to_string_lossy() }))
}
