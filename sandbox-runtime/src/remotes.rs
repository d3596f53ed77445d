//! What the gateway needs of whoever serves a sandbox's git remotes.

use async_trait::async_trait;
use tokio::io::AsyncRead;

use crate::{Action, Permit, Result};

/// The body of a request or of an answer in git's protocol.
pub type GitStream = Box<dyn AsyncRead + Send + Unpin>;

/// The two things that git asks of a server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitService {
    /// It serves a fetch.
    UploadPack,
    /// It takes a push.
    ReceivePack,
}

/// The git inside that has made a request.
#[async_trait]
pub trait GitClient: Send + Sync {
    /// Puts an action to the gate. The client's command does not run out of time while a person decides.
    async fn admit(&self, action: &Action) -> Result<Permit>;
}

/// A sandbox's git remotes. Both methods speak version 0 of git's protocol, without its HTTP.
#[async_trait]
pub trait GitRemotes: Send + Sync {
    /// Lists the branches and tags that a remote has now.
    async fn list(
        &self,
        remote: &str,
        service: GitService,
        client: &dyn GitClient,
    ) -> Result<Vec<u8>>;

    /// Answers one of the requests that follow such a list.
    async fn answer(
        &self,
        remote: &str,
        service: GitService,
        request: GitStream,
        client: &dyn GitClient,
    ) -> Result<GitStream>;
}
