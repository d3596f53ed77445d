//! What Linux tells of its processes and its directories in memory.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open, statfs};
use rustix::process::{Pid, geteuid};

use crate::locations::is_writable;

const TMPFS_MAGIC: u32 = 0x0102_1994;

/// Names this machine and this PID namespace, outside which a process id means nothing.
pub(crate) fn pid_scope() -> Vec<u8> {
    let mut scope = fs::read("/etc/machine-id").unwrap_or_default();
    scope.extend(rustix::system::uname().nodename().to_bytes());
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
    scope.extend(namespace.to_le_bytes());
    scope
}

pub(crate) fn own_start_time() -> u64 {
    read_start_time("self").unwrap_or(0)
}

pub(crate) fn start_time(pid: Pid) -> Option<u64> {
    read_start_time(&pid.as_raw_nonzero().to_string())
}

/// Returns `None` for a process that has ended, even if it has not been reaped.
fn read_start_time(pid: &str) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let is_zombie = fields.first() == Some(&"Z");
    let has_one_thread = fields.get(17) == Some(&"1");
    if is_zombie && has_one_thread {
        return None;
    }
    fields.get(19)?.parse().ok()
}

pub(crate) fn runtime_directories() -> Vec<PathBuf> {
    let named = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let usual = [format!("/run/user/{}", geteuid().as_raw()), "/dev/shm".into()].map(PathBuf::from);
    let mut found = Vec::new();
    for candidate in named.into_iter().chain(usual) {
        let Ok(path) = candidate.canonicalize() else { continue };
        if is_in_memory(&path) && is_writable(&path) && !found.contains(&path) {
            found.push(path);
        }
    }
    found
}

fn is_in_memory(directory: &Path) -> bool {
    statfs(directory).is_ok_and(|found| found.f_type as u32 == TMPFS_MAGIC)
}

/// Creates a file in a directory without a name. Not every file system can.
pub(crate) fn create_nameless(directory: &Path, mode: u32) -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    Ok(open(directory, flags, Mode::from_raw_mode(mode))?.into())
}

pub(crate) fn give_name(nameless: &File, name: &Path) -> io::Result<()> {
    let own = format!("/proc/self/fd/{}", nameless.as_raw_fd());
    Ok(linkat(CWD, own, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}
