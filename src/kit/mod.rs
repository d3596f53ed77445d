//! Turns any isolation that can run a Linux program into a whole backend.
//!
//! The *guest* is a small static program that runs inside every sandbox, and serves commands and files
//! over its standard input and output. In [`Backend::create`](crate::Backend::create):
//!
//! 1. Make a [`Setup`] from the request.
//! 2. Build your isolation with its [`mounts`](Setup::mounts), over a read-only root file system.
//! 3. Start the bytes of [`guest`] inside, with the argument [`GUEST_ARGUMENT`]. The guest must be
//!    process 1, have the user and group id [`USER_ID`] and no capability, and see `/proc`, a usual
//!    `/dev` and no network but loopback.
//! 4. Hand its output and input to [`Setup::connect`].
//!
//! The sandbox that you get has commands, files, changes, saved work, the gateway and the audit trail.
//! The guest reports what it finds around itself, so a gap in your isolation shows in `enforcement()`
//! and fails creation. `examples/bubblewrap` is a complete backend.

mod mounts;
mod setup;

pub use cofferdam_host::Isolation;
use cofferdam_workspace::blocking::run_blocking;
pub use mounts::Mount;
pub use setup::Setup;

use crate::Result;

/// The only argument to start the guest with.
pub const GUEST_ARGUMENT: &str = cofferdam_host::wire::contained::ARGUMENT;

/// The user id and the group id that the guest and its commands run as.
pub const USER_ID: u32 = cofferdam_image::etc::User::SANDBOX.uid;

/// The host name that the sandbox's `/etc/hosts` knows.
pub const HOSTNAME: &str = cofferdam_image::etc::HOSTNAME;

/// The guest, as a static executable for this build's architecture. It belongs to this release alone.
pub fn guest() -> &'static [u8] {
    cofferdam_image::GUEST
}

/// Removes the [temporary directories](Setup::temporary_directory) of processes that have died, and
/// describes each. Call it from [`Backend::collect_garbage`](crate::Backend::collect_garbage).
pub async fn collect_garbage() -> Result<Vec<String>> {
    run_blocking(|| cofferdam_workspace::sweep([cofferdam_leftovers::temporary_directory()])).await
}
