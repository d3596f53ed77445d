//! For the authors of backends. Applications need only [`Backend`] itself.
//!
//! A backend receives a checked [`Spec`] and absolute, normalized paths. It need not consult the
//! policy or write audit records for calls on its [`Sandbox`]: the builder's wrapper does that.

use std::sync::Arc;

use async_trait::async_trait;

pub use crate::changes::ChangeStore;
pub use crate::child::{Control, Events};
pub use crate::ending::EndSignal;
pub use crate::file_streams::{FileSink, FileSource};
pub use crate::gate::{Adapter, Approved, InUse, Lineage, Process, Traffic, Witnessed};
pub use crate::remotes::{GitClient, GitRemotes, GitService, GitStream};
pub use crate::sandbox::{CopyOptions, FileAnswer, FileOperation, Info, Plumbing};
pub use crate::snapshot::SnapshotStore;
pub use crate::spec::{Spec, WorkOptions};
pub use crate::volume::{Claim, Mount, VolumeSource};
use crate::{Result, Sandbox};

/// Builds one kind of isolation.
#[async_trait]
pub trait Backend: Send + Sync {
    /// A short name, such as `process`.
    fn name(&self) -> &str;

    /// Creates a sandbox. It must have all that the specification asks for, such as volumes or a
    /// snapshot, or else be refused. If this fails or the future is dropped, nothing may be left behind.
    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>>;

    /// Removes what processes that have died left behind, and never a live one's. Describes each.
    async fn collect_garbage(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Stands between the finished sandbox, gate and all, and the caller. This lets the conformance
    /// suite test a layer above the gate.
    #[doc(hidden)]
    async fn present(&self, sandbox: Box<dyn Sandbox>) -> Result<Box<dyn Sandbox>> {
        Ok(sandbox)
    }
}

#[async_trait]
impl<B: Backend + ?Sized> Backend for Arc<B> {
    fn name(&self) -> &str {
        B::name(self)
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        B::create(self, spec).await
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        B::collect_garbage(self).await
    }

    async fn present(&self, sandbox: Box<dyn Sandbox>) -> Result<Box<dyn Sandbox>> {
        B::present(self, sandbox).await
    }
}
