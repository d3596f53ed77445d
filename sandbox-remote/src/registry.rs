//! Finds a served sandbox by its name, on a Unix socket that only its user can reach.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_leftovers::make_private;
use cofferdam_runtime::{Error, Result};
use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixStream};

use crate::RemoteSandbox;

const SOCKET: &str = "socket";
/// The server holds a lock on this file, which the kernel releases however the server ends.
const LOCK: &str = "lock";
const LONGEST_NAME: usize = 64;
/// This is the limit of macOS. That of Linux is four bytes more.
const LONGEST_SOCKET_PATH: usize = 103;
/// Whoever looks whether a name is served holds its lock for a moment.
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// A private directory with a subdirectory for each name. Keep it out of every sandbox's sight, because
/// a sandbox runs as its user, and file modes do not keep it out.
#[derive(Debug, Clone)]
pub struct Registry {
    root: PathBuf,
}

/// The claim on a name, and its socket. Dropping it frees the name.
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    _lock: File,
}

impl Registry {
    /// Opens the directory, and creates it if it does not exist.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let failed = |error| Error::io("keep named sandboxes in", directory, error);
        make_private(directory).map_err(failed)?;
        let metadata = directory.metadata().map_err(failed)?;
        if metadata.uid() != geteuid().as_raw() || metadata.mode() & 0o077 != 0 {
            return Err(failed(io::Error::other("it must be yours alone; run chmod 700 on it")));
        }
        Ok(Self { root: directory.canonicalize().map_err(failed)? })
    }

    /// The subdirectory of a name, which need not exist. The server may keep files of its own there.
    pub fn directory_of(&self, name: &str) -> Result<PathBuf> {
        Ok(self.root.join(cofferdam_runtime::text::check_name(name, LONGEST_NAME)?))
    }

    /// Every name that has a subdirectory, served or not, in order.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries =
            fs::read_dir(&self.root).map_err(|error| Error::io("list", &self.root, error))?;
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let mut names: Vec<_> = names.filter(|name| self.directory_of(name).is_ok()).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// Whether some process has claimed the name.
    pub fn is_served(&self, name: &str) -> bool {
        let lock = self
            .directory_of(name)
            .ok()
            .and_then(|directory| File::open(directory.join(LOCK)).ok());
        lock.is_some_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Claims a name. If another process has it, the error's `io_kind` is `AddrInUse`.
    pub async fn listen(&self, name: &str) -> Result<Listener> {
        let directory = self.directory_of(name)?;
        let failed = |error| Error::io("serve a sandbox as", name, error);
        make_private(&directory).map_err(failed)?;
        let lock = lock(&directory.join(LOCK)).await.map_err(failed)?;
        let path = directory.join(SOCKET);
        // A server that was killed has left its socket. If it cannot be removed, binding says so.
        fs::remove_file(&path).ok();
        let opened = File::open(&directory).map_err(failed)?;
        let socket =
            UnixListener::bind(short_path(&directory, &opened).map_err(failed)?).map_err(failed)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600)).map_err(failed)?;
        Ok(Listener { socket, path, _lock: lock })
    }

    /// Connects to the sandbox of this name. If nothing serves it, the error's `io_kind` is `NotFound`.
    pub async fn connect(&self, name: &str) -> Result<RemoteSandbox> {
        RemoteSandbox::connect(self.open_socket(name).await?).await
    }

    /// The id of the process that serves a name, whichever version of the protocol it speaks.
    pub async fn server_process(&self, name: &str) -> Result<u32> {
        let failed = |error| Error::io("find the process that serves", name, error);
        let peer = self.open_socket(name).await?.peer_cred().map_err(failed)?;
        let id = peer.pid().filter(|id| *id > 0).map(i32::unsigned_abs);
        id.ok_or_else(|| failed(io::Error::other("it is in another PID namespace")))
    }

    async fn open_socket(&self, name: &str) -> Result<UnixStream> {
        let failed = |error: io::Error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                let cause = io::Error::new(ErrorKind::NotFound, "no process is serving it");
                Error::io("reach the sandbox", name, cause)
            }
            _ => Error::io("reach the sandbox", name, error),
        };
        let directory = self.directory_of(name)?;
        let opened = File::open(&directory).map_err(failed)?;
        UnixStream::connect(short_path(&directory, &opened).map_err(failed)?).await.map_err(failed)
    }
}

/// Only Linux has a way to a socket in a deep directory, which holds while that is open.
fn short_path(directory: &Path, opened: &File) -> io::Result<PathBuf> {
    let path = directory.join(SOCKET);
    if path.as_os_str().len() <= LONGEST_SOCKET_PATH {
        Ok(path)
    } else if cfg!(target_os = "linux") {
        Ok(format!("/proc/self/fd/{}/{SOCKET}", opened.as_raw_fd()).into())
    } else {
        Err(io::Error::other(
            "its socket's path would exceed 103 bytes; choose a shorter name or directory",
        ))
    }
}

async fn lock(path: &Path) -> io::Result<File> {
    let file = File::create(path)?;
    for _ in 0..LOCK_ATTEMPTS {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_PAUSE).await,
        }
    }
    Err(io::Error::new(ErrorKind::AddrInUse, "another process is serving that name"))
}

impl Listener {
    /// Waits for a client of this user's. Another user's is turned away, even root's.
    pub(crate) async fn accept(&self) -> io::Result<UnixStream> {
        loop {
            let (client, _) = self.socket.accept().await?;
            if client.peer_cred().is_ok_and(|peer| peer.uid() == geteuid().as_raw()) {
                return Ok(client);
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A socket that stays refuses its clients just the same.
        fs::remove_file(&self.path).ok();
    }
}
