//! Watches a directory by comparing listings. So a rename is a removal and a creation, and a file that comes and
//! goes between two looks is missed.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Extension;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use cofferdam::{FileType, Metadata};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::rpc::{self, Sender, Unary};
use super::user::User;
use super::{Live, entries};
use crate::keys::random_word;
use crate::refusal::{Answer, Refusal, read_json};

const INTERVAL: Duration = Duration::from_millis(250);
const MOST_WATCHERS: usize = 32;
const MOST_WATCHED: usize = 20_000;

pub(super) struct Watchers {
    room: Arc<Semaphore>,
    /// Those whose clients ask for their events.
    asked: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Watcher>>>>,
}

impl Default for Watchers {
    fn default() -> Self {
        Self { room: Arc::new(Semaphore::new(MOST_WATCHERS)), asked: Mutex::default() }
    }
}

struct Watcher {
    directory: PathBuf,
    depth: usize,
    seen: BTreeMap<PathBuf, Metadata>,
    _room: OwnedSemaphorePermit,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Call {
    path: String,
    recursive: bool,
    watcher_id: String,
}

pub(super) fn router() -> Router {
    Router::new()
        .route("/filesystem.Filesystem/WatchDir", post(stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove))
}

impl Watcher {
    async fn start(live: &Live, headers: &HeaderMap, call: &Call) -> Answer<Self> {
        let full = |_| Refusal::too_many("a sandbox has at most 32 watchers");
        let mut watcher = Self {
            directory: User::of(headers)?.locate(&call.path),
            depth: if call.recursive { usize::MAX } else { 1 },
            seen: BTreeMap::new(),
            _room: live.watchers.room.clone().try_acquire_owned().map_err(full)?,
        };
        watcher.look(live).await?;
        Ok(watcher)
    }

    /// The events since the last look.
    async fn look(&mut self, live: &Live) -> Answer<Vec<Value>> {
        let now = entries::walk(&*live.sandbox, &self.directory, self.depth, MOST_WATCHED).await?;
        let mut earlier = std::mem::take(&mut self.seen);
        let mut events = Vec::new();
        let mut note = |entry: &Metadata, kind: &str| {
            let name = entry.path.strip_prefix(&self.directory).unwrap_or(&entry.path);
            events.push(
                json!({ "name": name.to_string_lossy(), "type": format!("EVENT_TYPE_{kind}") }),
            );
        };
        for entry in now {
            let old = earlier.remove(&entry.path);
            let is_written = old.as_ref().map_or(entry.size > 0, |old| {
                (old.size, old.modified) != (entry.size, entry.modified)
            });
            match old {
                Some(old) if old.file_type != entry.file_type => note(&entry, "CREATE"),
                Some(old) if old.mode != entry.mode => note(&entry, "CHMOD"),
                Some(_) => {}
                None => note(&entry, "CREATE"),
            }
            if is_written && entry.file_type == FileType::File {
                note(&entry, "WRITE");
            }
            self.seen.insert(entry.path.clone(), entry);
        }
        earlier.values().rev().for_each(|entry| note(entry, "REMOVE"));
        Ok(events)
    }

    /// Returns when the client has left.
    async fn report_to(mut self, live: &Live, sender: &Sender) -> Answer<()> {
        let mut messages = vec![json!({ "start": {} })];
        loop {
            for message in messages {
                // That the client has left shows just below.
                sender.send(Ok(message)).await.ok();
            }
            if tokio::time::timeout(INTERVAL, sender.closed()).await.is_ok() {
                return Ok(());
            }
            messages = self
                .look(live)
                .await?
                .into_iter()
                .map(|event| json!({ "filesystem": event }))
                .collect();
        }
    }
}

async fn stream(Extension(live): Extension<Arc<Live>>, headers: HeaderMap, body: Body) -> Response {
    let start = async {
        let watcher = Watcher::start(&live, &headers, &rpc::first_message(body).await?).await?;
        let (sender, receiver) = rpc::channel();
        let live = live.clone();
        tokio::spawn(async move {
            if let Err(refusal) = watcher.report_to(&live, &sender).await {
                // If the client has left too, there is nobody to tell.
                sender.send(Err(refusal)).await.ok();
            }
        });
        Ok(receiver)
    };
    rpc::respond(start.await, json!({ "keepalive": {} }))
}

async fn create(Extension(live): Extension<Arc<Live>>, headers: HeaderMap, body: Body) -> Unary {
    let watcher = Watcher::start(&live, &headers, &read_json(body).await?).await?;
    let id = random_word()?;
    live.watchers.asked.lock().insert(id.clone(), Arc::new(watcher.into()));
    Ok(Json(json!({ "watcherId": id })))
}

fn no_such_watcher() -> Refusal {
    Refusal::missing("there is no such watcher")
}

async fn events(Extension(live): Extension<Arc<Live>>, body: Body) -> Unary {
    let call: Call = read_json(body).await?;
    let watcher =
        live.watchers.asked.lock().get(&call.watcher_id).cloned().ok_or_else(no_such_watcher)?;
    let events = watcher.lock().await.look(&live).await?;
    Ok(Json(json!({ "events": events })))
}

async fn remove(Extension(live): Extension<Arc<Live>>, body: Body) -> Unary {
    let call: Call = read_json(body).await?;
    live.watchers.asked.lock().remove(&call.watcher_id).ok_or_else(no_such_watcher)?;
    Ok(Json(json!({})))
}
