//! The calls that only look.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::extract::{Extension, Query, State};
use axum::http::Uri;
use axum::response::{AppendHeaders, IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Own, timestamp};
use crate::fleet::{Entry, Fleet};
use crate::inside::PROTOCOL_VERSION;
use crate::keys::Tenant;
use crate::record::Record;
use crate::refusal::{Answer, Refusal};

const LONGEST_PAGE: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Wanted {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    order: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
    start: Option<u64>,
    end: Option<u64>,
}

impl Wanted {
    fn of(uri: &Uri) -> Answer<Self> {
        Query::try_from_uri(uri).map(|Query(wanted)| wanted).map_err(Refusal::invalid)
    }

    /// The SDKs encode each name and value twice.
    fn has_metadata_of(&self, record: &Record) -> bool {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut pairs =
            url::form_urlencoded::parse(self.metadata.as_deref().unwrap_or_default().as_bytes());
        pairs.all(|(name, value)| record.metadata.get(&decoded(&name)) == Some(&decoded(&value)))
    }

    /// A token names the last item of its page, so that none is missed when others come and go meanwhile.
    fn page(&self, items: Vec<(Record, Value)>) -> Response {
        let is_ascending = self.order.as_deref() == Some("asc");
        let position = |record: &Record| format!("{} {}", timestamp(record.started), record.id);
        let mut items: Vec<_> =
            items.into_iter().map(|(record, item)| (position(&record), item)).collect();
        items.sort_by(|first, second| first.0.cmp(&second.0));
        if !is_ascending {
            items.reverse();
        }
        if let Some(last) = &self.next_token {
            items.retain(
                |(position, _)| if is_ascending { position > last } else { position < last },
            );
        }
        let length = self.limit.unwrap_or(LONGEST_PAGE).clamp(1, LONGEST_PAGE);
        let next = (items.len() > length).then(|| ("x-next-token", items[length - 1].0.clone()));
        let page: Value = items.into_iter().take(length).map(|(_, item)| item).collect();
        (AppendHeaders(next), Json(page)).into_response()
    }
}

fn state_of(entry: &Entry) -> &'static str {
    if entry.live().is_some() { "running" } else { "paused" }
}

/// A paused sandbox has no processors and no memory, unless its client has named a size.
fn describe(entry: &Entry, record: &Record) -> Value {
    let limits = entry.live().map(|live| *live.sandbox.limits());
    let mebibytes = |size: cofferdam::ByteSize| size.as_u64() >> 20;
    let mut described = json!({
        "sandboxID": record.id,
        "templateID": record.asked_as,
        "clientID": "cofferdam",
        "envdVersion": PROTOCOL_VERSION,
        "state": state_of(entry),
        "startedAt": timestamp(record.started),
        "endAt": timestamp(*entry.deadline.borrow()),
        "cpuCount": limits.map_or(record.size.cpus.unwrap_or(0), |limits| limits.cpus().ceil() as u32),
        "memoryMB": limits.map_or(record.size.memory_mib.unwrap_or(0).into(), |limits| mebibytes(limits.memory())),
        "diskSizeMB": limits.map_or(0, |limits| mebibytes(limits.disk())),
        "metadata": record.metadata,
        "pausedRetentionSeconds": null,
        "expiresAt": null,
        "lifecycle": {
            "autoResume": record.resumes_on_use,
            "onTimeout": if record.pauses_at_timeout { "pause" } else { "kill" },
        },
    });
    if limits.is_none() {
        described["pauseMode"] = "filesystem".into();
    }
    if let Some(hosts) = &record.hosts {
        described["network"] = json!({ "allowOut": hosts, "denyOut": ["0.0.0.0/0"] });
    }
    described
}

pub(super) fn describe_snapshot(record: &Record) -> Value {
    json!({ "snapshotID": record.id, "names": record.name.as_slice() })
}

pub(super) async fn one(Own(entry): Own) -> Json<Value> {
    Json(describe(&entry, &entry.record()))
}

pub(super) async fn sandboxes(
    State(fleet): State<Arc<Fleet>>,
    Extension(tenant): Extension<Arc<Tenant>>,
    uri: Uri,
) -> Answer<Response> {
    let wanted = Wanted::of(&uri)?;
    let earliest = wanted.started_after.as_deref().map(parse_time).transpose()?;
    let mut items = Vec::new();
    for entry in fleet.all().iter().filter(|entry| entry.owner == tenant.name) {
        let record = entry.record();
        let fits = wanted.has_metadata_of(&record)
            && wanted
                .state
                .as_ref()
                .is_none_or(|states| states.split(',').any(|it| it == state_of(entry)))
            && wanted.template.as_ref().is_none_or(|template| *template == record.asked_as)
            && earliest.is_none_or(|earliest| record.started >= earliest);
        if fits {
            let described = describe(entry, &record);
            items.push((record, described));
        }
    }
    Ok(wanted.page(items))
}

fn parse_time(text: &str) -> Answer<SystemTime> {
    let time: jiff::Timestamp = text.parse().map_err(Refusal::invalid)?;
    Ok(time.into())
}

pub(super) async fn snapshots(
    State(fleet): State<Arc<Fleet>>,
    Extension(tenant): Extension<Arc<Tenant>>,
    uri: Uri,
) -> Answer<Response> {
    let wanted = Wanted::of(&uri)?;
    let mut records = fleet.snapshots_of(&tenant.name);
    records.retain(|record| wanted.sandbox.is_none() || record.taken_of == wanted.sandbox);
    records.retain(|record| wanted.name.is_none() || record.name == wanted.name);
    Ok(wanted
        .page(records.iter().map(|record| (record.clone(), describe_snapshot(record))).collect()))
}

/// No series is kept, so this is the one sample of now. Its share of the processors is that since the start.
pub(super) async fn metrics(Own(entry): Own, uri: Uri) -> Answer<Json<Value>> {
    let wanted = Wanted::of(&uri)?;
    let now = SystemTime::now();
    let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let is_wanted = (wanted.start.unwrap_or(0)..=wanted.end.unwrap_or(u64::MAX)).contains(&seconds);
    let (Some(live), true) = (entry.live(), is_wanted) else { return Ok(Json(json!([]))) };
    let limits = live.sandbox.limits();
    let current = live.sandbox.current_usage().await?;
    let total = live.sandbox.report().await?.usage;
    let available = total.duration.as_secs_f64().max(f64::MIN_POSITIVE) * limits.cpus();
    Ok(Json(json!([{
        "timestamp": timestamp(now),
        "timestampUnix": seconds,
        "cpuCount": limits.cpus().ceil() as u32,
        "cpuUsedPct": 100.0 * total.cpu.as_secs_f64() / available,
        "memUsed": current.memory.as_u64(),
        "memTotal": limits.memory().as_u64(),
        "memCache": 0,
        "diskUsed": current.disk.as_u64(),
        "diskTotal": limits.disk().as_u64(),
    }])))
}
