//! Frames and messages between the host and the guest. No I/O, and none of our other crates.
//!
//! This crate is an implementation detail of cofferdam: the guest is embedded in the host, so the
//! two always change together, and [`VERSION`] catches a prebuilt guest from another release.
//!
//! One byte stream carries many numbered streams. The host opens one by sending a [`Request`]
//! under a fresh number, and the guest ends it with a final [`Event`]. Bulk bytes travel in data
//! frames, which spend the receiver's [`Window`], so a slow stream never holds up another.
//!
//! ```
//! use cofferdam_wire::{Decoder, Payload, Request, decode, encode_message};
//!
//! let mut bytes = Vec::new();
//! encode_message(&mut bytes, 7, &Request::Signal(15))?;
//!
//! let mut decoder = Decoder::new();
//! decoder.space()[..bytes.len()].copy_from_slice(&bytes);
//! decoder.filled(bytes.len());
//! let frame = decoder.next_frame()?.expect("a whole frame arrived");
//! let Payload::Message(message) = frame.payload else { unreachable!() };
//! assert_eq!((frame.stream, decode::<Request>(message)?), (7, Request::Signal(15)));
//! # Ok::<(), cofferdam_wire::WireError>(())
//! ```
#![forbid(unsafe_code)]

pub mod contained;
mod entry;
mod event;
mod frame;
pub mod landlock_tier;
pub mod machine;
pub mod namespaces;
mod os_bytes;
pub mod pod;
mod request;
pub mod root;
pub mod sudo;
mod window;

pub use entry::{Entry, EntryKind, MAX_DEPTH, MAX_PATH, PARTIAL_PREFIX};
pub use event::{
    Event, Exec, Exit, Failure, Fault, Limit, Origin, SHELLS, Status, Usage, takes_a_script,
};
pub use frame::{
    Decoder, Frame, Lane, MAX_DATA, MAX_MESSAGE, Payload, WireError, data_header, decode, encode,
    encode_data, encode_message, encode_plan,
};
pub use os_bytes::OsBytes;
pub use request::{Config, Request, Spawn, TerminalSize, Walk};
pub use serde::de::DeserializeOwned;
pub use window::{WINDOW, Window};

/// The protocol version, exchanged in the first message of each direction.
pub const VERSION: u32 = 11;

/// The stream that carries messages about the sandbox as a whole.
pub const CONTROL: u32 = 0;

/// Where the guest answers DNS, if the sandbox has a gateway.
pub const NAME_SERVER: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 0, 0, 53);
