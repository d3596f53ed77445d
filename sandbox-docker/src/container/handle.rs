//! Owns a container. Each call to the engine runs to its end, even if its caller stops waiting:
//! one that is cut off could still take effect, unseen.

use std::collections::HashMap;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bollard::query_parameters::{
    CreateContainerOptionsBuilder, ListVolumesOptionsBuilder, RemoveContainerOptionsBuilder,
    RemoveVolumeOptions, WaitContainerOptionsBuilder,
};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::engine::{Engine, from_json, status};

pub(crate) const OWNER_LABEL: &str = "cofferdam.owner";
const SANDBOX_LABEL: &str = "cofferdam.sandbox";
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Container {
    engine: Engine,
    /// The id is empty once the container has been removed.
    id: String,
    sandbox: String,
    starting: Option<JoinHandle<Result<()>>>,
}

fn joined<T>(result: Result<Result<T>, tokio::task::JoinError>) -> Result<T> {
    result.map_err(Error::other)?
}

impl Container {
    /// The container and its volumes are labelled with this process and the sandbox.
    pub(crate) async fn create(engine: &Engine, spec: &Spec, mut config: Value) -> Result<Self> {
        let sandbox = spec.identity().sandbox().to_string();
        let labels = json!({ OWNER_LABEL: cofferdam_leftovers::owner(), SANDBOX_LABEL: sandbox });
        let mounts = config["HostConfig"]["Mounts"].as_array_mut().into_iter().flatten();
        for mount in mounts.filter(|mount| mount["Type"] == "volume") {
            mount["VolumeOptions"]["Labels"] = labels.clone();
        }
        config["Labels"] = labels;
        let engine = engine.clone();
        let config = from_json(config)?;
        let creating = tokio::spawn(async move {
            let options = CreateContainerOptionsBuilder::new().build();
            let created = engine.api.create_container(Some(options), config).await;
            let created =
                created.map_err(|error| unavailable(engine.failed("create a container")(error)))?;
            for warning in &created.warnings {
                tracing::debug!(warning, "from the engine");
            }
            Ok(Self { engine, id: created.id, sandbox, starting: None })
        });
        joined(creating.await)
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) async fn start(&mut self) -> Result<()> {
        let engine = self.engine.clone();
        let id = self.id.clone();
        let starting = async move {
            let started = engine.api.start_container(&id, None).await;
            started.map_err(|error| unavailable(engine.failed("start the container")(error)))
        };
        let started = self.starting.insert(tokio::spawn(starting)).await;
        self.starting = None;
        joined(started)
    }

    pub(crate) async fn remove(&mut self) -> Result<()> {
        match self.begin_removal() {
            Some(removing) => joined(removing.await),
            None => Ok(()),
        }
    }

    /// Returns once Docker has seen every process end. It then removes the container by itself.
    pub(crate) async fn kill_and_leave(&mut self) -> Result<()> {
        let killed = self.engine.api.kill_container(&self.id, None).await;
        // These two say that it is gone, and that it has stopped.
        if killed.is_err_and(|error| !matches!(status(&error), Some(404 | 409))) {
            return self.remove().await;
        }
        self.id.clear();
        Ok(())
    }

    /// With no runtime left, a container that runs still ends with its attachment, and removes itself.
    fn begin_removal(&mut self) -> Option<JoinHandle<Result<()>>> {
        let runtime = tokio::runtime::Handle::try_current().ok().filter(|_| !self.id.is_empty())?;
        let engine = self.engine.clone();
        let id = std::mem::take(&mut self.id);
        let starting = self.starting.take();
        let label = format!("{SANDBOX_LABEL}={}", self.sandbox);
        Some(runtime.spawn(async move {
            if let Some(starting) = starting {
                // The container is removed whether or not it has started.
                starting.await.ok();
            }
            remove(&engine, &id).await?;
            // `docker rm` from outside leaves them.
            remove_volumes(&engine, &label, |_| true).await.map(drop)
        }))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.begin_removal();
    }
}

fn unavailable(error: Error) -> Error {
    match error {
        Error::Other(cause) => Error::Unavailable {
            reason: cause.to_string(),
            fix: "\"cofferdam doctor\" shows what the engine offers".into(),
        },
        other => other,
    }
}

/// Returns when it and its volumes are gone. The engine may be removing it already.
pub(crate) async fn remove(engine: &Engine, id: &str) -> Result<()> {
    let backoff =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(20)).with_max_times(7);
    // Only an engine that answered can do better on the next attempt.
    let removing =
        (|| try_to_remove(engine, id)).retry(backoff).when(|error| status(error).is_some());
    let removed = tokio::time::timeout(REMOVAL_TIMEOUT, removing)
        .await
        .unwrap_or(Err(bollard::errors::Error::RequestTimeoutError));
    removed.map_err(engine.failed("remove the container"))
}

async fn try_to_remove(engine: &Engine, id: &str) -> Result<(), bollard::errors::Error> {
    let options = RemoveContainerOptionsBuilder::new().force(true).v(true).build();
    let Err(error) = engine.api.remove_container(id, Some(options)).await else { return Ok(()) };
    match status(&error) {
        Some(404) => return Ok(()),
        Some(409) if !engine.is_podman => {
            let options = WaitContainerOptionsBuilder::new().condition("removed").build();
            let waiting = engine.api.wait_container(id, Some(options));
            // Whether or not the wait ends in time, the next attempt shows if the container is gone.
            tokio::time::timeout(REMOVAL_TIMEOUT / 8, waiting.count()).await.ok();
        }
        _ => {}
    }
    Err(error)
}

/// Removes the volumes that have this label, are not in use and are chosen by their owner. Names each.
pub(crate) async fn remove_volumes(
    engine: &Engine,
    label: &str,
    is_chosen: fn(&str) -> bool,
) -> Result<Vec<String>> {
    let filters = HashMap::from([("label", vec![label])]);
    let options = ListVolumesOptionsBuilder::new().filters(&filters).build();
    let listing = engine.api.list_volumes(Some(options)).await;
    let mut removed = Vec::new();
    for volume in listing.map_err(engine.failed("list volumes"))?.volumes.unwrap_or_default() {
        if volume.labels.get(OWNER_LABEL).is_some_and(|owner| is_chosen(owner)) {
            match engine.api.remove_volume(&volume.name, None::<RemoveVolumeOptions>).await {
                Err(error) if matches!(status(&error), Some(404 | 409)) => {}
                other => removed
                    .push(other.map(|()| volume.name).map_err(engine.failed("remove a volume"))?),
            }
        }
    }
    Ok(removed)
}
