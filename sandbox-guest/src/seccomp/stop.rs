//! The signals with which a program stops its own job.
//!
//! The kernel would discard SIGTSTP, because no parent in the command's session could continue it.

use super::bpf::Test;
use super::bpf::Test::Equals;
use super::bpf::Verdict::{self, Notify};
use crate::sys::seccomp::Call;

/// Each call that sends a signal, with the argument that holds it. The first argument is the target.
pub(super) const CALLS: [(i64, u32); 3] =
    [(libc::SYS_kill, 1), (libc::SYS_tkill, 1), (libc::SYS_tgkill, 2)];

const SIGNALS: [i32; 2] = [libc::SIGTSTP, libc::SIGSTOP];

pub(super) fn tests(argument: u32) -> [(Test, Verdict); 2] {
    SIGNALS.map(|signal| (Equals(argument, signal as u32), Notify))
}

/// The signal, if the call sends one that stops.
pub(crate) fn signal_of(call: &Call) -> Option<i32> {
    let (_, argument) = CALLS.iter().find(|(number, _)| *number == call.number)?;
    let signal = call.arguments[*argument as usize] as i32;
    SIGNALS.contains(&signal).then_some(signal)
}
