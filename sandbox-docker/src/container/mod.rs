//! A container that is removed whatever happens, and the guest inside it.

mod config;
mod handle;

use bollard::container::{AttachContainerResults, LogOutput};
use bollard::query_parameters::AttachContainerOptionsBuilder;
use cofferdam_host::contained::{StderrHead, explain};
use cofferdam_host::{Isolation, Launch, connect};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Result, Sandbox, async_trait};
pub(crate) use config::{ContainerPlan, Mount, Privileges};
use futures_util::StreamExt;
pub(crate) use handle::{Container, OWNER_LABEL, remove, remove_volumes};
use tokio_util::io::StreamReader;

use crate::engine::Engine;
use crate::options::Options;
use crate::root::ContainerChanges;

struct RunningContainer {
    container: Container,
    /// What the guest or its runtime has written to its standard error.
    stderr: StderrHead,
    defers_removal: bool,
}

#[async_trait]
impl Isolation for RunningContainer {
    async fn tear_down(&mut self) -> Result<()> {
        if self.defers_removal {
            self.container.kill_and_leave().await
        } else {
            self.container.remove().await
        }
    }

    async fn explain_loss(&mut self) -> Option<String> {
        // A removal from outside leaves the volumes behind.
        self.defers_removal = false;
        Some(match self.stderr.text().as_str() {
            "" => "its container was killed or removed from outside, or the engine has stopped; create a new one".into(),
            said => format!("its container has stopped, saying: {said}"),
        })
    }
}

pub(crate) struct Launched {
    pub(crate) sandbox: Box<dyn Sandbox>,
    pub(crate) container_id: String,
}

/// Starts a container, and greets its guest.
pub(crate) async fn launch(
    options: &Options,
    engine: &Engine,
    spec: &Spec,
    plan: ContainerPlan,
    mut launch: Launch,
) -> Result<Launched> {
    let mut container =
        Container::create(engine, spec, plan.config(options, engine, spec)?).await?;
    let id = container.id().to_owned();
    let stderr = StderrHead::default();
    let started = async {
        let options = AttachContainerOptionsBuilder::new().stream(true).stdin(true);
        let options = options.stdout(true).stderr(true).build();
        let attaching = engine.api.attach_container(&id, Some(options));
        let attached = attaching.await.map_err(engine.failed("attach to the container"))?;
        container.start().await.map(|()| attached)
    };
    let AttachContainerResults { output, input } = match started.await {
        Ok(attached) => attached,
        Err(error) => return container.remove().await.and(Err(error)),
    };
    let stderr_writer = stderr.clone();
    let output = output.map(move |piece| match piece.map_err(std::io::Error::other)? {
        LogOutput::StdErr { message } => {
            stderr_writer.add(&message);
            Ok(bytes::Bytes::new())
        }
        other => std::io::Result::Ok(other.into_bytes()),
    });
    let changes = ContainerChanges { engine: engine.clone(), container: id.clone() };
    if let Some(system) = &mut launch.system {
        system.changes = Some(std::sync::Arc::new(changes));
    }
    let isolation = RunningContainer { container, stderr, defers_removal: plan.defers_removal };
    connect(spec, launch, (StreamReader::new(output), input), isolation)
        .await
        .map(|sandbox| Launched { sandbox, container_id: id })
        .map_err(explain)
}
