//! One sandbox's gateway, as its backend sees it.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use cofferdam_runtime::backend::{GitRemotes, Spec};
use cofferdam_runtime::network::{Ecosystem, Network};
use cofferdam_runtime::{Result, SecretString};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::dialler::Dialler;
use crate::leases::Leases;
use crate::meter::Meter;
use crate::names::Names;
use crate::packages::Registries;
use crate::state::GatewayState;
use crate::tls::{Authority, Trust};
use crate::{Answer, Brokers, Client, Duplex, Scrubber, Setup, connection, lookup, setup};

/// Beyond this many, a query goes unanswered, and its client asks again.
const MOST_QUERIES: usize = 4096;

/// The gateway of one sandbox. End it with [`shut_down`](Self::shut_down).
#[derive(Clone)]
pub struct Gateway(Arc<GatewayState>);

impl Gateway {
    /// Prepares the gateway that the policy asks for, if any, and what the sandbox needs to use it.
    /// It reads files and may run the host's package clients, so call it where it may block.
    pub fn prepare(
        spec: &Spec,
        brokers: Brokers,
        has_image: bool,
    ) -> Result<Option<(Self, Setup)>> {
        let Some(traffic) = spec.traffic() else { return Ok(None) };
        let network = traffic.network();
        let registries = Registries::locate(&network, spec, has_image)?;
        let state = GatewayState {
            names: Names::default(),
            meter: Arc::new(Meter::new(&network.limits)),
            dialler: Dialler::new(spec.resolver()),
            authority: Authority::new(spec.identity().sandbox())?,
            trust: Trust::load(&network.roots)?,
            leases: Leases::new(spec, &traffic, brokers, registries.logins())?,
            registries,
            remotes: OnceLock::new(),
            traffic,
            tasks: TaskTracker::new(),
            stop: CancellationToken::new(),
            queries: Arc::new(Semaphore::new(MOST_QUERIES)),
        };
        let directory = spec.gate().real_path(setup::DIRECTORY);
        let mut setup = setup::describe(&directory, &network, &state.trust, &state.authority);
        if network.may_gain_addresses {
            setup.lead_to_later_files(&directory, has_image);
        }
        setup.env.extend(state.leases.placeholders());
        setup.marks.extend(state.leases.placeholder_marks());
        state.registries.describe(&mut setup);
        Ok(Some((Self(Arc::new(state)), setup)))
    }

    /// Gets ready for a later policy's network, and returns the addresses, variables and files that the sandbox
    /// then needs. Like [`prepare`](Self::prepare), it may block.
    pub fn adapt_to(
        &self,
        spec: &Spec,
        network: &Network,
        watches_addresses: bool,
    ) -> Result<Setup> {
        let added = self.0.registries.add(network, spec.cache())?;
        let mut setup = Setup::default();
        setup.add_addresses_of(network);
        self.0.registries.describe(&mut setup);
        if !added.contains(&Ecosystem::Crates) {
            setup.cargo_config = None;
        }
        if !added.is_empty() {
            setup.add_files_for_variables(&spec.gate().real_path(setup::DIRECTORY));
        }
        if !setup.addresses.is_empty() && !watches_addresses {
            return Err(setup::needs_a_start("begin to reach an address that has no name"));
        }
        Ok(setup)
    }

    /// Whether [`ask_image`](Self::ask_image) is due before the first command.
    pub fn needs_to_ask_image(&self) -> bool {
        self.0.registries.needs_to_ask_image()
    }

    /// Learns from an image's package clients where they download from. `run` runs a command line there, and
    /// returns its output if it succeeds.
    pub fn ask_image(&self, run: impl Fn(&str) -> Option<String>) -> Result<()> {
        self.0.registries.locate_in_image(&run)
    }

    /// Serves these git remotes from now on.
    pub fn serve_remotes(&self, remotes: Arc<dyn GitRemotes>) {
        self.0.remotes.get_or_init(|| remotes);
    }

    /// Takes a DNS message, and replies if it is a query.
    pub fn query(&self, packet: Vec<u8>, reply: impl FnOnce(Answer) + Send + 'static) {
        let Ok(permit) = self.0.queries.clone().try_acquire_owned() else { return };
        let state = self.0.clone();
        self.0.tasks.spawn(self.0.stop.clone().run_until_cancelled_owned(async move {
            if let Some(answer) = lookup::answer(&state, &packet).await {
                reply(answer);
            }
            drop(permit);
        }));
    }

    /// Takes a connection to this address in the sandbox. If it is dropped unclosed, reset it.
    pub fn connect(&self, to: SocketAddr, stream: impl Duplex, client: impl Client) {
        let Some(permit) = self.0.meter.admit_connection() else { return };
        let state = self.0.clone();
        self.0.tasks.spawn(connection::serve(
            state,
            to,
            Box::new(stream),
            Box::new(client),
            permit,
        ));
    }

    /// The variables that hold exposed credentials, issued if need be, for a command about to start.
    pub async fn exposed(&self) -> Result<Vec<(String, SecretString)>> {
        self.0.leases.exposed().await
    }

    /// Returns a scrubber if a command's output may hold an exposed credential.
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

cofferdam_runtime::debug_shows!(Gateway);
