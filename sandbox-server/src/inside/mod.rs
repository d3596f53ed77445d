//! The calls that are made with a sandbox's token. With E2B, a program in the sandbox answers these. Here the server
//! does, through the gate, and the sandbox has no such program.

pub(crate) mod code;
mod entries;
pub(crate) mod ports;
mod processes;
mod rpc;
pub(crate) mod transfer;
mod user;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::StatusCode;
use axum::routing::get;
use cofferdam::{Policy, Result, Sandbox};
use cofferdam_runtime::leaves;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use crate::narrowing::OnlyHosts;
use crate::refusal::{Answer, Refusal};

/// The SDKs ask for commands and files at this port, and for code cells at the next.
pub(crate) const MAIN_PORT: u16 = 49983;
pub(crate) const CODE_PORT: u16 = 49999;
/// By this, the SDKs know what they can ask for. A later one would promise metadata on files.
pub(crate) const PROTOCOL_VERSION: &str = "0.5.7";
/// The workspace, which is also the home.
pub(crate) const HOME: &str = "/home/user";

type Variables = BTreeMap<String, String>;

/// A running sandbox, with what its clients have started in it.
pub(crate) struct Live {
    pub(crate) sandbox: Arc<dyn Sandbox>,
    env: Variables,
    /// The rules that it had before its client narrowed them.
    servers_policy: Option<Arc<dyn Policy>>,
    processes: processes::Processes,
    watchers: watch::Watchers,
    contexts: code::Contexts,
    /// Its place among the most sandboxes. A client that stalls may hold this value long after the end.
    room: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Live {
    pub(crate) fn new(
        sandbox: Arc<dyn Sandbox>,
        env: Variables,
        room: OwnedSemaphorePermit,
    ) -> Self {
        Self {
            servers_policy: leaves::policy_of(&*sandbox),
            contexts: code::Contexts::new(&sandbox, &env),
            processes: processes::Processes::default(),
            watchers: watch::Watchers::default(),
            room: Mutex::new(Some(room)),
            sandbox,
            env,
        }
    }

    /// With no list, the sandbox reaches all that the server allows.
    pub(crate) async fn narrow(&self, hosts: Option<&[String]>) -> Result<()> {
        // Without a network there is nothing to take away.
        let Some(policy) = self.servers_policy.clone().filter(|policy| policy.network().is_some())
        else {
            return Ok(());
        };
        match hosts {
            Some(hosts) => self.sandbox.gate().replace_policy(OnlyHosts::new(policy, hosts)?).await,
            None => self.sandbox.gate().replace_policy(policy).await,
        }
    }

    pub(crate) async fn end(&self) -> Result<()> {
        let destroyed = self.sandbox.destroy().await;
        self.room.lock().take();
        destroyed.map(drop)
    }
}

pub(crate) fn main_router() -> Router {
    let unknown =
        async |request: Request| Refusal::unsupported(format!("{:.200}", request.uri().path()));
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/files", get(transfer::download).post(transfer::upload))
        .merge(processes::router())
        .merge(entries::router())
        .merge(watch::router())
        .fallback(unknown)
        // An upload is streamed, and the sandbox's disk limits it.
        .layer(DefaultBodyLimit::disable())
}

/// Refuses now what would otherwise fail every command.
pub(crate) fn check_variables(env: &Variables) -> Answer<()> {
    const LARGEST: usize = 1 << 20;
    if env.iter().map(|(name, value)| name.len() + value.len() + 2).sum::<usize>() > LARGEST {
        return Err(Refusal::invalid("the variables exceed 1 MiB"));
    }
    match env
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        Some((name, _)) => Err(Refusal::invalid(format!("there can be no variable {name:.100?}"))),
        None => Ok(()),
    }
}
