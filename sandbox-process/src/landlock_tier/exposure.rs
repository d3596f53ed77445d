//! The Landlock tier cannot hide the host's processes and their arguments. This tells whether that matters.

use std::fs;
use std::os::unix::fs::MetadataExt;

use cofferdam_runtime::secrets::holds_credential;

/// Linux gives this inode to the machine's own PID namespace.
const MACHINES_NAMESPACE: u64 = 0xefff_fffc;

/// Whether we are in a container whose processes are the user's own, and name no credential.
pub(crate) fn shows_nothing() -> bool {
    let is_contained =
        fs::metadata("/proc/self/ns/pid").is_ok_and(|found| found.ino() != MACHINES_NAMESPACE);
    let Ok(entries) = fs::read_dir("/proc") else { return false };
    let own = rustix::process::geteuid().as_raw();
    let is_harmless = |entry: fs::DirEntry| {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse::<u32>().ok()) else {
            return true;
        };
        // A process that has ended meanwhile shows nothing.
        let mut arguments = fs::read(entry.path().join("cmdline")).unwrap_or_default();
        arguments.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
        let status = fs::read_to_string(entry.path().join("status")).unwrap_or_default();
        let user = status
            .lines()
            .find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok());
        // Root's sandboxes have users of their own, and an engine starts the first process as it likes.
        let is_own = own == 0 || pid == 1 || user.is_none_or(|user: u32| user == own);
        is_own && (pid == std::process::id() || !holds_credential(&arguments))
    };
    is_contained && entries.flatten().all(is_harmless)
}
