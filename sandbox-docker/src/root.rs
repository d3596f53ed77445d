//! Root inside a container, which is the host's own root unless the engine maps user ids.

use std::path::PathBuf;

use cofferdam_host::{SystemChange, SystemChanges};
use cofferdam_runtime::{Enforcement, Level, Restriction, Result, Safeguard, async_trait};

use crate::engine::Engine;

/// How the restrictions hold that root inside bears on.
pub(crate) fn enforcement(engine: &Engine) -> Enforcement {
    let privileges = if engine.has("rootless") || engine.has("userns") {
        let mechanism = "real ids, which the engine maps to others on the host; no_new_privs";
        Safeguard::new(Restriction::Privileges, Level::Kernel, mechanism)
    } else {
        let reason = "the policy grants root, and on this engine root inside is the host's uid 0";
        Safeguard::new(Restriction::Privileges, Level::Absent, reason)
            .with_fix("use the process backend on the image, or a rootless or remapped engine")
    };
    let mechanism = "container with a system layer for root inside, and no writable host mount";
    [privileges, Safeguard::new(Restriction::Filesystem, Level::Kernel, mechanism)]
        .into_iter()
        .collect()
}

/// Only the engine can see a container's own layer.
pub(crate) struct ContainerChanges {
    pub(crate) engine: Engine,
    pub(crate) container: String,
}

#[async_trait]
impl SystemChanges for ContainerChanges {
    async fn list(&self) -> Result<Vec<SystemChange>> {
        let listed = self.engine.api.container_changes(&self.container).await;
        let changes = listed.map_err(self.engine.failed("list the container's changes"))?;
        let describe = |change: bollard::models::FilesystemChange| SystemChange {
            path: PathBuf::from(change.path),
            is_removed: change.kind == bollard::models::ChangeType::_2,
        };
        Ok(changes.into_iter().flatten().map(describe).collect())
    }
}
