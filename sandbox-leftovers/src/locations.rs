//! Where on the host temporary things are kept.

use std::path::{Path, PathBuf};

use rustix::fs::{Access, access, statfs};
use rustix::process::geteuid;

const TMPFS_MAGIC: u32 = 0x0102_1994;

/// A directory on disk, for clones, snapshots and the content of changes.
pub fn temporary_directory() -> PathBuf {
    let named = std::env::var_os("TMPDIR").map(PathBuf::from);
    let mut candidates = named.into_iter().chain(["/var/tmp".into()]);
    candidates.find(|path| is_writable(path)).unwrap_or_else(std::env::temp_dir)
}

/// The directories in memory where this user may have receipts, with the one for new receipts first.
pub fn runtime_directories() -> Vec<PathBuf> {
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

fn is_writable(directory: &Path) -> bool {
    access(directory, Access::WRITE_OK).is_ok()
}

fn is_in_memory(directory: &Path) -> bool {
    statfs(directory).is_ok_and(|found| found.f_type as u32 == TMPFS_MAGIC)
}
