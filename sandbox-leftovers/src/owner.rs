//! Identifies a process in a way that survives the reuse of its id.

use std::sync::LazyLock;

use cofferdam_core::SandboxId;
use rustix::process::{Pid, test_kill_process};
use sha2::{Digest, Sha256};

use crate::sys;

static PID_SCOPE: LazyLock<String> =
    LazyLock::new(|| hex::encode(&Sha256::digest(sys::pid_scope())[..4]));
static OWN_START_TIME: LazyLock<u64> = LazyLock::new(sys::own_start_time);

/// This process, as one word without a dash.
pub fn owner() -> String {
    format!("{}.{}.{}", *PID_SCOPE, std::process::id(), *OWN_START_TIME)
}

/// The name for the directories and cgroups of a sandbox. More may follow after a dash.
pub fn name(sandbox: SandboxId) -> String {
    format!("cofferdam-{sandbox}-{}", owner())
}

/// Whether an [`owner`] is alive, or `None` if that cannot be known from this process.
pub fn is_alive(owner: &str) -> Option<bool> {
    let [scope, pid, start] = owner.split('.').collect::<Vec<_>>()[..] else { return None };
    let id = Pid::from_raw(pid.parse().ok().filter(|pid| *pid > 0)?)?;
    let start: u64 = start.parse().ok()?;
    if scope != *PID_SCOPE {
        return None;
    }
    match sys::start_time(id) {
        Some(found) => Some(found == start),
        // `/proc` may hide other users' processes.
        None if test_kill_process(id) == Err(rustix::io::Errno::PERM) => None,
        None => Some(false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_from_here_can_be_known_to_be_dead() {
        let own = owner();
        assert_eq!(is_alive(&own), Some(true));
        assert_eq!(is_alive(&format!("{own}1")), Some(false));
        for unknown in [format!("x{own}1"), format!("{}.-1.1", *PID_SCOPE), String::new()] {
            assert_eq!(is_alive(&unknown), None, "{unknown}");
        }
    }
}
