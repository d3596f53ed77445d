//! A response on its way back: searched for secrets and, from an index, for what it points to.

use bytes::Bytes;
use cofferdam_runtime::network::HttpRequest;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::{request, response};
use hyper::upgrade::OnUpgrade;
use hyper::{Response, StatusCode, Version};
use url::Url;

use super::head;
use crate::Scrubber;
use crate::aws::AwsRequest;
use crate::body::{Body, full, read_whole, scrub_headers, scrubbed, unzipped};
use crate::link::Link;
use crate::packages::Download;
use crate::refusal::Refusal;

/// A body of a known length up to this is scrubbed whole, and so keeps a `Content-Length`.
const SMALL: u64 = 256 << 10;
const LARGEST_LISTING: usize = 128 << 20;

/// Both ends of a connection that stops being HTTP.
pub(super) struct Upgrade {
    pub(super) client: OnUpgrade,
    pub(super) server: OnUpgrade,
    pub(super) scrubber: Option<Scrubber>,
}

/// What is to be done with a response.
pub(super) struct ResponsePlan {
    is_scrubbed: bool,
    /// S3's objects must keep their length and their encoding. AWS is never sent the secret key.
    is_from_aws: bool,
    download: Option<(Download, Url)>,
}

fn text<'a>(head: &'a response::Parts, name: &header::HeaderName) -> &'a str {
    head.headers.get(name).map_or("", |value| value.to_str().unwrap_or("?"))
}

/// The gateway's own answer. AWS's clients show only an error in their own form.
pub(crate) fn refusal(
    status: StatusCode,
    message: Bytes,
    aws: Option<&AwsRequest>,
) -> Response<Body> {
    let (kind, body) =
        aws.map_or(("text/plain; charset=utf-8", message.clone()), |aws| aws.error(&message));
    let mut response = Response::new(full(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    if status == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

impl ResponsePlan {
    /// Asks for a response that can be searched.
    pub(super) fn prepare(
        link: &Link,
        request: &mut request::Parts,
        download: Option<Download>,
        seen: &HttpRequest,
        is_from_aws: bool,
    ) -> Self {
        let is_scrubbed = link.state.leases.go_to(&link.endpoint);
        if download.as_ref().is_some_and(|download| download.is_listing) {
            request.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
            for name in [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE, header::RANGE] {
                request.headers.remove(name);
            }
        } else if is_scrubbed && !is_from_aws {
            request.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            for name in ["sec-websocket-extensions", "grpc-accept-encoding"] {
                request.headers.remove(name);
            }
        }
        Self {
            is_scrubbed,
            is_from_aws,
            download: download.and_then(|download| Some((download, seen.location().parse().ok()?))),
        }
    }

    pub(super) async fn apply(
        self,
        link: &Link,
        mut response: Response<Incoming>,
        client: Option<OnUpgrade>,
    ) -> Result<(Response<Body>, Option<Upgrade>), Refusal> {
        let server = (response.status() == StatusCode::SWITCHING_PROTOCOLS)
            .then(|| hyper::upgrade::on(&mut response));
        let (mut head, body) = response.into_parts();
        let mut body = body.map_err(Into::into).boxed_unsync();
        let scrubber = self.is_scrubbed.then(|| link.state.leases.secrets.scrubber());
        head.version = Version::HTTP_11;
        let protocol = head::strip_hop_headers(&mut head.headers);
        // This header would send the client to a port or a protocol that the gateway does not
        // forward.
        head.headers.remove(header::ALT_SVC);
        if let Some((download, url)) = &self.download {
            body = learn(link, download, url, &mut head, body).await?;
        }
        if let Some(scrubber) = &scrubber {
            head.extensions.remove::<hyper::ext::ReasonPhrase>();
            scrub_headers(&mut head.headers, scrubber);
            if !body.is_end_stream() {
                body = self.scrub(&mut head, body, scrubber.clone()).await?;
            }
        }
        let upgrade = match (server, client, protocol) {
            (None, ..) => None,
            (Some(server), Some(client), Some(protocol)) => {
                head::ask_for_upgrade(&mut head.headers, protocol);
                Some(Upgrade {
                    client,
                    server,
                    scrubber: scrubber.map(|scrubber| scrubber.keeping_length(true)),
                })
            }
            _ => return Err(Refusal::upstream("the server switched protocols unasked")),
        };
        Ok((Response::from_parts(head, body), upgrade))
    }

    async fn scrub(
        &self,
        head: &mut response::Parts,
        body: Body,
        mut scrubber: Scrubber,
    ) -> Result<Body, Refusal> {
        let body = if self.is_from_aws { body } else { decoded(head, body)? };
        let kind = text(head, &header::CONTENT_TYPE).to_ascii_lowercase();
        let length = body.size_hint().exact();
        let is_text = kind.is_empty()
            || ["text/", "json", "xml", "yaml", "urlencoded"]
                .iter()
                .any(|part| kind.contains(part));
        let is_small = length.is_some_and(|length| length <= SMALL);
        let counts_bytes = self.is_from_aws
            || head.status == StatusCode::PARTIAL_CONTENT
            || kind.contains("grpc")
            || kind.contains("x-git-");
        if counts_bytes || (!is_text && !is_small && length.is_some()) {
            return Ok(scrubbed(body, scrubber.keeping_length(true)));
        }
        head.headers.remove(header::CONTENT_LENGTH);
        if !is_small {
            return Ok(scrubbed(body, scrubber));
        }
        Ok(full(scrubber.whole(body.collect().await.map_err(Refusal::upstream)?.to_bytes())))
    }
}

/// A body that cannot be searched is not passed on.
fn decoded(head: &mut response::Parts, body: Body) -> Result<Body, Refusal> {
    let codings = [header::CONTENT_ENCODING, header::TRANSFER_ENCODING]
        .into_iter()
        .flat_map(|name| head.headers.get_all(name));
    let codings = codings
        .flat_map(|value| value.to_str().unwrap_or("?").split(','))
        .map(|coding| coding.trim().to_ascii_lowercase());
    match &codings
        .filter(|coding| !["", "identity", "chunked", "utf-8"].contains(&&**coding))
        .collect::<Vec<_>>()[..]
    {
        [] => Ok(body),
        [coding] if coding.ends_with("gzip") => {
            for name in
                [header::CONTENT_ENCODING, header::TRANSFER_ENCODING, header::CONTENT_LENGTH].iter()
            {
                head.headers.remove(name);
            }
            Ok(unzipped(body))
        }
        _ => Err(Refusal::upstream(
            "the response is in an encoding that was not asked for, and cannot be searched",
        )),
    }
}

async fn learn(
    link: &Link,
    download: &Download,
    url: &Url,
    head: &mut response::Parts,
    body: Body,
) -> Result<Body, Refusal> {
    let registries = &link.state.registries;
    if head.status.is_redirection()
        && let Ok(target) = url.join(text(head, &header::LOCATION))
    {
        registries.learn(download.clone(), &target);
    }
    if !download.is_listing || head.status != StatusCode::OK || body.is_end_stream() {
        return Ok(body);
    }
    let _turn = registries.listings.acquire().await;
    let listing = read_whole(decoded(head, body)?, LARGEST_LISTING).await;
    let listing = listing.map_err(|error| {
        Refusal::upstream(format_args!("cannot read the index's page: {error}"))
    })?;
    head.headers.remove(header::TRANSFER_ENCODING);
    let state = link.state.clone();
    let download = download.clone();
    let url = url.clone();
    let page = listing.clone();
    tokio::task::spawn_blocking(move || state.registries.learn_from(&download, &url, &page))
        .await
        .map_err(Refusal::upstream)?;
    Ok(full(listing))
}
