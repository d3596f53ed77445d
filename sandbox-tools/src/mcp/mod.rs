//! The tools as a server of the Model Context Protocol.
//!
//! ```
//! # use cofferdam_runtime::{Result, SandboxBuilder};
//! # use cofferdam_tools::{Toolbox, mcp::Server};
//! # async fn example(builder: SandboxBuilder) -> Result<()> {
//! let server = Server::new();
//! let toolbox = Toolbox::new(builder.approver(server.approver()).create().await?);
//! server.serve_stdio(toolbox.clone()).await?;
//! toolbox.sandbox().changes().await?.save_patch("work.patch").await?;
//! # Ok(()) }
//! ```

mod elicitation;
mod handler;

mod transport;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cofferdam_runtime::{Approver, Error, Result};
use rmcp::service::ServerInitializeError;
use rmcp::{Peer, RoleServer, ServiceExt};
use tokio_util::sync::CancellationToken;

use crate::Toolbox;

/// How long calls may go on after the input has ended. Clients kill a server that takes seconds.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(500);

type Client = Arc<OnceLock<Peer<RoleServer>>>;

/// A server for one client.
#[derive(Debug, Default)]
pub struct Server {
    client: Client,
}

impl Server {
    /// A server that is not yet listening.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks the client's user, by elicitation. If the client cannot do that, the answer is no.
    pub fn approver(&self) -> impl Approver + use<> {
        elicitation::Elicitation(self.client.clone())
    }

    /// Serves on standard input and output, until the client leaves. Calls that are still running
    /// then, or when the future is dropped, are ended.
    pub async fn serve_stdio(self, toolbox: Toolbox) -> Result<()> {
        let (stdin, stdout) = rmcp::transport::io::stdio_pipes();
        let (lines, reading) = transport::CheckedLines::new(stdin, stdout);
        let stop = CancellationToken::new();
        let _stop_on_return = stop.clone().drop_guard();
        let handler = handler::Handler { toolbox, client: self.client };
        let serve = async {
            match handler.serve_with_ct(lines, stop).await {
                Ok(running) => running.waiting().await.map(drop).map_err(|error| error.to_string()),
                Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
                Err(error) => Err(error.to_string()),
            }
        };
        let mut serve = std::pin::pin!(serve);
        let served = tokio::select! {
            biased;
            read = reading => {
                let served = tokio::time::timeout(SHUTDOWN_TIMEOUT, serve).await;
                read.map_err(|error| error.to_string()).and(served.unwrap_or(Ok(())))
            }
            served = &mut serve => served,
        };
        served.map_err(|reason| Error::invalid("MCP message", reason))
    }
}
