//! Signals as descriptors. The guest blocks them all, so a call of its own is interrupted only if it asks for that.

use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::Result;

use super::check;

/// Blocks every signal and forgets which ones the host ignored.
pub(crate) fn reset_and_block() {
    set_mask(u64::MAX);
    let default_action = [0usize; 4];
    for signal in 1..=64 {
        // SAFETY: an all-zero kernel `sigaction` means the default. KILL and STOP just fail.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0usize, 8usize) };
    }
}

pub(crate) fn set_mask(mask: u64) {
    // SAFETY: the kernel's signal set is eight bytes.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, 0usize, 8usize) };
}

/// A descriptor that is readable while one of these signals is pending.
pub(crate) fn watch(signals: &[i32]) -> Result<OwnedFd> {
    let mask = signals.iter().fold(0u64, |mask, signal| mask | 1 << (signal - 1));
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: the kernel's signal set is eight bytes, and the result is a new descriptor.
    unsafe {
        let opened = check(libc::syscall(libc::SYS_signalfd4, -1, &mask, 8usize, flags))?;
        Ok(OwnedFd::from_raw_fd(opened as i32))
    }
}

/// Runs a system call, which fails with `EINTR` if it is still blocked after less than a second.
pub(crate) fn interrupt_after<T>(limit: Duration, call: impl FnOnce() -> T) -> T {
    extern "C" fn ignore(_: i32) {}
    let set_timer = |interval: Duration| {
        let micros = i64::from(interval.subsec_micros());
        // The timer repeats, in case it first fires before the call has begun.
        let timer = [0, micros, 0, micros];
        // SAFETY: the array has the layout of `struct itimerval`.
        unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, 0usize) };
    };
    // SAFETY: all zeros is a valid `sigaction`, without `SA_RESTART`, and the handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as *const () as usize;
        libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut());
    }
    set_timer(limit);
    set_mask(!(1 << (libc::SIGALRM - 1)));
    let result = call();
    set_timer(Duration::ZERO);
    set_mask(u64::MAX);
    result
}
