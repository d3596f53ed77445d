//! Names things after the process that owns them, so that what a dead one left can be told apart.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cofferdam_core::SandboxId;
use cofferdam_core::text::hex;
use rustix::process::{Pid, geteuid, test_kill_process};
use sha2::{Digest, Sha256};

use crate::apply::recovery;
use crate::sys;

/// The word in the name of a lease's receipt.
pub const LEASE: &str = "lease";

/// A link with this suffix marks the directory beside it as a sandbox's work. It leads to the record.
pub const KEEP_SUFFIX: &str = ".keep";

/// This machine and this PID namespace, in which alone a process id means something.
static PLACE: LazyLock<String> = LazyLock::new(|| {
    let machine = fs::read("/etc/machine-id").unwrap_or_default();
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
    let parts = [&machine, rustix::system::uname().nodename().to_bytes(), &namespace.to_le_bytes()]
        .concat();
    hex(&Sha256::digest(parts)[..4])
});

static OWN_START: LazyLock<u64> = LazyLock::new(|| start_of("self").unwrap_or(0));

/// Absent for a process that has ended, even if it has not been reaped.
fn start_of(pid: &str) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let has_ended = fields.first() == Some(&"Z") && fields.get(17) == Some(&"1");
    fields.get(19)?.parse().ok().filter(|_| !has_ended)
}

/// This process, as a word.
pub fn owner() -> String {
    format!("{}.{}.{}", *PLACE, std::process::id(), *OWN_START)
}

/// What to call the directories and cgroups of a sandbox. More may follow after a dash.
pub fn name(sandbox: SandboxId) -> String {
    format!("cofferdam-{sandbox}-{}", owner())
}

/// A directory on disk, for clones, snapshots and the content of changes.
pub fn temporary_directory() -> PathBuf {
    let named = std::env::var_os("TMPDIR").map(PathBuf::from).into_iter();
    named
        .chain(["/var/tmp".into()])
        .find(|path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok())
        .unwrap_or_else(std::env::temp_dir)
}

/// The directories in memory where this user may have receipts, with the one for new ones first.
pub fn runtime_directories() -> Vec<PathBuf> {
    let named = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let usual = [format!("/run/user/{}", geteuid().as_raw()), "/dev/shm".into()].map(PathBuf::from);
    let mut found = Vec::new();
    for path in named.into_iter().chain(usual).filter_map(|path| path.canonicalize().ok()) {
        let is_usable = sys::is_in_memory(&path)
            && rustix::fs::access(&path, rustix::fs::Access::WRITE_OK).is_ok();
        if is_usable && !found.contains(&path) {
            found.push(path);
        }
    }
    found
}

/// A directory that only its user can enter, and that [`sweep`] finds if this process dies.
#[derive(Debug)]
pub struct OwnedDirectory(PathBuf);

impl OwnedDirectory {
    /// Makes one in `parent`. The word has no dash.
    pub fn new(parent: &Path, word: &str) -> cofferdam_core::Result<Self> {
        let name = format!("cofferdam-{word}-{}-", owner());
        let made = tempfile::Builder::new()
            .prefix(&name)
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent);
        let path = made.and_then(|made| made.keep().canonicalize());
        path.map(Self)
            .map_err(|error| cofferdam_core::Error::io("create a directory in", parent, error))
    }

    /// Leaves it in place.
    pub fn keep(self) -> PathBuf {
        std::mem::take(&mut std::mem::ManuallyDrop::new(self).0)
    }

    /// Where it is, with links resolved.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for OwnedDirectory {
    fn drop(&mut self) {
        remove_tree(&self.0).ok();
    }
}

/// Whether an owner is alive. Absent if that cannot be known from here.
pub fn is_alive(owner: &str) -> Option<bool> {
    let [place, pid, start] = owner.split('.').collect::<Vec<_>>()[..] else { return None };
    let id = Pid::from_raw(pid.parse().ok().filter(|pid| *pid > 0)?)?;
    let start: u64 = start.parse().ok()?;
    match start_of(pid) {
        _ if place != *PLACE => None,
        Some(found) => Some(found == start),
        // `/proc` may hide other users' processes.
        None if test_kill_process(id) == Err(rustix::io::Errno::PERM) => None,
        None => Some(false),
    }
}

/// The directories in `parent` that bear the [`name`] of a dead owner's sandbox, and are ours to remove.
pub fn abandoned_in(parent: &Path) -> Vec<PathBuf> {
    let is_abandoned = |entry: &fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let metadata = entry.metadata().ok()?;
        let is_ours =
            metadata.is_dir() && (geteuid().is_root() || metadata.uid() == geteuid().as_raw());
        Some(is_ours && !is_alive(name.strip_prefix("cofferdam-")?.split('-').nth(1)?)?)
    };
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.filter(|entry| is_abandoned(entry) == Some(true)).map(|entry| entry.path()).collect()
}

/// Whether it is an [`OwnedDirectory`] with this word.
pub fn bears(path: &Path, word: &str) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(format!("cofferdam-{word}-").as_bytes())
}

/// Whether it belongs to this user.
pub fn is_own(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.uid() == geteuid().as_raw())
}

/// Removes a tree, whatever its modes.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    match fs::remove_dir_all(root) {
        // Root needs no modes changed, and must not follow what another user may swap in meanwhile.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && !geteuid().is_root() => {}
        other => return other,
    }
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o700))?;
        for entry in fs::read_dir(directory)?.flatten() {
            if entry.file_type()?.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    fs::remove_dir_all(root)
}

/// Whether a sandbox's scratch directory holds work that its store has yet to fetch.
pub fn holds_kept_work(scratch: &Path) -> bool {
    let entries = fs::read_dir(scratch).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).any(|link| {
        let kept = link.to_str().and_then(|link| link.strip_suffix(KEEP_SUFFIX));
        link.is_symlink() && link.exists() && kept.is_some_and(|kept| Path::new(kept).exists())
    })
}

/// Removes what is [abandoned](abandoned_in) in these directories, and settles the applies that were
/// cut off. Describes each. It blocks.
pub fn sweep(parents: impl IntoIterator<Item = PathBuf>) -> cofferdam_core::Result<Vec<String>> {
    let mut parents: Vec<PathBuf> = parents.into_iter().collect();
    parents.sort();
    parents.dedup();
    let mut removed = Vec::new();
    for parent in parents {
        for outcome in recovery::recover_all(&parent) {
            match outcome {
                Ok(description) => removed.push(description),
                // One project's trouble must not hold up the rest. Its next use names it again.
                Err(error) => tracing::warn!(%error, "an apply that was cut off is left as it is"),
            }
        }
        for path in abandoned_in(&parent) {
            // A journal goes only with its apply, and a receipt only with its lease.
            if bears(&path, recovery::JOURNAL_WORD) || bears(&path, LEASE) || holds_kept_work(&path)
            {
                continue;
            }
            match remove_tree(&path) {
                Ok(()) => {
                    removed.push(format!("directory {}", cofferdam_core::text::printable(&path)))
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(cofferdam_core::Error::io("remove", path, error)),
            }
        }
    }
    Ok(removed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_from_here_can_be_known_to_be_dead() {
        let own = owner();
        assert_eq!(is_alive(&own), Some(true));
        assert_eq!(is_alive(&format!("{own}1")), Some(false));
        for unknown in [format!("x{own}1"), format!("{}.-1.1", *PLACE), String::new()] {
            assert_eq!(is_alive(&unknown), None, "{unknown}");
        }
    }
}
