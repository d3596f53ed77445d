//! `mount_setattr`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::io::Result;
use rustix::path::Arg;

use super::check;

/// What to change on a mount.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes<'a> {
    pub(crate) read_only: bool,
    pub(crate) recursive: bool,
    /// A user namespace whose mapping is applied to the owners of files.
    pub(crate) id_map: Option<BorrowedFd<'a>>,
}

impl Attributes<'_> {
    pub(crate) const READ_ONLY: Self = Self { read_only: true, recursive: false, id_map: None };
}

/// Also turns off set-id bits and devices, and makes the mount private, so that nothing mounted on
/// it can show on the host.
pub(crate) fn restrict(dir: impl AsFd, path: impl Arg, attributes: Attributes<'_>) -> Result<()> {
    let mut set = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
    set |= if attributes.read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    set |= attributes.id_map.map_or(0, |_| libc::MOUNT_ATTR_IDMAP);
    let userns_fd = attributes.id_map.map_or(0, |map| map.as_raw_fd() as u64);
    let request =
        libc::mount_attr { attr_set: set, attr_clr: 0, propagation: libc::MS_PRIVATE, userns_fd };
    let flags = libc::AT_EMPTY_PATH | if attributes.recursive { libc::AT_RECURSIVE } else { 0 };
    let dir = dir.as_fd().as_raw_fd();
    let size = size_of_val(&request);
    path.into_with_c_str(|path| {
        // SAFETY: the path and the request outlive the call, and the size is the request's.
        check(unsafe {
            libc::syscall(libc::SYS_mount_setattr, dir, path.as_ptr(), flags, &request, size)
        })
        .map(drop)
    })
}
