//! Serves sandboxes over HTTP, to programs that are written for E2B's SDKs. It is an application of the `cofferdam`
//! crate, so all that a client asks for passes the gate of its sandbox.
//!
//! ```no_run
//! use cofferdam::config::{Config, Plan};
//! use cofferdam_server::{Server, ServerOptions};
//!
//! # async fn example() -> cofferdam::Result<()> {
//! let options = ServerOptions::new("127.0.0.1:8700".parse().unwrap(), "keys", "state");
//! let server = Server::start(Plan::new(Config::default()), options, |line| eprintln!("{line}")).await?;
//! server.serve_until(std::future::pending()).await
//! # }
//! ```

#![forbid(unsafe_code)]

mod api;
mod fleet;
mod inside;
mod keys;
mod listen;
mod metrics;
mod narrowing;
mod record;
mod refusal;
mod route;
mod shelves;
mod templates;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cofferdam::config::Plan;
use cofferdam::{Error, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::fleet::Fleet;
use crate::keys::Keys;
use crate::listen::Listener;
use crate::route::Routes;
use crate::shelves::Shelves;
use crate::templates::Templates;

/// A pod whose server has died ends a little later, so one collection at the start would miss it.
const GARBAGE_INTERVAL: Duration = Duration::from_secs(60);

/// Hears what the person who runs the server should know, a line at a time.
type Notes = Arc<dyn Fn(String) + Send + Sync>;

/// What a server has beside the plan of its sandboxes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ServerOptions {
    /// Where it listens.
    pub address: SocketAddr,
    /// The file of keys, with `KEY` or `NAME KEY` on each line.
    pub key_file: PathBuf,
    /// Where paused sandboxes and snapshots are kept. One server uses it at a time.
    pub state: PathBuf,
    /// The files of the certificate chain and of its key, in PEM.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Whether it may do without TLS on an address that is not loopback.
    pub waives_tls: bool,
    /// The images that clients can name, beside those on this machine.
    pub templates: BTreeMap<String, String>,
    /// The most sandboxes that run at once.
    pub most_sandboxes: usize,
    /// How many sandboxes of the default template are kept ready.
    pub warm: usize,
}

impl ServerOptions {
    /// Room for 256 sandboxes, with none kept ready and no TLS.
    pub fn new(address: SocketAddr, key_file: impl AsRef<Path>, state: impl AsRef<Path>) -> Self {
        Self {
            address,
            key_file: key_file.as_ref().into(),
            state: state.as_ref().into(),
            tls: None,
            waives_tls: false,
            templates: BTreeMap::new(),
            most_sandboxes: 256,
            warm: 0,
        }
    }
}

/// A server that is listening.
pub struct Server {
    listener: Listener,
    keys: Keys,
    fleet: Arc<Fleet>,
}

impl Server {
    /// Checks all that can be checked, with a sandbox of each template that it is given, and listens.
    ///
    /// No client gets more than the plan grants. `notes` hears of what goes wrong later, and must not block.
    pub async fn start(
        plan: Plan,
        options: ServerOptions,
        notes: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<Self> {
        if !(1..=100_000).contains(&options.most_sandboxes) {
            return Err(Error::invalid("usage", "the most sandboxes must be from 1 to 100,000"));
        }
        let notes: Notes = Arc::new(notes);
        let keys = Keys::read(&options.key_file)?;
        let listener = Listener::bind(&options).await?;
        let shelves = Shelves::open(&options.state)?;
        make_room_for_descriptors();
        let templates = Templates::new(plan, &options, notes.clone()).await?;
        let fleet = Fleet::open(templates, shelves, options.most_sandboxes, notes)?;
        Ok(Self { listener, keys, fleet })
    }

    /// The URL that clients reach it at.
    pub fn url(&self) -> String {
        self.listener.url()
    }

    /// Serves until `end` is ready. Then it pauses the sandboxes that pause at their time-out, and kills the others.
    pub async fn serve_until(self, end: impl Future<Output = ()>) -> Result<()> {
        let routes = Routes::new(self.keys, self.fleet.clone());
        let collect = async {
            loop {
                self.fleet.templates.collect_garbage().await;
                tokio::time::sleep(GARBAGE_INTERVAL).await;
            }
        };
        tokio::select! {
            () = self.listener.serve(routes) => {}
            () = collect => {}
            () = end => {}
        }
        self.fleet.close().await
    }
}

cofferdam_runtime::debug_shows!(Server, url());

/// Each sandbox and each client takes descriptors, and the usual soft limit is 1,024.
fn make_room_for_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(65_536);
    let current = limit.current.map(|now| now.max(wanted));
    // If the limit cannot be raised, creations fail sooner, and say why.
    setrlimit(Resource::Nofile, Rlimit { current, ..limit }).ok();
}
