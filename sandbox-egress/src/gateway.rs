//! One sandbox's gateway, as its backend sees it.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use cofferdam_core::backend::{Spec, Traffic};
use cofferdam_core::network::{Endpoint, Host};
use cofferdam_core::{CredentialBroker, Result, SecretString, async_trait};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::dial::Dialler;
use crate::leases::Leases;
use crate::meter::Meter;
use crate::names::{self, Names};
use crate::packages::Registries;
use crate::tls::{Authority, Trust};
use crate::{Duplex, Scrubber, Setup, connection, setup};

/// Beyond these, a query goes unanswered, and its client asks again.
const MOST_QUERIES: usize = 4096;

/// Finds the broker that a source names.
pub type Brokers = fn(&Spec, &str) -> Result<Arc<dyn CredentialBroker>>;

/// What is known of the other end of a connection, beside its bytes.
#[async_trait]
pub trait Client: Send + Sync + 'static {
    /// Says whether the connection now waits for a person.
    fn set_waiting(&self, is_waiting: bool);

    /// Returns when the client can no longer be answered.
    async fn gone(&self);

    /// Ends the connection, once its stream has been dropped, and waits until that is done.
    async fn close(&self);
}

/// The answer to a DNS query.
#[derive(Debug)]
pub struct Answer {
    /// The DNS message.
    pub packet: Vec<u8>,
    /// The address that it names, and the ports to listen on there before it is delivered.
    pub listen: Option<(Ipv4Addr, Vec<u16>)>,
}

/// The gateway of one sandbox. End it with [`shut_down`](Self::shut_down).
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) traffic: Traffic,
    pub(crate) names: Names,
    pub(crate) meter: Arc<Meter>,
    pub(crate) dialler: Dialler,
    pub(crate) authority: Authority,
    pub(crate) trust: Trust,
    pub(crate) leases: Arc<Leases>,
    pub(crate) registries: Registries,
    pub(crate) tasks: TaskTracker,
    pub(crate) stop: CancellationToken,
    queries: Arc<Semaphore>,
}

impl Shared {
    pub(crate) fn endpoint(&self, host: Host, port: u16) -> Endpoint {
        let mut endpoint = Endpoint::new(host, port);
        endpoint.registry = self.registries.ecosystem_at(&endpoint);
        endpoint
    }
}

impl Gateway {
    /// Prepares the gateway that the policy asks for, if any, and what the sandbox needs to use it.
    /// It reads files and may run the host's package clients, so call it where it may block.
    pub fn prepare(spec: &Spec, brokers: Brokers) -> Result<Option<(Self, Setup)>> {
        let Some(traffic) = spec.traffic() else { return Ok(None) };
        let (network, registries) = (traffic.network(), Registries::locate(&traffic.network())?);
        let shared = Shared {
            names: Names::default(),
            meter: Arc::new(Meter::new(&network.limits)),
            dialler: Dialler::new(spec.resolver()),
            authority: Authority::new(spec.identity().sandbox())?,
            trust: Trust::load(&network.roots)?,
            leases: Leases::new(spec, &traffic, brokers, registries.logins())?,
            registries,
            traffic,
            tasks: TaskTracker::new(),
            stop: CancellationToken::new(),
            queries: Arc::new(Semaphore::new(MOST_QUERIES)),
        };
        let setup = setup::describe(&shared, &network);
        Ok(Some((Self(Arc::new(shared)), setup)))
    }

    /// Takes a DNS message, and replies if it is a query.
    pub fn query(&self, packet: Vec<u8>, reply: impl FnOnce(Answer) + Send + 'static) {
        let (shared, Ok(turn)) = (self.0.clone(), self.0.queries.clone().try_acquire_owned())
        else {
            return;
        };
        self.0.tasks.spawn(self.0.stop.clone().run_until_cancelled_owned(async move {
            names::answer(&shared, &packet).await.map(reply);
            drop(turn);
        }));
    }

    /// Takes a connection to this address in the sandbox. If it is dropped unclosed, reset it.
    pub fn connect(&self, to: SocketAddr, stream: impl Duplex, client: impl Client) {
        if let Some(seat) = self.0.meter.seat() {
            self.0.tasks.spawn(connection::serve(
                self.0.clone(),
                to,
                Box::new(stream),
                Box::new(client),
                seat,
            ));
        }
    }

    /// The variables that hold exposed credentials, issued if need be, for a command about to start.
    pub async fn exposed(&self) -> Result<Vec<(String, SecretString)>> {
        self.0.leases.exposed().await
    }

    /// Set if a command's output may hold an exposed credential.
    pub fn output_scrubber(&self) -> Option<Scrubber> {
        self.0.leases.exposes().then(|| self.0.leases.secrets.scrubber())
    }

    /// Stops using a credential, cuts the connections that carried it, and revokes its leases.
    pub async fn revoke(&self, credential: &str) -> Result<()> {
        self.0.leases.revoke(credential).await
    }

    /// Ends every connection, and revokes every lease.
    pub async fn shut_down(&self) -> Result<()> {
        self.0.stop.cancel();
        self.0.tasks.close();
        self.0.tasks.wait().await;
        self.0.leases.revoke_all().await
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Gateway")
            .field("gate", self.0.traffic.gate())
            .finish_non_exhaustive()
    }
}
