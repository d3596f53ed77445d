//! Serves the sandbox's git remotes over git's HTTP protocol. No request here leaves the host as it is.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use cofferdam_runtime::backend::{GitClient, GitRemotes, GitService};
use cofferdam_runtime::{Action, Permit, Result, async_trait};
use futures_util::{FutureExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::Duplex;
use crate::body::{Body, full, unzipped};
use crate::http;
use crate::link::Link;
use crate::refusal::Refusal;

const SERVICES: [(&str, GitService); 2] =
    [("git-upload-pack", GitService::UploadPack), ("git-receive-pack", GitService::ReceivePack)];

#[async_trait]
impl GitClient for Link {
    async fn admit(&self, action: &Action) -> Result<Permit> {
        let _wait = self.wait_if_asked(action);
        Ok(self.state.traffic.admit(action, None).await?.0)
    }
}

pub(crate) async fn serve(
    link: &Arc<Link>,
    remotes: &Arc<dyn GitRemotes>,
    stream: Box<dyn Duplex>,
) -> Result<(), Refusal> {
    let link = link.clone();
    let remotes = remotes.clone();
    let handler = service_fn(move |request| {
        let answered = answer(link.clone(), remotes.clone(), request);
        answered.map(|answered| Ok::<_, Infallible>(answered.unwrap_or_else(explain))).boxed()
    });
    let served = http1::Builder::new().serve_connection(TokioIo::new(stream), handler);
    served.await.map_err(Refusal::upstream)
}

/// git shows the text of a refusal to its user.
fn explain(refusal: Refusal) -> Response<Body> {
    http::refusal(refusal.status, format!("cofferdam: {}\n", refusal.message).into(), None)
}

async fn answer(
    link: Arc<Link>,
    remotes: Arc<dyn GitRemotes>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Refusal> {
    let (head, body) = request.into_parts();
    let unknown =
        || Refusal::new(StatusCode::NOT_FOUND, "only git's fetches and pushes are served here");
    let (remote, path) =
        head.uri.path().trim_start_matches('/').split_once('/').ok_or_else(unknown)?;
    let named = match (&head.method, path) {
        (&Method::GET, "info/refs") => head.uri.query().and_then(|it| it.strip_prefix("service=")),
        (&Method::POST, path) => Some(path),
        _ => None,
    };
    let (name, service) =
        SERVICES.into_iter().find(|(name, _)| Some(*name) == named).ok_or_else(unknown)?;

    let (kind, body) = if head.method == Method::GET {
        let heading = format!("# service={name}\n");
        let mut listing = format!("{:04x}{heading}0000", heading.len() + 4).into_bytes();
        listing.extend(remotes.list(remote, service, &*link).await?);
        ("advertisement", full(Bytes::from(listing)))
    } else {
        let mut body = body.map_err(Into::into).boxed_unsync();
        if head.headers.contains_key(CONTENT_ENCODING) {
            body = unzipped(body);
        }
        let request =
            StreamReader::new(TryStreamExt::map_err(body.into_data_stream(), io::Error::other));
        let answer = remotes.answer(remote, service, Box::new(request), &*link).await?;
        let frames = ReaderStream::with_capacity(answer, 64 << 10).map_ok(Frame::data).err_into();
        ("result", StreamBody::new(frames).boxed_unsync())
    };
    let response = Response::builder().header(CONTENT_TYPE, format!("application/x-{name}-{kind}"));
    response.body(body).map_err(Refusal::upstream)
}
