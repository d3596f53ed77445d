//! Forking into namespaces, and reaping.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use cofferdam_wire::{Status, Usage};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, Result};

use super::check;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Closes every descriptor but the standard three. Call it before opening anything.
pub(crate) fn close_inherited() -> Result<()> {
    // SAFETY: nothing in this process owns a descriptor above 2 yet.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) }).map(drop)
}

/// Forks into new user and PID namespaces. The parent gets the child's id, the child `None`.
pub(crate) fn fork_isolated(cgroup: Option<BorrowedFd<'_>>) -> Result<Option<i32>> {
    let flags = (libc::CLONE_NEWUSER | libc::CLONE_NEWPID) as u64;
    // Container runtimes often refuse clone3, so only a cgroup is a reason to use it.
    let pid = match cgroup {
        // SAFETY: the process has one thread, so the child's copy of memory is consistent.
        None => unsafe { libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD as u64, 0, 0, 0, 0) },
        Some(cgroup) => {
            let mut arguments = [0u64; 11];
            arguments[0] = flags | CLONE_INTO_CGROUP;
            arguments[4] = libc::SIGCHLD as u64;
            arguments[10] = cgroup.as_raw_fd() as u64;
            // SAFETY: as above, and `arguments` has the layout of `struct clone_args`.
            unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) }
        }
    };
    check(pid).map(|pid| (pid != 0).then_some(pid as i32))
}

/// The parent gets the child's id, the child `None`.
pub(crate) fn fork() -> Result<Option<i32>> {
    // SAFETY: the process has one thread, so the child's copy of memory is consistent.
    check(unsafe { libc::fork() }).map(|pid| (pid != 0).then_some(pid as i32))
}

/// Gives a descriptor another number, which the next program inherits. Nothing may own that number.
pub(crate) fn inherit_as(descriptor: BorrowedFd<'_>, number: i32) -> Result<()> {
    // SAFETY: the copy is never used or closed by this program.
    check(unsafe { libc::dup2(descriptor.as_raw_fd(), number) }).map(drop)
}

/// Moves the caller into new namespaces.
pub(crate) fn unshare(namespaces: i32) -> Result<()> {
    // SAFETY: the process has one thread, and namespaces do not affect its memory.
    check(unsafe { libc::unshare(namespaces) }).map(drop)
}

/// A new user namespace with no mapping yet, and the id of a dead child that still belongs to it.
/// The caller writes the maps through that id, then reaps it.
pub(crate) fn empty_user_namespace() -> Result<(OwnedFd, i32)> {
    let (opened, pid) =
        open_in_a_child(libc::CLONE_NEWUSER, || own_namespace(c"/proc/self/ns/user"))?;
    Ok((opened?, pid))
}

pub(crate) fn own_namespace(path: &CStr) -> Result<OwnedFd> {
    open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// Runs `work` in a child whose namespaces are its own to change, and whose descriptors are ours.
/// It has a small stack. The caller reaps it.
pub(crate) fn open_in_a_child<F: Fn() -> Result<OwnedFd>>(
    flags: i32,
    work: F,
) -> Result<(Result<OwnedFd>, i32)> {
    extern "C" fn run<F: Fn() -> Result<OwnedFd>>(shared: *mut libc::c_void) -> i32 {
        // SAFETY: the parent passed this pointer, and is suspended until we exit.
        let (work, opened) = unsafe { &mut *shared.cast::<(F, Result<OwnedFd>)>() };
        *opened = work();
        0
    }
    let mut shared: (F, Result<OwnedFd>) = (work, Err(Errno::CHILD));
    let pid = vfork(flags | libc::CLONE_FILES, run::<F>, (&raw mut shared).cast())?;
    Ok((shared.1, pid))
}

/// Runs `body` in a child that shares our memory, and waits until it execs or exits.
pub(super) fn vfork(
    flags: i32,
    body: extern "C" fn(*mut libc::c_void) -> i32,
    argument: *mut libc::c_void,
) -> Result<i32> {
    let mut stack = std::mem::MaybeUninit::<[u128; 2048]>::uninit();
    let flags = flags | libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: we are suspended while the child uses the stack, which is aligned and ample for a
    // few system calls. No signal handler can run on it, since we install none.
    check(unsafe { libc::clone(body, stack.as_mut_ptr().add(1).cast(), flags, argument) })
        .map(|pid| pid as i32)
}

/// The state of our children.
pub(crate) enum Children {
    None,
    Running,
    /// This one has ended, and is not reaped yet.
    Ended(i32),
}

pub(crate) fn peek_children() -> Children {
    // SAFETY: `siginfo_t` is plain data, and waitid fills in the pid or leaves it zero.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        match (libc::waitid(libc::P_ALL, 0, &mut info, options), info.si_pid()) {
            (-1, _) => Children::None,
            (_, 0) => Children::Running,
            (_, pid) => Children::Ended(pid),
        }
    }
}

/// Waits for a child, or for any child if `pid` is -1.
pub(crate) fn reap(pid: i32) -> Result<(i32, Status, Usage)> {
    let mut status = 0;
    // SAFETY: `rusage` is plain data.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are valid for writing.
    let pid = check(unsafe { libc::wait4(pid, &mut status, libc::__WALL, &mut usage) })?;
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    let usage = Usage {
        elapsed: Duration::ZERO,
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_memory: usage.ru_maxrss as u64 * 1024,
        written: usage.ru_oublock as u64 * 512,
    };
    Ok((pid as i32, status_of(status), usage))
}

/// Decodes what `wait` reports.
pub(crate) fn status_of(raw: i32) -> Status {
    if libc::WIFEXITED(raw) {
        Status::Code(libc::WEXITSTATUS(raw) as u8)
    } else {
        Status::Signal(libc::WTERMSIG(raw) as u8)
    }
}

/// How another's child has ended, if its parent has collected it. Linux knows that since 6.15.
pub(crate) fn status_once_reaped(pidfd: BorrowedFd<'_>) -> Option<Status> {
    let wanted = u64::from(libc::PIDFD_INFO_EXIT);
    // SAFETY: `pidfd_info` is plain data.
    let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
    info.mask = wanted;
    // SAFETY: the request's number has the size of `info`, and the kernel writes no more than that.
    check(unsafe { libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) }).ok()?;
    (info.mask & wanted != 0).then(|| status_of(info.exit_code))
}

/// Unlike `/proc/PID/mem`, this also works on a process that is not dumpable.
pub(crate) fn read_memory(pid: i32, address: u64, bytes: &mut [u8]) -> Result<()> {
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
    // SAFETY: only `bytes` is written. The other address is not ours, and the kernel checks it.
    check(unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } as i64).map(drop)
}

pub(crate) fn write_memory(pid: i32, address: u64, bytes: &[u8]) -> Result<usize> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
    // SAFETY: `bytes` is only read. The other address is not ours, and the kernel checks it.
    check(unsafe { libc::process_vm_writev(pid, &local, 1, &remote, 1, 0) } as i64)
        .map(|count| count as usize)
}
