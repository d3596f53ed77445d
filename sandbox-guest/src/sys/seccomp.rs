//! Installing a filter, and answering the calls that it refers to us.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};

use super::check;

const SYNC_WAKE_UP: usize = 1;

/// The flag says whether a call that we have received waits on through a signal.
pub(crate) struct Listener(OwnedFd, bool);

/// A system call that waits for our answer.
pub(crate) struct Call {
    id: u64,
    pub(crate) thread: i32,
    pub(crate) number: i64,
    pub(crate) arguments: [u64; 6],
}

pub(crate) enum Answer {
    /// The kernel carries the call out.
    Continue,
    /// We have carried it out, or refuse it.
    Return(Result<()>),
    /// We have carried it out, and it returns this count.
    Value(i64),
}

pub(crate) fn install(filter: &[libc::sock_filter], flags: libc::c_ulong) -> Result<i64> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads the program, which outlives the call.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
    })
}

pub(crate) fn install_with_listener(filter: &[libc::sock_filter]) -> Result<Listener> {
    let attempt = |flags| install(filter, flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // Before Linux 5.19, a signal can interrupt a call that we are already working on.
    let (opened, outlasts_signals) = match attempt(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(Errno::INVAL) => (attempt(0)? as i32, false),
        other => (other? as i32, true),
    };
    // SAFETY: the descriptor is new. The ioctl takes its flags by value; it only speeds up the
    // hand-over, so kernels before 6.6 may refuse it.
    unsafe {
        libc::ioctl(opened, libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP);
        Ok(Listener(OwnedFd::from_raw_fd(opened), outlasts_signals))
    }
}

impl Listener {
    /// Call this when the descriptor is readable. `None` if the caller has died since.
    pub(crate) fn receive(&self) -> Option<Call> {
        // SAFETY: the kernel wants a zeroed `seccomp_notif`, and fills it in.
        let notice = unsafe {
            let mut notice: libc::seccomp_notif = std::mem::zeroed();
            let result =
                libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice);
            check(result).ok().map(|_| notice)
        }?;
        let number = notice.data.nr.into();
        let arguments = notice.data.args;
        Some(Call { id: notice.id, thread: notice.pid as i32, number, arguments })
    }

    pub(crate) fn is_waiting(&self, call: &Call) -> bool {
        // SAFETY: the kernel reads one id.
        unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) == 0
        }
    }

    /// Puts a file of ours in place of one of the caller's descriptors.
    pub(crate) fn replace(
        &self,
        call: &Call,
        theirs: u32,
        ours: impl AsFd,
        closes_on_exec: bool,
    ) -> Result<()> {
        self.add_file(call, libc::SECCOMP_ADDFD_FLAG_SETFD, theirs, ours, closes_on_exec).map(drop)
    }

    /// Answers a call with a new descriptor for a file of ours, and returns its number.
    pub(crate) fn answer_with_file(
        &self,
        call: &Call,
        ours: impl AsFd,
        closes_on_exec: bool,
    ) -> Result<i32> {
        self.add_file(call, libc::SECCOMP_ADDFD_FLAG_SEND, 0, ours, closes_on_exec)
    }

    fn add_file(
        &self,
        call: &Call,
        flags: libc::c_ulong,
        theirs: u32,
        ours: impl AsFd,
        closes_on_exec: bool,
    ) -> Result<i32> {
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: flags as u32,
            srcfd: ours.as_fd().as_raw_fd() as u32,
            newfd: theirs,
            newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: the kernel reads one request.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) })
            .map(|descriptor| descriptor as i32)
    }

    /// Stops the caller's process group, where possible before the caller gets any further.
    pub(crate) fn answer_and_stop(&self, call: Call, group: i32) {
        let stop = || super::exempt::kill(-group, libc::SIGSTOP);
        // An interrupted call would be made again once the group is continued.
        if self.1 {
            stop();
        }
        self.answer(call, Answer::Return(Ok(())));
        if !self.1 {
            stop();
        }
    }

    pub(crate) fn answer(&self, call: Call, answer: Answer) {
        let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: 0 };
        match answer {
            Answer::Continue => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Answer::Return(Ok(())) => {}
            Answer::Return(Err(error)) => response.error = -error.raw_os_error(),
            Answer::Value(value) => response.val = value,
        }
        // SAFETY: the kernel reads one response. It fails only if the caller has died.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
