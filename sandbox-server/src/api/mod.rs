//! The calls that are made with a key: those on the lives of sandboxes and snapshots.

mod listing;
mod requests;

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::extract::{Extension, FromRequestParts, Path, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use requests::{Connect, Fork, Keep, Network, NewSandbox, Timeout};
use serde_json::{Value, json};

use crate::fleet::{Entry, Fleet};
use crate::inside::PROTOCOL_VERSION;
use crate::keys::Tenant;
use crate::refusal::{Answer, Refusal, read_json};
use crate::route::authority;

type Created = (StatusCode, Json<Value>);

pub(crate) fn router(fleet: Arc<Fleet>) -> Router {
    let unknown = async |request: Request| {
        Refusal::unsupported(format!("{} {:.200}", request.method(), request.uri().path()))
    };
    let mut router = Router::new();
    for version in ["", "/v2"] {
        router =
            router.route(&format!("{version}/sandboxes"), post(create).get(listing::sandboxes));
        router = router.route(&format!("{version}/sandboxes/{{id}}/connect"), post(connect));
    }
    router
        .route("/sandboxes/{id}", get(listing::one).delete(kill))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/sandboxes/{id}/snapshots", post(take_snapshot))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/sandboxes/{id}/metrics", get(listing::metrics))
        .route("/snapshots", get(listing::snapshots))
        .route("/templates/{id}", delete(remove_snapshot))
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .with_state(fleet)
}

/// The sandbox that the path names. That of another key is as missing as one that has never been.
struct Own(Arc<Entry>);

impl FromRequestParts<Arc<Fleet>> for Own {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, fleet: &Arc<Fleet>) -> Answer<Self> {
        let Path(id) =
            Path::<String>::from_request_parts(parts, fleet).await.map_err(Refusal::invalid)?;
        let caller = parts.extensions.get::<Arc<Tenant>>().map(|tenant| &tenant.name);
        match fleet.find(&id) {
            Some(entry) if Some(&entry.owner) == caller => Ok(Self(entry)),
            _ => Err(Refusal::missing("this key has no such sandbox")),
        }
    }
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// What an SDK puts behind `PORT-ID.` to reach a port. An address can have no such prefix, but `localhost` can.
fn domain_of(request: &Request) -> String {
    let written = authority(request).unwrap_or("localhost");
    match written.parse::<std::net::SocketAddr>() {
        Ok(address) if address.ip().is_loopback() => format!("localhost:{}", address.port()),
        _ => written.into(),
    }
}

fn with_tokens(entry: &Entry, domain: &str) -> Value {
    let record = entry.record();
    json!({
        "sandboxID": record.id,
        "templateID": record.asked_as,
        "clientID": "cofferdam",
        "envdVersion": PROTOCOL_VERSION,
        "envdAccessToken": record.token,
        "trafficAccessToken": record.token,
        "domain": domain,
    })
}

async fn create(
    State(fleet): State<Arc<Fleet>>,
    Extension(tenant): Extension<Arc<Tenant>>,
    request: Request,
) -> Answer<Created> {
    let domain = domain_of(&request);
    let key =
        request.headers().get("idempotency-key").map(|key| hex::encode(crate::keys::digest(key)));
    let asked: NewSandbox = read_json(request.into_body()).await?;
    let is_repeated =
        |entry: &Arc<Entry>| entry.owner == tenant.name && entry.record().idempotency_key == key;
    let earlier = if key.is_some() { fleet.all().into_iter().find(is_repeated) } else { None };
    let entry = match earlier {
        Some(entry) => entry,
        None => {
            let timeout = asked.timeout.duration();
            fleet.create(asked.into_record(&tenant.name, key)?, timeout).await?
        }
    };
    Ok((StatusCode::CREATED, Json(with_tokens(&entry, &domain))))
}

async fn connect(
    State(fleet): State<Arc<Fleet>>,
    Own(entry): Own,
    request: Request,
) -> Answer<Json<Value>> {
    let domain = domain_of(&request);
    let asked: Connect = read_json(request.into_body()).await?;
    fleet.connect(&entry, asked.size, asked.timeout.duration()).await?;
    Ok(Json(with_tokens(&entry, &domain)))
}

async fn kill(State(fleet): State<Arc<Fleet>>, Own(entry): Own) -> Answer<StatusCode> {
    fleet.kill(&entry).await.map(|()| StatusCode::NO_CONTENT)
}

async fn set_timeout(Own(entry): Own, body: Body) -> Answer<StatusCode> {
    let asked: Timeout = read_json(body).await?;
    entry.set_timeout(&*entry.running()?.sandbox, asked.duration()).map(|()| StatusCode::NO_CONTENT)
}

async fn set_network(Own(entry): Own, body: Body) -> Answer<StatusCode> {
    let asked: Network = read_json(body).await?;
    entry.set_hosts(asked.into_hosts()?).await.map(|()| StatusCode::NO_CONTENT)
}

async fn pause(State(fleet): State<Arc<Fleet>>, Own(entry): Own, body: Body) -> Answer<StatusCode> {
    read_json::<Keep>(body).await?.check()?;
    fleet.pause(&entry).await.map(|()| StatusCode::NO_CONTENT)
}

async fn take_snapshot(
    State(fleet): State<Arc<Fleet>>,
    Own(entry): Own,
    body: Body,
) -> Answer<Created> {
    let asked: Keep = read_json(body).await?;
    asked.check()?;
    let record = fleet.take_snapshot(&entry, asked.name).await?;
    Ok((StatusCode::CREATED, Json(listing::describe_snapshot(&record))))
}

async fn remove_snapshot(
    State(fleet): State<Arc<Fleet>>,
    Extension(tenant): Extension<Arc<Tenant>>,
    Path(named): Path<String>,
) -> Answer<StatusCode> {
    fleet.remove_snapshot(&tenant.name, &named).await.map(|()| StatusCode::NO_CONTENT)
}

async fn fork(
    State(fleet): State<Arc<Fleet>>,
    Own(entry): Own,
    request: Request,
) -> Answer<Created> {
    let domain = domain_of(&request);
    let asked: Fork = read_json(request.into_body()).await?;
    let forks = fleet.fork(&entry, asked.count()?, asked.timeout.duration()).await?;
    let describe = |fork: Answer<Arc<Entry>>| match fork {
        Ok(entry) => json!({ "sandbox": with_tokens(&entry, &domain) }),
        Err(refusal) => json!({ "error": refusal.to_json() }),
    };
    Ok((StatusCode::CREATED, Json(forks.into_iter().map(describe).collect())))
}
