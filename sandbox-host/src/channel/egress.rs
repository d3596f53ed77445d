//! Joins the guest's names and connections to the gateway.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use cofferdam_egress::{Answer, Scrubber};
pub(crate) use cofferdam_egress::{Gateway, Setup};
use cofferdam_runtime::backend::{Adapter, Events, Spec};
use cofferdam_runtime::network::Network;
use cofferdam_runtime::{Event as Output, Result, async_trait};
use cofferdam_wire::{Event, Request};
use cofferdam_workspace::blocking::run_blocking;
use parking_lot::Mutex;

use super::{Channel, Purpose, socket};
use crate::files::GuestFiles;
use crate::home_settings;

/// A guest that has left this much unread gets no more answers.
const MOST_UNSENT: usize = 64 << 20;

/// Whether the policy lets clients dial an address, so that the guest must watch for that.
pub fn names_addresses(spec: &Spec) -> bool {
    spec.traffic().is_some_and(|traffic| cofferdam_egress::names_addresses(&traffic.network()))
}

pub(crate) async fn prepare(spec: &Spec, has_image: bool) -> Result<Option<(Gateway, Setup)>> {
    if spec.traffic().is_none() {
        return Ok(None);
    }
    let spec = spec.clone();
    run_blocking(move || {
        Gateway::prepare(&spec, cofferdam_credentials::receipts::broker, has_image)
    })
    .await
}

/// Tells a live sandbox what a later policy opens.
pub(crate) struct Adaptation {
    spec: Spec,
    channel: Arc<Channel>,
    watches_addresses: bool,
    cargo_home: Option<PathBuf>,
    env: Mutex<BTreeMap<String, String>>,
}

impl Adaptation {
    /// It follows the policy for as long as the result is held.
    pub(crate) fn start(
        spec: &Spec,
        channel: &Arc<Channel>,
        cargo_home: Option<PathBuf>,
    ) -> Arc<Self> {
        let adaptation = Arc::new(Self {
            spec: spec.clone(),
            channel: channel.clone(),
            watches_addresses: names_addresses(spec),
            cargo_home,
            env: Mutex::default(),
        });
        if let Some(traffic) = spec.traffic() {
            traffic.adapt_with(Arc::<Self>::downgrade(&adaptation));
        }
        adaptation
    }

    /// The variables that lead package clients to the indexes that are open now.
    pub(crate) fn env(&self) -> BTreeMap<String, String> {
        self.env.lock().clone()
    }
}

#[async_trait]
impl Adapter for Adaptation {
    async fn adapt_to(&self, network: Arc<Network>) -> Result<()> {
        let Some(gateway) = self.channel.gateway.clone() else { return Ok(()) };
        let spec = self.spec.clone();
        let watches_addresses = self.watches_addresses;
        let setup =
            run_blocking(move || gateway.adapt_to(&spec, &network, watches_addresses)).await?;
        let request = Request::Addresses(setup.addresses);
        self.channel.perform(&request, Purpose("change", "the network".into())).await?;
        let files = GuestFiles::new(self.channel.clone(), &self.spec);
        for (path, content) in &setup.files {
            files.write(path.as_ref(), content).await?;
        }
        if let Some((home, config)) = self.cargo_home.as_ref().zip(setup.cargo_config) {
            home_settings::take_cargo_online(&files, home, &config).await?;
        }
        *self.env.lock() = setup.env;
        Ok(())
    }
}

pub(super) fn dispatch(channel: &Arc<Channel>, gateway: &Gateway, event: Event) {
    match event {
        _ if channel.state().unsent() > MOST_UNSENT => {}
        Event::Query { client, packet } if packet.len() <= 512 => {
            let channel = channel.clone();
            gateway.query(packet, move |Answer { packet, listen }| {
                _ = channel.send_control(&Request::Answer { client, packet, listen })
            });
        }
        Event::Connection { id, to } => {
            if let Ok(stream) =
                channel.open(&Request::Accept(id), Purpose("connect", PathBuf::new()))
            {
                let (socket, peer) = socket::split(stream);
                gateway.connect(to, socket, peer);
            }
        }
        _ => {}
    }
}

pub(crate) fn redacted(events: Box<dyn Events>, gateway: Option<&Gateway>) -> Box<dyn Events> {
    match gateway.and_then(Gateway::output_scrubber) {
        Some(scrubber) => Box::new(Redacted {
            events,
            stdout: scrubber.clone(),
            stderr: scrubber,
            last: Vec::new(),
        }),
        None => events,
    }
}

/// A command's output, without the credentials that it was handed.
struct Redacted {
    events: Box<dyn Events>,
    stdout: Scrubber,
    stderr: Scrubber,
    /// What is still to come after the end, in reverse.
    last: Vec<Output>,
}

#[async_trait]
impl Events for Redacted {
    async fn next(&mut self) -> Result<Output> {
        loop {
            let can_release = self.stdout.can_release() || self.stderr.can_release();
            let output = match self.last.pop() {
                Some(output) => output,
                None => tokio::select! {
                    output = self.events.next() => match output? {
                        Output::Stdout(data) => Output::Stdout(self.stdout.push(data)),
                        Output::Stderr(data) => Output::Stderr(self.stderr.push(data)),
                        end => {
                            self.last = vec![end, Output::Stderr(self.stderr.finish())];
                            Output::Stdout(self.stdout.finish())
                        }
                    },
                    () = tokio::time::sleep(Scrubber::PAUSE), if can_release => {
                        self.last = vec![Output::Stderr(self.stderr.release())];
                        Output::Stdout(self.stdout.release())
                    }
                },
            };
            if !matches!(&output, Output::Stdout(data) | Output::Stderr(data) if data.is_empty()) {
                return Ok(output);
            }
        }
    }
}
