//! One request: checked, decided, given its credential, sent on, and recorded.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cofferdam_runtime::backend::Approved;
use cofferdam_runtime::network::{Host, HttpRequest};
use cofferdam_runtime::{Action, Outcome, Permit, Verdict};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::head;
use super::response::{self, Upgrade};
use super::tap::Tap;
use super::upstream::{Failure, Upstream};
use crate::aws::{self, AwsRequest};
use crate::body::Body;
use crate::content::{graphql, lfs, model};
use crate::leases::{Slot, attach};
use crate::link::Link;
use crate::packages::{self, Download};
use crate::refusal::{Refusal, explain};

/// How long the body of a refused request is read, so that its client gets to read the refusal.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Service {
    pub(super) link: Arc<Link>,
    pub(super) tap: Tap,
    /// An error is the answer to every request.
    upstream: Result<Upstream, Refusal>,
    /// What was approved for the whole connection.
    approved: Option<Approved>,
    /// The connection has paid for its first request.
    is_paid: AtomicBool,
    credentials_used: Mutex<BTreeSet<String>>,
    upgrade: Mutex<Option<Upgrade>>,
}

/// A request on its way.
struct Exchange {
    head: Parts,
    body: Option<Body>,
    seen: HttpRequest,
    download: Option<Download>,
    aws: Option<AwsRequest>,
    /// The GraphQL mutations, as far as rules need them and they can be told.
    mutations: BTreeSet<String>,
    credentials: Vec<Arc<Slot>>,
    permits: Vec<Permit>,
}

impl Exchange {
    /// What the audit trail says of how it went.
    fn details(&self, result: Result<StatusCode, &Failure>) -> Value {
        let method = &self.seen.method;
        let names: Vec<_> = self.credentials.iter().map(|slot| &slot.credential.name).collect();
        let names = (!names.is_empty()).then_some(names);
        match result {
            Ok(status) => {
                json!({ "method": method, "status": status.as_u16(), "credentials": names })
            }
            Err(Failure::Refused(refusal)) => json!({ "method": method, "error": refusal.message }),
            Err(Failure::Stale(error)) => json!({ "method": method, "error": explain(error) }),
        }
    }

    /// Takes out the request to send on. What the record and a refusal need stays.
    fn take_request(&mut self) -> Request<Body> {
        let mut request = Request::new(self.body.take().unwrap_or_default());
        *request.method_mut() = self.head.method.clone();
        *request.uri_mut() = std::mem::take(&mut self.head.uri);
        *request.headers_mut() = std::mem::take(&mut self.head.headers);
        *request.extensions_mut() = std::mem::take(&mut self.head.extensions);
        request
    }
}

/// The refusal is sent even if the body never ends.
async fn drain(mut body: Body) {
    let read_all = async { while let Some(Ok(_)) = body.frame().await {} };
    tokio::time::timeout(DRAIN_TIMEOUT, read_all).await.ok();
}

impl Service {
    pub(crate) fn new(
        link: Arc<Link>,
        upstream: Result<Upstream, Refusal>,
        approved: Option<Approved>,
    ) -> Arc<Self> {
        Arc::new(Self {
            link,
            tap: Tap::default(),
            upstream,
            approved,
            is_paid: true.into(),
            credentials_used: Mutex::default(),
            upgrade: Mutex::default(),
        })
    }

    pub(super) fn take_upgrade(&self) -> Option<Upgrade> {
        self.upgrade.lock().take()
    }

    pub(super) async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, hyper::Error> {
        let (mut head, body) = request.into_parts();
        self.tap.close(&mut head);
        let waits_to_send = head.headers.contains_key(header::EXPECT);
        let is_secure = self.upstream.as_ref().is_ok_and(Upstream::is_secure);
        let mut exchange = Exchange {
            seen: head::describe(&head, &self.link, is_secure),
            head,
            body: Some(body.map_err(Into::into).boxed_unsync()),
            download: None,
            aws: None,
            mutations: BTreeSet::new(),
            credentials: Vec::new(),
            permits: Vec::new(),
        };
        let result = self.forward(&mut exchange).await;
        if exchange.head.version < hyper::Version::HTTP_2 {
            self.tap.open();
        }
        let status = result.as_ref().map(Response::status);
        self.record(&mut exchange, status).await;
        match result {
            Ok(response) => Ok(response),
            Err(Failure::Stale(error)) => Err(error),
            Err(Failure::Refused(refusal)) => {
                if !waits_to_send && let Some(body) = exchange.body.take() {
                    drain(body).await;
                }
                Ok(self.answer_with(&refusal, &exchange))
            }
        }
    }

    async fn record(&self, exchange: &mut Exchange, result: Result<StatusCode, &Failure>) {
        let traffic = &self.link.state.traffic;
        let outcome = if result.is_ok() { Outcome::Success } else { Outcome::Failure };
        let details = if traffic.is_recorded() { exchange.details(result) } else { Value::Null };
        for permit in std::mem::take(&mut exchange.permits) {
            // The request has been handled, so a failed record can no longer stop it.
            traffic.finish(permit, outcome, details.clone()).await.ok();
        }
    }

    fn answer_with(&self, refusal: &Refusal, exchange: &Exchange) -> Response<Body> {
        let message = format!("cofferdam: {}\n", refusal.message);
        let message = self.link.state.leases.secrets.scrubber().whole(message.into());
        let mut response = response::refusal(refusal.status, message, exchange.aws.as_ref());
        if self.upstream.is_err() && exchange.head.version < hyper::Version::HTTP_2 {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    /// What the gateway itself has against a request.
    async fn check(&self, exchange: &mut Exchange) -> Result<(), Refusal> {
        let link = &self.link;
        let state = &self.link.state;
        let is_named = matches!(link.endpoint.host, Host::Name(_))
            || link.is_inspected()
            || state.leases.go_to(&link.endpoint);
        if link.endpoint.registry.is_some()
            && matches!(state.registries.recognise(&mut exchange.seen.clone()), Ok(None))
        {
            packages::learn_file(state, &exchange.seen).await;
        }
        let charged = if self.is_paid.swap(false, Relaxed) { Ok(()) } else { state.meter.charge() };

        if let Some(flaw) = head::flaw(&exchange.head) {
            let refusal = self.refuse(&exchange.seen, "gateway.protocol", flaw.message).await;
            return Err(Refusal { status: flaw.status, ..refusal });
        }
        if is_named && let Some(other) = head::foreign_host(&exchange.head, &link.endpoint.host) {
            let reason = format!("its Host is {other}");
            return Err(self.refuse(&exchange.seen, "gateway.server-name", reason).await);
        }
        match charged.and_then(|()| state.registries.recognise(&mut exchange.seen)) {
            Ok(download) => exchange.download = download,
            Err((rule, reason)) => return Err(self.refuse(&exchange.seen, rule, reason).await),
        }
        Ok(())
    }

    async fn refuse(&self, request: &HttpRequest, rule: &str, reason: String) -> Refusal {
        self.link.state.traffic.refuse(&Action::Request(request.clone()), rule, reason).await.into()
    }

    /// Puts to the policy each thing that the server could take the request for.
    async fn admit(&self, exchange: &mut Exchange, is_upgrade: bool) -> Result<(), Refusal> {
        const MOST_READINGS: usize = 8;
        let mut methods = BTreeSet::from_iter(head::other_methods(&exchange.head));
        methods.insert(exchange.seen.method.clone());
        let operations = exchange
            .aws
            .as_ref()
            .map_or_else(|| BTreeSet::from([None]), |aws| aws.operations.clone());
        let mut mutations = Vec::from_iter(exchange.mutations.iter().cloned().map(Some));
        if !(1..=MOST_READINGS).contains(&mutations.len()) {
            mutations = vec![None];
        }
        if methods.len() * operations.len() > MOST_READINGS {
            return Err(Refusal::new(
                StatusCode::BAD_REQUEST,
                "it names too many methods or operations",
            ));
        }
        let readings =
            methods.iter().flat_map(|method| operations.iter().map(move |it| (method, it)));
        let readings = readings.flat_map(|reading| mutations.iter().map(move |it| (reading, it)));
        for ((method, operation), mutation) in Vec::from_iter(readings) {
            let mut reading = exchange.seen.clone();
            if *method != reading.method {
                reading.endpoint.registry = None;
            }
            reading.method = method.clone();
            reading.operation = operation.clone();
            reading.graphql_mutation = mutation.clone();
            let action = Action::Request(reading);
            exchange.permits.push(self.link.admit(&action, self.approved.as_ref()).await?.0);
            if is_upgrade {
                self.link.rest_on(action);
            }
        }
        Ok(())
    }

    /// What a model's provider would call on the sandbox's behalf must be allowed too.
    async fn admit_calls_of_the_provider(
        &self,
        exchange: &mut Exchange,
        is_upgrade: bool,
    ) -> Result<(), Refusal> {
        let state = &self.link.state;
        let action_of = |call: &model::Call| {
            let endpoint = state
                .endpoint(call.url.host_str()?.parse().ok()?, call.url.port_or_known_default()?);
            Some(Action::Request(HttpRequest::new(call.method, endpoint, call.url.path())))
        };
        if is_upgrade && model::is_conversation(&exchange.head) {
            let to_any_host = model::Call::to_any_host().as_ref().and_then(action_of);
            if to_any_host.is_none_or(|action| {
                state.traffic.gate().decide(&action).verdict() != Verdict::Allow
            }) {
                // This is the status at which clients go back to plain requests.
                return Err(Refusal::new(
                    StatusCode::UPGRADE_REQUIRED,
                    "a conversation with a model cannot be read in a WebSocket",
                ));
            }
        }
        for call in model::calls(&exchange.head, &mut exchange.body).await? {
            let unclear =
                || Refusal::new(StatusCode::BAD_REQUEST, "it names an address that cannot be read");
            let admitted = self.link.admit(&action_of(&call).ok_or_else(unclear)?, None).await;
            let called = if call.is_to_any_host() {
                "any host"
            } else {
                call.url.host_str().unwrap_or_default()
            };
            let (permit, _) = admitted.map_err(|refusal| {
                Refusal::new(
                    refusal.status,
                    format_args!(
                        "the request would make the provider call {called}: {}",
                        refusal.message
                    ),
                )
            })?;
            exchange.permits.push(permit);
        }
        Ok(())
    }

    async fn forward(&self, exchange: &mut Exchange) -> Result<Response<Body>, Failure> {
        let link = &self.link;
        let leases = &self.link.state.leases;
        let upstream = self.upstream.as_ref().map_err(Clone::clone)?;
        self.check(exchange).await?;
        let malformed = |error| Refusal::new(StatusCode::BAD_REQUEST, error);
        head::settle_host(&mut exchange.head, link).map_err(malformed)?;
        let upgrade = head::strip_hop_headers(&mut exchange.head.headers);
        let offered = || leases.for_endpoint(&link.endpoint, exchange.download.is_some());
        let is_for_aws = offered().any(|slot| slot.signs());
        // A request that is presigned, unsigned or for EKS shares AWS's hosts, and must not be signed.
        let is_signed = aws::signature(&exchange.head).is_some();
        let usable = offered().filter(|slot| is_signed || !slot.signs());
        let mut slots = attach::choose(usable, &exchange.head);
        exchange.aws = AwsRequest::read(&exchange.head, &mut exchange.body, is_for_aws).await?;
        let scope = exchange.aws.as_ref().and_then(|aws| aws.scope.as_ref());
        exchange.seen.aws_service = scope.map(|(_, service)| service.clone());
        exchange.seen.is_lfs_download =
            lfs::is_download(&exchange.head, &mut exchange.body).await?;
        if link.has_graphql() {
            let mutations = graphql::mutations(&exchange.head, &mut exchange.body).await?;
            exchange.seen.is_graphql_query = mutations.as_ref().is_some_and(BTreeSet::is_empty);
            exchange.mutations = mutations.unwrap_or_default();
        }
        self.admit(exchange, upgrade.is_some()).await?;
        self.admit_calls_of_the_provider(exchange, upgrade.is_some()).await?;

        if !slots.is_empty() && !upstream.ready().await?.is_private() {
            slots.retain(|slot| slot.credential.plain_http);
        }
        let mut issued = Vec::new();
        for slot in &slots {
            issued.push(leases.current(slot, || link.wait()).await.map_err(Refusal::from)?);
            self.note_use(slot).await?;
        }
        let mut ready = upstream.ready().await?;
        // The server may have been dialled anew meanwhile, and at another address.
        let is_private = ready.is_private();
        let leased = slots.into_iter().zip(issued);
        for (slot, lease) in leased.filter(|(slot, _)| is_private || slot.credential.plain_http) {
            attach::attach(&slot, &lease, &mut exchange.head, exchange.aws.as_ref())?;
            exchange.credentials.push(slot);
        }
        let Exchange { head, download, seen, aws, .. } = exchange;
        let plan =
            response::ResponsePlan::prepare(link, head, download.take(), seen, aws.is_some());
        let mut client = None;
        let on_upgrade = exchange.head.extensions.remove::<hyper::upgrade::OnUpgrade>();
        if let Some(protocol) = upgrade {
            head::ask_for_upgrade(&mut exchange.head.headers, protocol);
            client = on_upgrade;
        }
        let responding = ready.send(exchange.take_request()).map_err(malformed)?;
        drop(ready);
        let (response, upgrade) = plan.apply(link, responding.await?, client).await?;
        if upgrade.is_some() {
            *self.upgrade.lock() = upgrade;
        }
        Ok(response)
    }

    /// From a credential's first use on, the connection ends when that credential is revoked.
    async fn note_use(&self, slot: &Arc<Slot>) -> Result<(), Refusal> {
        let link = &self.link;
        let name = &slot.credential.name;
        if self.credentials_used.lock().contains(name) {
            return Ok(());
        }
        let details = json!({ "address": link.endpoint.to_string() });
        link.state.traffic.note("credential.use", name, Outcome::Success, details).await?;
        self.credentials_used.lock().insert(name.clone());
        let revoked = slot.revoked.clone();
        let stop = link.stop.clone();
        link.spawn(async move {
            revoked.cancelled().await;
            stop.cancel();
        });
        Ok(())
    }
}
