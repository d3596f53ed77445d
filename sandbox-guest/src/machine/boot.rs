//! From a bare kernel to an open channel.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cofferdam_wire::machine::MODULES;
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::stdio::{dup2_stdin, dup2_stdout};

use crate::error::{Context, Result};

/// Has the kernel unpack the module.
const COMPRESSED: i32 = 4;
const DEVICE_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn open_channel() -> Result<()> {
    fs::create_dir_all("/dev").bare()?;
    mount("dev", "/dev", "devtmpfs", MountFlags::empty(), None).cannot("mount devtmpfs")?;
    load_modules()?;
    let is_port = |path: &PathBuf| path.to_string_lossy().starts_with("/dev/vport");
    let port = wait_for("a virtio port", || {
        let path = fs::read_dir("/dev").ok()?.flatten().map(|entry| entry.path()).find(is_port)?;
        let port = File::options().read(true).write(true).open(path).ok()?;
        is_connected(&port).then_some(port)
    })?;
    dup2_stdin(&port).and(dup2_stdout(&port)).bare()
}

/// Until the host's end is announced, a read would give the end of the file.
fn is_connected(port: &File) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let mut polled = [PollFd::new(port, PollFlags::OUT)];
    poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents() == PollFlags::OUT
}

/// The order of the modules differs between kernels, so a module that needs another is tried again.
fn load_modules() -> Result<()> {
    let mut pending: Vec<_> =
        fs::read_dir(MODULES).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    pending.sort_unstable();
    let load = |path: &Path| {
        let flags = if path.extension() == Some("ko".as_ref()) { 0 } else { COMPRESSED };
        File::open(path).and_then(|file| Ok(rustix::system::finit_module(file, c"", flags)?))
    };
    while !pending.is_empty() {
        let before = pending.len();
        let mut last = Ok(());
        pending.retain(|path| {
            let loaded = load(path).cannot(format_args!("load the module {}", path.display()));
            loaded.map_err(|error| last = Err(error)).is_err()
        });
        if pending.len() == before {
            return last;
        }
    }
    Ok(())
}

pub(super) fn wait_for<T>(what: &str, find: impl Fn() -> Option<T>) -> Result<T> {
    let began = Instant::now();
    while began.elapsed() < DEVICE_TIMEOUT {
        if let Some(found) = find() {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(Errno::NODEV)
        .cannot(format_args!("find {what}; the kernel needs its driver, built in or as a module"))
}
