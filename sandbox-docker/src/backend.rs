//! The backend, and what can be chosen about it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_image::Observer;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Backend, Result, Sandbox, async_trait};
use tokio::sync::OnceCell;

use crate::engine::Engine;
use crate::options::Options;
use crate::{Progress, Pull, create, garbage, image};

/// Sandboxes in containers of any Linux image, on an engine that speaks Docker's API 1.41 or later.
///
/// The container has a user that is not root, no capability, a read-only root and no network
/// interface. A policy can grant root inside. There is no way to ask for privileges, the host's namespaces or the engine's socket.
#[derive(Debug, Clone)]
#[must_use]
pub struct DockerBackend {
    options: Options,
    host: Option<String>,
    certificates: Option<PathBuf>,
    engine: Arc<OnceCell<Engine>>,
}

impl DockerBackend {
    /// A backend for this image, on the engine that the `docker` command would use, or else on
    /// Podman's socket.
    pub fn new(image: impl Into<String>) -> Self {
        Self {
            options: Options { image: image.into(), ..Options::default() },
            host: None,
            certificates: None,
            engine: Arc::default(),
        }
    }

    /// Uses the engine at this address, such as `unix:///run/podman/podman.sock` or `tcp://host:2376`.
    pub fn host(self, address: impl Into<String>) -> Self {
        Self { host: Some(address.into()), engine: Arc::default(), ..self }
    }

    /// Talks to the engine over TLS, with the `ca.pem`, `cert.pem` and `key.pem` in this directory.
    pub fn certificates(self, directory: impl AsRef<Path>) -> Self {
        Self { certificates: Some(directory.as_ref().into()), engine: Arc::default(), ..self }
    }

    /// When to pull the image. The login comes from Docker's own configuration.
    pub fn pull(self, pull: Pull) -> Self {
        Self { options: Options { pull, ..self.options }, ..self }
    }

    /// A shell script that adds to the image, such as `apt-get update && apt-get install -y jq`.
    ///
    /// It runs once for each image, as root, with the policy's network and without the workspace.
    /// The engine keeps the result.
    pub fn set_up(self, script: impl Into<String>) -> Self {
        Self { options: Options { set_up: Some(script.into()), ..self.options }, ..self }
    }

    /// Uses one of the engine's runtimes, such as `runsc`.
    pub fn runtime(self, name: impl Into<String>) -> Self {
        Self { options: Options { runtime: Some(name.into()), ..self.options }, ..self }
    }

    /// A seccomp profile in JSON, in place of the engine's. The guest's own filter always holds too.
    pub fn seccomp_profile(self, file: impl AsRef<Path>) -> Self {
        Self {
            options: Options { seccomp_profile: Some(file.as_ref().into()), ..self.options },
            ..self
        }
    }

    /// An AppArmor profile that is loaded on the engine's host, in place of the engine's.
    pub fn apparmor_profile(self, name: impl Into<String>) -> Self {
        Self { options: Options { apparmor_profile: Some(name.into()), ..self.options }, ..self }
    }

    /// An SELinux type, in place of the engine's.
    pub fn selinux_type(self, name: impl Into<String>) -> Self {
        Self { options: Options { selinux_type: Some(name.into()), ..self.options }, ..self }
    }

    /// The cgroup that containers are made beneath.
    pub fn cgroup_parent(self, path: impl Into<String>) -> Self {
        Self { options: Options { cgroup_parent: Some(path.into()), ..self.options }, ..self }
    }

    /// Whether `destroy` returns as soon as every process is dead and saved work is safe.
    ///
    /// The engine then removes the container and its volumes by itself. A failure to do so is not
    /// reported, and leaves them to `collect_garbage`. It is off by default. It has no effect on Podman,
    /// or if the workspace or a volume is read-only.
    pub fn defer_removal(self, enabled: bool) -> Self {
        Self { options: Options { defers_removal: enabled, ..self.options }, ..self }
    }

    /// Is told of pulls, set-up and copies as they go. It must not block.
    pub fn on_progress(self, observer: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        Self { options: Options { observer: Observer::new(observer), ..self.options }, ..self }
    }

    /// Reaches the engine, and says in one line which it is and what it offers.
    pub async fn describe_engine(&self) -> Result<String> {
        Ok(self.engine().await?.to_string())
    }

    /// Writes an image that the engine has to a file, as `docker save` does.
    pub async fn save_image(&self, name: &str, file: impl AsRef<Path>) -> Result<()> {
        image::save(self.engine().await?, name, file.as_ref()).await
    }

    async fn engine(&self) -> Result<&Engine> {
        self.engine
            .get_or_try_init(|| Engine::connect(self.host.as_deref(), self.certificates.as_deref()))
            .await
    }
}

#[async_trait]
impl Backend for DockerBackend {
    fn name(&self) -> &str {
        "docker"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        create::create(&self.options, self.engine(), spec).await
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        garbage::collect(self.engine().await?).await
    }
}
