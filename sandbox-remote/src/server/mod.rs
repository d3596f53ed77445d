//! The serving side.

mod calls;
mod connection;
mod files;
mod processes;
mod work;

use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::{Result, Sandbox};
use connection::Connection;
use processes::Processes;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;

use crate::{Amender, ApprovalQueue, Listener};

/// Further clients wait in the socket's queue.
const MOST_CLIENTS: usize = 256;
const PAUSE_AFTER_AN_ERROR: Duration = Duration::from_millis(100);

/// Serves one sandbox to any number of clients. Clones share the sandbox and its background processes,
/// and each has grants of its own.
///
/// Every client can run commands, use files, read the changes, and stop or destroy the sandbox. Unless
/// it is granted more, none can change the policy, approve or name the server's paths.
#[derive(Clone)]
#[must_use]
pub struct Server {
    served: Arc<Served>,
    approvals: Option<ApprovalQueue>,
    amender: Option<Arc<dyn Amender>>,
    grants_host: bool,
}

/// A sandbox with its processes.
struct Served {
    sandbox: Arc<dyn Sandbox>,
    processes: Processes,
}

impl Served {
    fn new(sandbox: Arc<dyn Sandbox>) -> Arc<Self> {
        Arc::new(Self { sandbox, processes: Processes::default() })
    }
}

impl Server {
    /// A server for this sandbox, which may be boxed or shared.
    pub fn new(sandbox: impl Into<Arc<dyn Sandbox>>) -> Self {
        Self {
            served: Served::new(sandbox.into()),
            approvals: None,
            amender: None,
            grants_host: false,
        }
    }

    /// Lets clients see and answer the requests in this queue.
    pub fn allow_approvals(self, approvals: ApprovalQueue) -> Self {
        Self { approvals: Some(approvals), ..self }
    }

    /// Lets clients ask for amendments, which this carries out.
    pub fn allow_amendments(self, amender: impl Amender + 'static) -> Self {
        Self { amender: Some(Arc::new(amender)), ..self }
    }

    /// Lets clients name the server's own paths and ports: to apply changes, to sync, to copy files in and out,
    /// and to forward a port. A client can then read and write all that the server's user can.
    pub fn allow_host_access(self) -> Self {
        Self { grants_host: true, ..self }
    }

    /// Serves one client until it leaves. Its commands end with it, unless they run in the background.
    pub async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Send + Unpin) -> Result<()> {
        Connection::serve(self.clone(), stream).await
    }

    /// Serves every client of a name, until the future is dropped. No client can stall another.
    pub async fn serve_all(&self, listener: &Listener) -> Result<()> {
        let mut clients = JoinSet::new();
        loop {
            tokio::select! {
                Some(served) = clients.join_next() => {
                    if let Ok(Err(error)) = served {
                        tracing::debug!(%error, "a client was not served to its end");
                    }
                }
                accepted = listener.accept(), if clients.len() < MOST_CLIENTS => match accepted {
                    Ok(client) => drop(clients.spawn(Connection::serve(self.clone(), client))),
                    // Descriptors may have run out, until another client leaves.
                    Err(_) => tokio::time::sleep(PAUSE_AFTER_AN_ERROR).await,
                },
            }
        }
    }
}

cofferdam_runtime::debug_shows!(Server, approvals);
