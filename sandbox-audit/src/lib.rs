//! Audit sinks, and the tools to verify and read their logs. It may use the core and service crates.
//!
//! ```
//! let verification = cofferdam_audit::verify(&b"not a record\n"[..], None)?;
//! assert!(!verification.is_intact());
//! # Ok::<(), std::io::Error>(())
//! ```
#![forbid(unsafe_code)]

mod chain;
mod digest;
#[cfg(feature = "http")]
mod http;
mod jsonl;
mod lines;
#[cfg(feature = "http")]
mod otlp;
mod report;
mod simple;
mod timeline;
mod verify;

#[cfg(feature = "http")]
pub use http::HttpSink;
pub use jsonl::JsonlSink;
pub use lines::{Growing, read};
pub use report::HtmlReport;
pub use simple::{FanOut, MemorySink, TracingSink};
pub use timeline::describe;
pub use verify::{Finding, FindingKind, Verification, verify};

/// Reads a log's key from a file. What an editor adds to that is not part of the key.
pub fn read_key(file: &std::path::Path) -> cofferdam_core::Result<cofferdam_core::SecretString> {
    Ok(cofferdam_core::settings::read("key", file)?.trim_end_matches(['\r', '\n']).into())
}
