//! A container that is removed whatever happens, and the guest inside it.

mod config;
mod handle;

use bollard::container::{AttachContainerResults, LogOutput};
use bollard::query_parameters::AttachContainerOptionsBuilder;
use cofferdam_core::backend::Spec;
use cofferdam_core::{Result, Sandbox, async_trait};
use cofferdam_host::contained::{StderrHead, explain};
use cofferdam_host::{Isolation, Launch, Loss, connect};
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

    async fn explain_loss(&mut self) -> Option<Loss> {
        // A removal from outside leaves the volumes behind.
        self.defers_removal = false;
        Some(match self.stderr.text().as_str() {
            "" => "its container was killed or removed from outside, or the engine has stopped; create a new one".into(),
            said => format!("its container has stopped, saying: {said}").into(),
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
    launch: Launch,
) -> Result<Launched> {
    let mut container =
        Container::create(engine, spec, plan.config(options, engine, spec)?).await?;
    let id = container.id().to_owned();
    let stderr = StderrHead::default();
    let started = async {
        let options = AttachContainerOptionsBuilder::new()
            .stream(true)
            .stdin(true)
            .stdout(true)
            .stderr(true)
            .build();
        let attached = engine
            .api
            .attach_container(&id, Some(options))
            .await
            .map_err(engine.failed("attach to the container"))?;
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
    let launch = launch.with_system_changes(std::sync::Arc::new(changes));
    let isolation = RunningContainer { container, stderr, defers_removal: plan.defers_removal };
    connect(spec, launch, (StreamReader::new(output), input), isolation)
        .await
        .map(|sandbox| Launched { sandbox, container_id: id })
        .map_err(explain)
}
