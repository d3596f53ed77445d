//! The life of a workspace: provisioning, snapshots and the end.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use adk_sandbox::SandboxError;
use adk_sandbox::workspace::{
    Manifest, ManifestEntry, SandboxClient, SandboxSession, SessionHandle, SnapshotId,
    validate_relative_path,
};
use cofferdam::storage::open_snapshot;
use cofferdam::{Command, Identity, Sandbox, SandboxBuilder, SandboxId, Workspace, async_trait};

use crate::session::Session;
use crate::{convert, stderr_of};

/// A `SandboxClient` that gives each session a sandbox from one builder.
///
/// The runner stops a session when its run ends. To keep the work, give the builder a store with
/// `save_work_in`: a session's handle is the id that its work is saved under.
#[derive(Debug)]
pub struct CofferdamClient {
    builder: SandboxBuilder,
    snapshots: Option<PathBuf>,
    sessions: Mutex<HashMap<SessionHandle, Arc<dyn Sandbox>>>,
}

impl CofferdamClient {
    /// A client that cannot take snapshots.
    pub fn new(builder: SandboxBuilder) -> Self {
        Self { builder, snapshots: None, sessions: Mutex::default() }
    }

    /// Keeps snapshots in this directory, from which any later process can resume them.
    #[must_use]
    pub fn snapshots_in(self, directory: impl Into<PathBuf>) -> Self {
        Self { snapshots: Some(directory.into()), ..self }
    }

    /// The sandbox of a session that has not been stopped.
    pub fn sandbox(&self, handle: &SessionHandle) -> Result<Arc<dyn Sandbox>, SandboxError> {
        let missing = || SandboxError::SessionNotFound { handle: handle.0.clone() };
        self.sessions().get(handle).cloned().ok_or_else(missing)
    }

    fn sessions(&self) -> MutexGuard<'_, HashMap<SessionHandle, Arc<dyn Sandbox>>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, sandbox: Box<dyn Sandbox>) -> SessionHandle {
        let handle = SessionHandle::new(sandbox.id().to_string());
        self.sessions().insert(handle.clone(), sandbox.into());
        handle
    }

    fn snapshot_directory(&self) -> Result<&PathBuf, SandboxError> {
        let fix = "snapshots need a directory; call CofferdamClient::snapshots_in";
        self.snapshots.as_ref().ok_or_else(|| SandboxError::InvalidRequest(fix.into()))
    }
}

#[async_trait]
impl SandboxClient for CofferdamClient {
    async fn provision(&self, manifest: &Manifest) -> Result<SessionHandle, SandboxError> {
        let sandbox = self.builder.create().await.map_err(convert)?;
        for entry in &manifest.entries {
            let (ManifestEntry::File { path, .. }
            | ManifestEntry::Directory { path }
            | ManifestEntry::GitRepo { path, .. }) = entry;
            validate_relative_path(path)?;
            add(&*sandbox, entry).await.map_err(|error| SandboxError::ProvisionFailed {
                resource: path.clone(),
                reason: error.to_string(),
                suggestion: "A clone runs inside, so the policy must allow its host.".into(),
            })?;
        }
        Ok(self.keep(sandbox))
    }

    async fn start(&self, handle: &SessionHandle) -> Result<Box<dyn SandboxSession>, SandboxError> {
        Ok(Box::new(Session(self.sandbox(handle)?)))
    }

    async fn stop(&self, handle: &SessionHandle) -> Result<(), SandboxError> {
        let sandbox = self.sandbox(handle)?;
        self.sessions().remove(handle);
        sandbox.destroy().await.map(drop).map_err(convert)
    }

    async fn snapshot(&self, handle: &SessionHandle) -> Result<SnapshotId, SandboxError> {
        let sandbox = self.sandbox(handle)?;
        let directory = self.snapshot_directory()?;
        std::fs::create_dir_all(directory)?;
        // A fresh sandbox id serves as a random name.
        let id = Identity::new("snapshot", "snapshot").map_err(convert)?.sandbox().to_string();
        let snapshot = sandbox.snapshot().await.map_err(convert)?;
        snapshot.save(directory.join(&id)).await.map_err(convert)?;
        Ok(SnapshotId::new(id))
    }

    async fn resume(&self, id: &SnapshotId) -> Result<SessionHandle, SandboxError> {
        let file = self.snapshot_directory()?.join(id.as_str());
        // Parsing keeps an id from naming a file elsewhere.
        if id.as_str().parse::<SandboxId>().is_err() || !file.exists() {
            return Err(SandboxError::SnapshotNotFound { id: id.0.clone() });
        }
        let snapshot = open_snapshot(file).await.map_err(convert)?;
        let builder = self.builder.clone().workspace(Workspace::from_snapshot(&snapshot));
        Ok(self.keep(builder.create().await.map_err(convert)?))
    }
}

async fn add(sandbox: &dyn Sandbox, entry: &ManifestEntry) -> cofferdam::Result<()> {
    match entry {
        ManifestEntry::File { path, content } => sandbox.write(path, content).await,
        ManifestEntry::Directory { path } => sandbox.create_dir(path).await,
        ManifestEntry::GitRepo { url, branch, path } => {
            let branch = branch.iter().map(|branch| format!("--branch={branch}"));
            let clone = Command::new("git").arg("clone").args(branch).args(["--", url, path]);
            match sandbox.exec(clone).await? {
                output if output.success() => Ok(()),
                output => Err(cofferdam::Error::Other(stderr_of(&output).into())),
            }
        }
    }
}
