//! Finds out whom a request comes from and what it is for. Nothing but `/health` is answered before that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use tower::ServiceExt;

use crate::api;
use crate::fleet::{Entry, Fleet};
use crate::inside::transfer::SignedUrl;
use crate::inside::{self, CODE_PORT, MAIN_PORT};
use crate::keys::{Keys, digest};
use crate::metrics::Metrics;
use crate::refusal::{Answer, Refusal};

const KEY: &str = "x-api-key";
const SANDBOX_ID: &str = "e2b-sandbox-id";
const SANDBOX_PORT: &str = "e2b-sandbox-port";
const TOKENS: [&str; 2] = ["x-access-token", "e2b-traffic-access-token"];

pub(crate) struct Routes {
    keys: Keys,
    fleet: Arc<Fleet>,
    metrics: Metrics,
    api: Router,
    main: Router,
    code: Router,
}

impl Routes {
    pub(crate) fn new(keys: Keys, fleet: Arc<Fleet>) -> Arc<Self> {
        let api = api::router(fleet.clone());
        let main = inside::main_router();
        let code = inside::code::router();
        Arc::new(Self { keys, fleet, metrics: Metrics::default(), api, main, code })
    }

    /// `is_known` is set when the request has shown a key or a token.
    pub(crate) async fn answer(&self, request: Request, is_known: &AtomicBool) -> Response {
        let answered = match (addressee(&request), request.uri().path()) {
            (Some((id, port)), _) => self.for_a_sandbox(request, (&id, port), is_known).await,
            (None, "/health") => Ok("ok\n".into_response()),
            (None, "/files") => self.for_a_signed_url(request, is_known).await,
            (None, _) => self.for_the_api(request, is_known).await,
        };
        let response = answered.into_response();
        self.metrics.count(response.status());
        response
    }

    async fn for_the_api(&self, mut request: Request, is_known: &AtomicBool) -> Answer<Response> {
        let headers = request.headers();
        let bearer = || headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
        let key = headers.get(KEY).map(|key| key.as_bytes()).or_else(bearer);
        let unknown = || {
            Refusal::new(
                StatusCode::UNAUTHORIZED,
                "the key is missing, or is not one of this server's",
            )
        };
        let tenant = key.and_then(|key| self.keys.holder_of(key)).ok_or_else(unknown)?;
        is_known.store(true, Relaxed);
        tenant.count_request()?;
        if request.uri().path() == "/metrics" {
            return Ok(self.metrics.page(&self.fleet).into_response());
        }
        request.extensions_mut().insert(tenant.clone());
        // A pause or a creation must not stop half-way because its client has left.
        let answering = tokio::spawn(self.api.clone().oneshot(request));
        let failed = |error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error);
        Ok(answering.await.map_err(failed)?.into_response())
    }

    async fn for_a_sandbox(
        &self,
        request: Request,
        (id, port): (&str, u16),
        is_known: &AtomicBool,
    ) -> Answer<Response> {
        let entry = self.fleet.find(id).ok_or_else(Refusal::not_running)?;
        let is_signed =
            port == MAIN_PORT && SignedUrl::of(&request).is_some_and(|url| url.fits(&entry.token));
        if !has_token(request.headers(), &entry.token) && !is_signed {
            let message =
                "the sandbox's token is missing or wrong; send it as E2B-Traffic-Access-Token";
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, message));
        }
        self.pass_on(request, &entry, port, is_known).await
    }

    /// With one address for all sandboxes, only its signature tells which one such a URL is for.
    async fn for_a_signed_url(&self, request: Request, is_known: &AtomicBool) -> Answer<Response> {
        let wrong = || {
            Refusal::new(StatusCode::UNAUTHORIZED, "the URL's signature is wrong, or has expired")
        };
        let url = SignedUrl::of(&request).ok_or_else(wrong)?;
        let entry = self.fleet.all().into_iter().find(|entry| url.fits(&entry.token));
        self.pass_on(request, &entry.ok_or_else(wrong)?, MAIN_PORT, is_known).await
    }

    async fn pass_on(
        &self,
        mut request: Request,
        entry: &Arc<Entry>,
        port: u16,
        is_known: &AtomicBool,
    ) -> Answer<Response> {
        // A paused sandbox may be that of a key which has been taken out of the file since.
        let tenant = self.keys.named(&entry.owner).ok_or_else(Refusal::not_running)?;
        is_known.store(true, Relaxed);
        tenant.count_request()?;
        // Nothing in the sandbox may learn a token or a key.
        for name in TOKENS.into_iter().chain([KEY, SANDBOX_ID, SANDBOX_PORT]) {
            request.headers_mut().remove(name);
        }
        let is_a_probe = port == MAIN_PORT && request.uri().path() == "/health";
        let live = match entry.live() {
            Some(live) => live,
            None if entry.record().resumes_on_use && !is_a_probe => self.fleet.wake(entry).await?,
            None => return Err(Refusal::not_running()),
        };
        let router = match port {
            MAIN_PORT => &self.main,
            CODE_PORT => &self.code,
            _ => return inside::ports::forward(&live, port, request).await,
        };
        request.extensions_mut().insert(live);
        Ok(router.clone().oneshot(request).await.into_response())
    }
}

fn has_token(headers: &HeaderMap, token: &str) -> bool {
    let mut shown = TOKENS.iter().filter_map(|name| headers.get(*name));
    shown.any(|shown| digest(shown) == digest(token))
}

/// The host and the port that a client has written in its URL.
pub(crate) fn authority(request: &Request) -> Option<&str> {
    let of_header = || request.headers().get(header::HOST)?.to_str().ok();
    request.uri().authority().map(|authority| authority.as_str()).or_else(of_header)
}

/// The sandbox and the port, from two headers or from a host such as `8000-ID.localhost`.
fn addressee(request: &Request) -> Option<(String, u16)> {
    let header = |name| request.headers().get(name)?.to_str().ok();
    if let Some(id) = header(SANDBOX_ID) {
        let port = header(SANDBOX_PORT).map_or(Ok(MAIN_PORT), str::parse);
        // Nothing listens on port 0, so a port that is no number is refused like a closed one.
        return Some((id.into(), port.unwrap_or(0)));
    }
    let (port, id) = authority(request)?.split('.').next()?.split_once('-')?;
    let is_an_id = id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_an_id.then_some((id.into(), port.parse().ok()?))
}
