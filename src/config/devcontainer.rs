//! The backend of a sandbox whose image its workspace's `devcontainer.json` describes.

use std::sync::Arc;

use cofferdam_build::{Devcontainer, DevcontainerImage};
use sha2::{Digest, Sha256};

use super::backends::Observer;
use super::{BackendKind, Config, PullWhen, usage};
use crate::backend::Spec;
use crate::images::{ImageBuild, ImageStore};
use crate::{Backend, Result, Sandbox, async_trait};

pub(super) fn backend(
    config: &Config,
    observer: &Observer,
    defers_removal: bool,
) -> Result<Arc<dyn Backend>> {
    let kind = config.backend_kind()?;
    let project = config
        .directory()
        .ok_or_else(|| usage("--devcontainer needs a directory as the workspace"))?;
    let mut plain = Config { devcontainer: false, ..config.clone() };
    let build = match Devcontainer::read(project)?.image {
        DevcontainerImage::Named(name) => {
            plain.image = Some(name);
            return plain.build_backend(observer, defers_removal);
        }
        DevcontainerImage::Build(build) => build.pull(config.pull()),
    };
    if !matches!(kind, BackendKind::Process | BackendKind::Vm) {
        return Err(usage(
            "a devcontainer is built for --backend process or vm; build it for an engine yourself",
        ));
    }
    let path = project.canonicalize().map_err(|error| crate::Error::io("find", project, error))?;
    let digest = hex::encode(Sha256::digest(path.as_os_str().as_encoded_bytes()));
    let name = format!("localhost/devcontainer:{digest:.16}");
    plain.image = Some(name.clone());
    plain.pull = Some(PullWhen::Never);
    let inner = plain.build_backend(observer, defers_removal)?;
    Ok(Arc::new(Building { build, name, observer: observer.clone(), inner }))
}

/// Names the settings of that file which a sandbox does not get.
pub(super) fn note(config: &Config) -> Option<String> {
    if !config.devcontainer {
        return None;
    }
    // The sandbox has just been made from this file, so there is no error to report.
    Devcontainer::read(config.directory()?).ok()?.note
}

/// Builds the image under the sandbox's own rules, before each sandbox. That is quick when nothing has changed.
struct Building {
    build: ImageBuild,
    name: String,
    observer: Observer,
    inner: Arc<dyn Backend>,
}

#[async_trait]
impl Backend for Building {
    fn name(&self) -> &str {
        self.inner.name()
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        let observer = self.observer.clone();
        let store = ImageStore::open_default()?.on_progress(move |progress| observer(progress));
        self.build.run_under(&store, spec, &self.name).await?;
        self.inner.create(spec).await
    }
}
