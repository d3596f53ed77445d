//! `sudo` inside, which is the guest's executable under that name.
//!
//! It connects to the guest, and sends one [`SudoRequest`] with its three standard descriptors. Each
//! further packet is one byte, with a signal to pass on. The guest sends one [`SudoReply`].

use serde::{Deserialize, Serialize};

use crate::{OsBytes, Status};

/// The guest's socket, in the abstract namespace of the sandbox's network.
pub const SOCKET: &[u8] = b"cofferdam-sudo";

/// The largest request, in bytes. It must fit one packet.
pub const LARGEST_REQUEST: usize = 192 << 10;

/// What a process wants to run as another user.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SudoRequest {
    /// The user's name or id.
    pub user: String,
    /// The program, then its arguments.
    pub argv: Vec<OsBytes>,
    /// The variables to pass on, as `NAME=value`.
    pub env: Vec<OsBytes>,
    /// The working directory.
    pub directory: OsBytes,
    /// Whether the first descriptor is a new terminal, for the program to control.
    pub has_terminal: bool,
}

/// How it went.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum SudoReply {
    /// It was not run. This is the line to print.
    Refused(String),
    /// It has ended.
    Exited(Status),
}

/// A request on its way to the host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sudo {
    /// The number by which the answer names it. No [`Exec`](crate::Exec) has the same.
    pub id: u64,
    /// The command that the asking process descends from.
    pub stream: u32,
    /// The asking process.
    pub origin: crate::Origin,
    /// What it asks for.
    pub request: SudoRequest,
}
