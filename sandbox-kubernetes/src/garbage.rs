//! Removes the pods that dead owners left.

use std::time::Duration;

use cofferdam_leftovers::{is_alive, temporary_directory};
use cofferdam_runtime::{Error, Result};
use cofferdam_workspace::{blocking, sweep};
use serde_json::Value;

use crate::api::Api;
use crate::manifest::{LABEL, OWNER};
use crate::status::{has_ended, items};

/// No live owner, on whatever machine, waits this long for a pod to start.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

pub(crate) async fn collect(api: &Api) -> Result<Vec<String>> {
    let mut removed = blocking::run_blocking(|| sweep([temporary_directory()])).await?;
    let mut next = String::new();
    loop {
        let pairs = [
            ("labelSelector", &*format!("{}={}", LABEL.0, LABEL.1)),
            ("limit", "500"),
            ("continue", &next),
        ]
        .map(|(key, value)| (key, value.to_owned()));
        let query =
            url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let page = api
            .get(&api.core(&format!("pods?{query}")))
            .await
            .map_err(|refusal| api.explain(refusal))?;
        for pod in items(&page["items"]).iter().filter(|pod| is_abandoned(pod)) {
            let name = pod["metadata"]["name"]
                .as_str()
                .ok_or_else(|| Error::Other("a pod has no name".into()))?;
            api.delete(name).await?;
            removed.push(format!("pod {}", cofferdam_runtime::text::printable(name)));
        }
        match page["metadata"]["continue"].as_str() {
            None | Some("") => return Ok(removed),
            Some(token) => next = token.into(),
        }
    }
}

/// An owner on another machine cannot be asked, but its guest ends when it does.
fn is_abandoned(pod: &Value) -> bool {
    let Some(owner) = pod["metadata"]["annotations"][OWNER].as_str() else { return false };
    let age = pod["metadata"]["creationTimestamp"]
        .as_str()
        .and_then(|time| humantime::parse_rfc3339(time).ok()?.elapsed().ok());
    let is_stale =
        pod["status"]["phase"] == "Pending" && age.is_some_and(|age| age > ABANDONED_AFTER);
    is_alive(owner).map_or(has_ended(pod) || is_stale, |is_alive| !is_alive)
}
