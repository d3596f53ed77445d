//! The gateway between a sandbox and the network. It may use the core crate.
//!
//! This crate serves backends, and changes with cofferdam's own. A backend hands it the DNS
//! messages and the connections that arise on the sandbox's loopback; it decides on each through
//! the gate, dials, and attaches credentials. Nothing from the sandbox is trusted.
//!
//! ```
//! use cofferdam_core::network::Network;
//!
//! assert!(!cofferdam_egress::names_addresses(&Network::default()));
//! ```
#![forbid(unsafe_code)]

mod address;
mod connection;
mod dial;
mod dns;
mod gateway;
mod http;
mod leases;
mod link;
mod meter;
mod names;
mod packages;
mod preface;
mod refusal;
mod scrub;
mod setup;
mod tls;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use gateway::{Answer, Brokers, Client, Gateway};
pub use scrub::Scrubber;
pub use setup::{Setup, names_addresses};
use tokio::io::{AsyncRead, AsyncWrite};

/// A byte stream in both directions.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for T {}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Implements the writing half of a wrapper by one of its fields.
macro_rules! write_through {
    ($wrapper:ident . $field:tt) => {
        impl<S: tokio::io::AsyncWrite + Unpin> tokio::io::AsyncWrite for $wrapper<S> {
            fn poll_write(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                data: &[u8],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$field).poll_write(context, data)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                data: &[io::IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$field).poll_write_vectored(context, data)
            }

            fn is_write_vectored(&self) -> bool {
                self.$field.is_write_vectored()
            }

            fn poll_flush(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$field).poll_flush(context)
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$field).poll_shutdown(context)
            }
        }
    };
}
use write_through;

/// Ways in to the private parsers, for `scripts/fuzz`.
#[cfg(fuzzing)]
#[allow(missing_docs)]
pub mod fuzz {
    use crate::dns::{Query, Reply};

    pub fn preface(bytes: &[u8]) {
        crate::preface::classify(bytes);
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
