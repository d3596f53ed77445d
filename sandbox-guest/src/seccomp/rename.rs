//! Makes `rename(2)` work on directories of the lower layer.
//!
//! The guest acts with the caller's rights, so this grants nothing new.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::caller::Caller;
use crate::files::moving::{Place, is_directory, mount_of, rename_across_layers};
use crate::files::rights::as_root;
use crate::sys::exempt;
use crate::sys::seccomp::{Answer, Call};

pub(super) const CALLS: &[i64] = &[
    libc::SYS_renameat2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_renameat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    // renameat, which libc does not name on this architecture.
    #[cfg(target_arch = "aarch64")]
    38,
];

/// Whatever is not a directory moving within one mount is left to the kernel.
pub(crate) fn emulate(call: &Call, has_real_ids: bool) -> Answer {
    let own = rustix::process::geteuid().as_raw();
    let moved = match if has_real_ids { Caller::new(call.thread).user() } else { Some(own) } {
        Some(user) if user == own => move_directory(call),
        Some(0) => as_root(|| Ok(move_directory(call))).ok().flatten(),
        _ => None,
    };
    moved.map_or(Answer::Continue, Answer::Return)
}

fn move_directory(call: &Call) -> Option<Result<()>> {
    let [a, b, c, d, e, _] = call.arguments;
    let (from, to, flags) = match call.number {
        libc::SYS_renameat2 => ((a as i32, b), (c as i32, d), e as u32),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rename => ((libc::AT_FDCWD, a), (libc::AT_FDCWD, b), 0),
        _ => ((a as i32, b), (c as i32, d), 0),
    };
    let mut caller = Caller::new(call.thread);
    let from = locate(&mut caller, from)?;
    let exchange = flags & libc::RENAME_EXCHANGE != 0;
    if !exchange && !is_directory(&from) {
        return None;
    }
    let to = locate(&mut caller, to)?;
    if mount_of(&from.0)? != mount_of(&to.0)? {
        return None;
    }
    match exempt::rename((&from.0, &from.1), (&to.0, &to.1), flags) {
        Ok(()) => Some(Ok(())),
        Err(Errno::XDEV) => Some(rename_across_layers(&from, &to, flags)),
        Err(_) => None,
    }
}

/// The parent directory and the last name of a path argument.
fn locate(caller: &mut Caller, (base, address): (i32, u64)) -> Option<Place> {
    let path = caller.path(address).ok()?;
    if path.as_bytes().ends_with(b"/.") {
        return None;
    }
    let path = Path::new(OsStr::from_bytes(path.as_bytes()));
    let name = CString::new(path.file_name()?.as_bytes()).ok()?;
    let parent = match path.parent()? {
        parent if parent.as_os_str().is_empty() => caller.directory(base)?,
        parent if parent.is_absolute() => {
            let root =
                fs::open(caller.root(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
            exempt::open(root, parent, OFlags::PATH, ResolveFlags::IN_ROOT).ok()?
        }
        parent => {
            exempt::open(caller.directory(base)?, parent, OFlags::PATH, ResolveFlags::empty())
                .ok()?
        }
    };
    Some((parent, name))
}
