//! What stands in for `/proc` and tmpfs on other systems.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, test_kill_process};

/// Names this machine. A laptop's host name is neither lasting nor unique. If the machine has no id, the
/// scope is this process's own, so that nothing of another's is ever taken for abandoned.
pub(crate) fn pid_scope() -> Vec<u8> {
    machine_uid::get().unwrap_or_else(|_| RandomState::new().hash_one(0).to_string()).into()
}

pub(crate) fn own_start_time() -> u64 {
    0
}

/// The time is not known. So a process that has taken over a dead owner's id is taken for that owner,
/// which only puts off the clearing away.
pub(crate) fn start_time(pid: Pid) -> Option<u64> {
    test_kill_process(pid).is_ok().then_some(0)
}

/// No directory is in memory. On macOS, this one is the user's own.
pub(crate) fn runtime_directories() -> Vec<PathBuf> {
    std::env::temp_dir().canonicalize().into_iter().collect()
}

/// Only Linux can create a file without a name.
pub(crate) fn create_nameless(_directory: &Path, _mode: u32) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn give_name(_nameless: &File, _name: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
