//! The program inside every sandbox. It may use only the wire crate.
//!
//! This crate is an implementation detail of cofferdam. The image crate builds it as a static
//! executable and embeds it; the whole program is:
//!
//! ```no_run
//! std::process::exit(cofferdam_guest::main());
//! ```
//!
//! It starts outside the isolation as the *supervisor*, which builds the isolation around a child and clears
//! everything away when that child or the host is gone. The child is PID 1: one thread, which
//! never has to fork to answer, so that it lives through a full process table. In a container,
//! which is isolated already, it is PID 1 from the start. In a virtual machine it is also init, and on
//! the host it confines that machine's monitor. Under the name `sudo` it is a client of PID 1.
#![cfg(all(target_os = "linux", feature = "program"))]

mod channel;
mod child;
mod command;
mod contained;
mod descriptors;
mod error;
mod files;
mod jail;
mod kept;
mod landlock_tier;
mod limits;
mod machine;
mod monitor;
mod namespaces;
mod network;
mod owners;
mod pod;
mod seccomp;
mod server;
mod sudo;
mod sys;
mod users;

/// Runs the guest, with the channel as standard input, and returns its exit code.
pub fn main() -> i32 {
    let name = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if name.ends_with("sudo") {
        return sudo::client::run();
    }
    let mode = std::env::args_os().nth(1).unwrap_or_default();
    let result = match mode.to_str() {
        Some(cofferdam_wire::contained::ARGUMENT) => contained::start(),
        Some(cofferdam_wire::pod::ARGUMENT) => pod::run(),
        Some(cofferdam_wire::machine::ARGUMENT) => machine::run(),
        Some(cofferdam_wire::machine::MONITOR_ARGUMENT) => jail::run(),
        Some(cofferdam_wire::landlock_tier::ARGUMENT) => landlock_tier::supervise(),
        Some(cofferdam_wire::root::OWNERS_ARGUMENT) => return owners::run(),
        _ => namespaces::supervise(),
    };
    result.map_err(channel::report_fatal).is_err().into()
}

/// A way in to the private parser of account files, for `scripts/fuzz`.
#[cfg(fuzzing)]
pub fn fuzz_accounts(text: &str) {
    let user = text.split([':', '\n']).next().unwrap_or_default();
    let account = users::accounts::Account::parse(user, text, text);
    assert!(account.is_none_or(|account| account.uid != u32::MAX && account.gid != u32::MAX));
}
