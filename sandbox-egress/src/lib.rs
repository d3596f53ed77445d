//! The gateway between a sandbox and the network. It may use the core crate.
//!
//! This crate serves backends, and changes with cofferdam's own. A backend hands it the DNS
//! messages and the connections that arise on the sandbox's loopback; it decides on each through
//! the gate, dials, and attaches credentials. Nothing from the sandbox is trusted.
//!
//! ```
//! use cofferdam_runtime::network::Network;
//!
//! assert!(!cofferdam_egress::names_addresses(&Network::default()));
//! ```
#![forbid(unsafe_code)]

mod address;
mod aws;
mod body;
mod client;
mod connection;
mod content;
mod dial;
mod dialler;
mod dns;
mod duplex;
mod gateway;
mod git;
mod http;
mod leases;
mod link;
mod lookup;
mod meter;
mod names;
mod packages;
mod preface;
mod refusal;
mod scrub;
mod setup;
mod state;
mod tls;

pub use client::Client;
pub use duplex::Duplex;
pub use gateway::Gateway;
pub use leases::Brokers;
pub use lookup::Answer;
pub use scrub::Scrubber;
pub use setup::{Setup, names_addresses};

/// Ways in to the private parsers, for `scripts/fuzz`.
#[cfg(fuzzing)]
#[allow(missing_docs)]
pub mod fuzz {
    use crate::dns::{Query, Reply};

    pub fn preface(bytes: &[u8]) {
        crate::preface::classify(bytes);
    }

    pub fn lfs_batch(bytes: &[u8]) {
        if crate::content::lfs::only_downloads(bytes) {
            let batch: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
            assert!(batch["operation"].is_null() || batch["operation"] == "download");
        }
    }

    pub fn dns(packet: &[u8]) {
        let reply = Query::parse(packet)
            .and_then(|query| query.reply(&Reply::Address([127, 128, 0, 1].into())));
        assert!(
            reply.is_none_or(
                |reply| reply.len() <= packet.len() + 16 && Query::parse(&reply).is_none()
            )
        );
    }
}
