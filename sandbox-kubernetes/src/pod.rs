//! A pod that is watched while it lives, and deleted whatever happens.

use std::pin::pin;
use std::time::Duration;

use cofferdam_runtime::{Error, PlatformProblem, Result};
use futures_util::StreamExt;
use hyper::Method;
use kube::core::WatchEvent;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::api::{Api, Refusal, retry};
use crate::status;

/// A status follows the end of a container by a second or two.
const TIME_TO_REPORT: Duration = Duration::from_secs(4);
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Pod {
    api: Api,
    pub(crate) name: String,
    is_deleted: bool,
    /// The pod as last seen, and why it can no longer be watched.
    seen: watch::Receiver<(Value, Option<String>)>,
    watcher: JoinSet<()>,
}

impl Pod {
    /// The pod is created in a task of its own, so that it is still deleted if the creation is
    /// abandoned.
    pub(crate) async fn create(api: &Api, manifest: Value) -> Result<Self> {
        let api = api.clone();
        let creating = tokio::spawn(async move {
            let name = manifest["metadata"]["name"].as_str().unwrap_or_default().to_owned();
            let created = match api.call(Method::POST, &api.core("pods"), &manifest).await {
                // The name is ours alone, so an earlier try has got through.
                Err(refusal) if refusal.message.ends_with("already exists") => Value::Null,
                other => other.map_err(|refusal| api.explain(refusal))?,
            };
            let (news, seen) = watch::channel((created, None));
            let watcher = JoinSet::from_iter([follow(api.clone(), name.clone(), news)]);
            Ok(Self { api, name, is_deleted: false, seen, watcher })
        });
        creating.await.map_err(Error::other)?
    }

    pub(crate) async fn wait_for(&mut self, container: &str, deadline: Instant) -> Result<()> {
        let is_decided = |(pod, blind): &(Value, Option<String>)| {
            blind.is_some() || status::is_running(pod, container) || status::obstacle(pod).is_some()
        };
        // The caller looks at the pod's last state, whether or not it came in time.
        tokio::time::timeout_at(deadline, self.seen.wait_for(is_decided)).await.ok();
        let (pod, blind) = self.seen.borrow().clone();
        match (status::obstacle(&pod), blind) {
            (Some(error), _) => Err(error),
            _ if status::is_running(&pod, container) => Ok(()),
            (_, Some(reason)) => Err(Error::Platform { problem: PlatformProblem::Refused, reason }),
            _ => Err(status::delay(&pod)),
        }
    }

    pub(crate) async fn explain_loss(&mut self) -> Option<status::Loss> {
        let seen = self.seen.wait_for(|(pod, _)| status::end(pod).is_some());
        let pod = tokio::time::timeout(TIME_TO_REPORT, seen).await.ok()?.ok()?.0.clone();
        // The guest fails by itself when its input ends, which is then the consequence and not the cause.
        let has_only_failed =
            pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 1;
        status::end(&pod).filter(|(problem, _)| problem.is_some() || !has_only_failed)
    }

    pub(crate) async fn delete(&mut self) -> Result<()> {
        self.watcher.abort_all();
        self.api.delete(&self.name).await.map(|()| self.is_deleted = true)
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        if !self.is_deleted
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let api = self.api.clone();
            let name = self.name.clone();
            runtime.spawn(async move { api.delete(&name).await });
        }
    }
}

/// The server ends a watch every half hour or so, and then it is begun again.
async fn follow(api: Api, name: String, news: watch::Sender<(Value, Option<String>)>) {
    let mut since =
        news.borrow().0["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned();
    loop {
        let query = url::form_urlencoded::Serializer::new(String::new())
            .append_pair("resourceVersion", &since)
            .finish();
        let Ok(request) = hyper::Request::get(
            api.core(&format!("pods?watch=true&fieldSelector=metadata.name%3D{name}&{query}")),
        )
        .body(Vec::new()) else {
            return;
        };
        let refusal: Option<Refusal> = match retry(|| async {
            Ok(api.client.request_events::<Value>(request.clone()).await?)
        })
        .await
        {
            Err(refusal) => Some(refusal),
            Ok(events) => {
                let mut events = pin!(events);
                loop {
                    match events.next().await {
                        Some(Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod))) => {
                            news.send_modify(|seen| seen.0 = pod)
                        }
                        Some(Ok(WatchEvent::Deleted(mut pod))) if pod["metadata"].is_object() => {
                            pod["metadata"]["deletionTimestamp"] = json!("now");
                            return news.send_modify(|seen| seen.0 = pod);
                        }
                        Some(Ok(_)) => {}
                        Some(Err(error)) => break Some(error.into()),
                        None => break None,
                    }
                }
            }
        };
        if let Some(refusal) = refusal.filter(|refusal| matches!(refusal.code, 401 | 403)) {
            return news.send_modify(|seen| seen.1 = Some(refusal.message));
        }
        // With no version, a watch begins with the pod as it is.
        since.clear();
        tokio::time::sleep(PAUSE).await;
    }
}
