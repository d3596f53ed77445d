//! Ways to ask a person. It may use the core and service crates.
//!
//! ```
//! use cofferdam_approval::{Router, from_fn};
//! use cofferdam_core::Approval;
//!
//! let staging = from_fn(|_request| async { Ok(Approval::once("the staging bot")) });
//! let approver = Router::new().route("kubectl --context staging", staging);
//! ```
#![forbid(unsafe_code)]

mod channel;
mod closure;
mod filter;
#[cfg(any(feature = "slack", feature = "webhook"))]
mod http;
mod router;
#[cfg(feature = "slack")]
mod slack;
#[cfg(unix)]
mod terminal;
#[cfg(feature = "webhook")]
mod webhook;

pub use channel::{ChannelApprover, Pending, Requests, channel};
pub use closure::from_fn;
pub use filter::TerminalFilter;
pub use router::Router;
#[cfg(feature = "slack")]
pub use slack::SlackApprover;
#[cfg(unix)]
pub use terminal::TerminalApprover;
#[cfg(feature = "webhook")]
pub use webhook::WebhookApprover;
