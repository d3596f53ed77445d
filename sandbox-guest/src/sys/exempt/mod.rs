//! Calls that the seccomp filter treats differently for the guest than for commands.
//!
//! The filter is installed once and inherited, which keeps spawning cheap. The guest marks its own
//! calls with a random pass in the unused sixth argument. Commands can read neither the filter nor
//! the guest's memory or registers.

mod sockets;

use std::ffi::{CStr, c_long};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat};
use rustix::io::{Errno, Result};
use rustix::path::Arg;
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::pty::OpenptFlags;
use rustix::thread::CpuSet;

pub(crate) use sockets::*;

use super::check;

static PASS: AtomicU64 = AtomicU64::new(0);
static HAS_OTHER_USERS: AtomicBool = AtomicBool::new(false);

/// The limit that carries tags. Linux ignores both, and gVisor lets only the second be set.
pub(crate) static TAG: LazyLock<Resource> =
    LazyLock::new(|| match setrlimit(Resource::Locks, getrlimit(Resource::Locks)) {
        Ok(()) => Resource::Locks,
        Err(_) => Resource::Rss,
    });

/// Draws the pass, for the filter to compare with.
pub(crate) fn new_pass() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    PASS.store(u64::from_ne_bytes(bytes), Relaxed);
    Ok(PASS.load(Relaxed))
}

/// # Safety
/// The arguments must be valid for the system call.
unsafe fn call(number: c_long, [a, b, c, d, e]: [usize; 5]) -> Result<i64> {
    // SAFETY: the caller vouches for the arguments, and the kernel ignores the sixth.
    check(unsafe { libc::syscall(number, a, b, c, d, e, PASS.load(Relaxed)) })
}

fn raw(descriptor: impl AsFd) -> usize {
    descriptor.as_fd().as_raw_fd() as usize
}

pub(crate) fn rename(
    (from_dir, from): (impl AsFd, &CStr),
    (to_dir, to): (impl AsFd, &CStr),
    flags: u32,
) -> Result<()> {
    let from = from.as_ptr() as usize;
    let to = to.as_ptr() as usize;
    let arguments = [raw(&from_dir), from, raw(&to_dir), to, flags as usize];
    // SAFETY: both descriptors and both strings outlive the call.
    unsafe { call(libc::SYS_renameat2, arguments) }.map(drop)
}

/// Reserves room for a range of a file, without changing its size.
pub(crate) fn reserve(file: impl AsFd, offset: usize, length: usize) -> Result<()> {
    let arguments = [raw(&file), libc::FALLOC_FL_KEEP_SIZE as usize, offset, length, 0];
    // SAFETY: the descriptor outlives the call, which takes no pointer.
    unsafe { call(libc::SYS_fallocate, arguments) }.map(drop)
}

/// Opens the other end of a new terminal.
pub(crate) fn terminal_peer(master: impl AsFd, flags: OpenptFlags) -> Result<OwnedFd> {
    let arguments = [raw(&master), libc::TIOCGPTPEER as usize, flags.bits() as usize, 0, 0];
    // SAFETY: the descriptor outlives the call, which takes no pointer and returns a new descriptor.
    unsafe { call(libc::SYS_ioctl, arguments).map(|peer| OwnedFd::from_raw_fd(peer as i32)) }
}

pub(crate) fn chmod(dir: impl AsFd, path: impl Arg, mode: Mode) -> Result<()> {
    path.into_with_c_str(|path| {
        let arguments = [raw(&dir), path.as_ptr() as usize, mode.bits() as usize, 0, 0];
        // SAFETY: the descriptor and the string outlive the call.
        unsafe { call(libc::SYS_fchmodat, arguments) }.map(drop)
    })
}

pub(crate) fn fchmod(file: impl AsFd, mode: Mode) -> Result<()> {
    // SAFETY: no memory is involved.
    unsafe { call(libc::SYS_fchmod, [raw(&file), mode.bits() as usize, 0, 0, 0]) }.map(drop)
}

/// `utimensat`, with the seconds and nanoseconds of access and then of modification, or else now.
pub(crate) fn set_times(
    dir: impl AsFd,
    path: Option<&CStr>,
    times: Option<[i64; 4]>,
) -> Result<()> {
    let path = path.map_or(0, |path| path.as_ptr() as usize);
    let arguments =
        [raw(&dir), path, times.as_ref().map_or(0, |times| times.as_ptr() as usize), 0, 0];
    // SAFETY: each pointer is null or outlives the call, and `times` has the layout of two `timespec`s.
    unsafe { call(libc::SYS_utimensat, arguments) }.map(drop)
}

pub(crate) fn unshare(namespaces: i32) -> Result<()> {
    // SAFETY: the process has one thread, and namespaces do not affect its memory.
    unsafe { call(libc::SYS_unshare, [namespaces as usize, 0, 0, 0, 0]) }.map(drop)
}

pub(crate) fn enter_namespace(namespace: impl AsFd, kind: i32) -> Result<()> {
    // SAFETY: the descriptor outlives the call, which takes no pointer.
    unsafe { call(libc::SYS_setns, [raw(&namespace), kind as usize, 0, 0, 0]) }.map(drop)
}

/// A target that is already gone is no error.
pub(crate) fn kill(target: i32, signal: i32) {
    // SAFETY: no memory is involved.
    unsafe { call(libc::SYS_kill, [target as usize, signal as usize, 0, 0, 0]) }.ok();
}

pub(crate) fn set_affinity(thread: i32, cpus: &CpuSet) {
    let mut mask = [0u64; CpuSet::MAX_CPU / 64];
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)) {
        mask[cpu / 64] |= 1 << (cpu % 64);
    }
    let arguments = [thread as usize, size_of_val(&mask), mask.as_ptr() as usize, 0, 0];
    // SAFETY: the kernel reads as many bytes as the mask has.
    unsafe { call(libc::SYS_sched_setaffinity, arguments) }.ok();
}

/// `openat2`, close-on-exec. It never follows a `/proc` link, which could lead to our descriptors.
pub(crate) fn open(
    dir: impl AsFd,
    path: impl Arg,
    flags: OFlags,
    resolve: ResolveFlags,
) -> Result<OwnedFd> {
    let how: [u64; 3] = [
        (flags | OFlags::CLOEXEC).bits().into(),
        if flags.contains(OFlags::CREATE) { 0o666 } else { 0 },
        (resolve | ResolveFlags::NO_MAGICLINKS).bits(),
    ];
    path.into_with_c_str(|name| {
        let path = name.as_ptr() as usize;
        let size = size_of_val(&how);
        // SAFETY: `how` has the layout of `struct open_how`, and the result is a new descriptor.
        let opened = unsafe {
            call(libc::SYS_openat2, [raw(&dir), path, how.as_ptr() as usize, size, 0])
                .map(|opened| OwnedFd::from_raw_fd(opened as i32))
        };
        match opened {
            // gVisor lacks it. In a container, no descriptor of ours leads outside.
            Err(Errno::NOSYS) => {
                openat(&dir, name, flags | OFlags::CLOEXEC, Mode::from_raw_mode(how[1] as u32))
            }
            other => other,
        }
    })
}

/// Tags the calling process and its descendants. The filter keeps commands from changing that.
pub(super) fn set_own_tag(tag: u64) -> Result<()> {
    let limit = [tag, tag];
    let arguments = [0, *TAG as usize, limit.as_ptr() as usize, 0, 0];
    // SAFETY: `limit` has the layout of `struct rlimit64`.
    unsafe { call(libc::SYS_prlimit64, arguments) }.map(drop)
}

/// The tag of a process, unless it is gone.
pub(crate) fn tag_of(pid: i32) -> Option<u64> {
    let mut limit = [0u64; 2];
    let arguments = [pid as usize, *TAG as usize, 0, limit.as_mut_ptr() as usize, 0];
    // SAFETY: `limit` has the layout of `struct rlimit64`.
    match unsafe { call(libc::SYS_prlimit64, arguments) } {
        Ok(_) => Some(limit[1]),
        Err(Errno::PERM) if HAS_OTHER_USERS.load(Relaxed) => tag_in_proc(pid),
        Err(_) => None,
    }
}

/// From now on, the processes of other users are the sandbox's too.
pub(crate) fn read_tags_of_other_users() {
    HAS_OTHER_USERS.store(true, Relaxed);
}

/// Asking the kernel about another user's limits takes a capability that not every host can give.
fn tag_in_proc(pid: i32) -> Option<u64> {
    let name = if *TAG == Resource::Locks { "Max file locks" } else { "Max resident set" };
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    limits.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().nth(1)?.parse().ok()
}
