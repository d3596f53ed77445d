//! Identifies a process in a way that survives the reuse of its id.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use cofferdam_core::SandboxId;
use cofferdam_core::text::hex;
use rustix::process::{Pid, test_kill_process};
use sha2::{Digest, Sha256};

/// A hash of this machine and this PID namespace, outside which a process id means nothing.
static PID_SCOPE: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = Sha256::new();
    hasher.update(fs::read("/etc/machine-id").unwrap_or_default());
    hasher.update(rustix::system::uname().nodename().to_bytes());
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
    hasher.update(namespace.to_le_bytes());
    hex(&hasher.finalize()[..4])
});

static OWN_START_TIME: LazyLock<u64> = LazyLock::new(|| start_time("self").unwrap_or(0));

/// Returns `None` for a process that has ended, even if it has not been reaped.
fn start_time(pid: &str) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let is_zombie = fields.first() == Some(&"Z");
    let has_one_thread = fields.get(17) == Some(&"1");
    if is_zombie && has_one_thread {
        return None;
    }
    fields.get(19)?.parse().ok()
}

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
    match start_time(pid) {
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
