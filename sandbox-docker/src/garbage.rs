//! Removes what dead owners left on an engine.

use cofferdam_workspace::blocking::run_blocking;
use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use bollard::models::ContainerSummaryStateEnum as State;
use bollard::query_parameters::ListContainersOptionsBuilder;
use cofferdam_leftovers::{is_alive, temporary_directory};
use cofferdam_runtime::Result;
use cofferdam_workspace::sweep;

use crate::container::{self, OWNER_LABEL};
use crate::engine::Engine;

/// No live owner, on whatever machine, keeps a container that is not running for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

pub(crate) async fn collect(engine: &Engine) -> Result<Vec<String>> {
    let labelled = HashMap::from([("label", vec![OWNER_LABEL])]);
    let mut removed = Vec::new();
    let options = ListContainersOptionsBuilder::new().all(true).filters(&labelled).build();
    let listing = engine.api.list_containers(Some(options)).await;
    for found in listing.map_err(engine.failed("list containers"))? {
        let owner = found.labels.as_ref().and_then(|labels| labels.get(OWNER_LABEL));
        let Some(owner) = owner.filter(|owner| !owner.is_empty()) else { continue };
        let created = Duration::from_secs(found.created.unwrap_or(0).clamp(0, 1 << 40) as u64);
        let age = (UNIX_EPOCH + created).elapsed().unwrap_or_default();
        let is_stale = matches!(found.state, Some(State::CREATED | State::EXITED | State::DEAD))
            && age > ABANDONED_AFTER;
        let is_abandoned = is_alive(owner).map_or(is_stale, |is_alive| !is_alive);
        if is_abandoned && let Some(id) = found.id {
            container::remove(engine, &id).await?;
            removed.push(format!("container {id:.12}"));
        }
    }
    let volumes =
        container::remove_volumes(engine, OWNER_LABEL, |owner| is_alive(owner) == Some(false))
            .await?;
    removed.extend(volumes.iter().map(|name| format!("volume {name:.12}")));
    removed.extend(crate::image::prune(engine).await?);
    removed.extend(run_blocking(|| sweep([temporary_directory()])).await?);
    Ok(removed)
}
