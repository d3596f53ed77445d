//! Stands in for the gateway in a build without one. The builder then refuses a policy with a network.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use cofferdam_runtime::backend::{Events, GitRemotes, Spec};
use cofferdam_runtime::{Result, SecretString};
use cofferdam_wire::Event;

use super::Channel;

#[derive(Clone)]
pub(crate) enum Gateway {}

pub(crate) struct Setup {
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) files: Vec<(String, Vec<u8>)>,
    pub(crate) cargo_config: Option<String>,
    pub(crate) marks: Vec<Vec<u8>>,
    pub(crate) addresses: Vec<(RangeInclusive<IpAddr>, u16)>,
}

impl Gateway {
    pub(crate) fn needs_to_ask_image(&self) -> bool {
        match *self {}
    }

    pub(crate) fn ask_image(&self, _: impl Fn(&str) -> Option<String>) -> Result<()> {
        match *self {}
    }

    pub(crate) fn serve_remotes(&self, _: Arc<dyn GitRemotes>) {
        match *self {}
    }

    pub(crate) async fn exposed(&self) -> Result<Vec<(String, SecretString)>> {
        match *self {}
    }

    pub(crate) async fn revoke(&self, _: &str) -> Result<()> {
        match *self {}
    }

    pub(crate) async fn shut_down(&self) -> Result<()> {
        match *self {}
    }
}

/// Whether the policy lets clients dial an address, so that the guest must watch for that.
pub fn names_addresses(_: &Spec) -> bool {
    false
}

pub(crate) async fn prepare(_: &Spec, _: bool) -> Result<Option<(Gateway, Setup)>> {
    Ok(None)
}

pub(crate) struct Adaptation;

impl Adaptation {
    pub(crate) fn start(_: &Spec, _: &Arc<Channel>, _: Option<std::path::PathBuf>) -> Arc<Self> {
        Arc::new(Self)
    }

    pub(crate) fn env(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }
}

pub(super) fn dispatch(_: &Arc<Channel>, gateway: &Gateway, _: Event) {
    match *gateway {}
}

pub(crate) fn redacted(events: Box<dyn Events>, _: Option<&Gateway>) -> Box<dyn Events> {
    events
}
