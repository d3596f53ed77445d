//! Starts a command, without copying the guest if that can be avoided.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, Rlimit, fchdir, ioctl_tiocsctty, setpgid, setrlimit, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::seccomp::{Answer, Call, Listener};
use super::{check, exempt, process, signals};

/// All that the child needs.
pub(crate) struct Launch<'a> {
    pub(crate) program: &'a CStr,
    pub(crate) argv: &'a [CString],
    pub(crate) env: &'a [CString],
    pub(crate) directory: BorrowedFd<'a>,
    pub(crate) stdio: [BorrowedFd<'a>; 3],
    pub(crate) on_terminal: bool,
    /// A Landlock ruleset to enter.
    pub(crate) ruleset: Option<BorrowedFd<'a>>,
    pub(crate) tag: u64,
    pub(crate) limits: &'a [(Resource, Rlimit)],
    /// The last step, in which the child becomes its user.
    pub(crate) take_identity: &'a dyn Fn() -> Result<()>,
}

struct ChildContext<'a> {
    launch: &'a Launch<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    error: Option<Errno>,
}

impl<'a> ChildContext<'a> {
    fn new(launch: &'a Launch<'a>) -> Self {
        let pointers = |strings: &[CString]| {
            strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
        };
        Self { launch, argv: pointers(launch.argv), env: pointers(launch.env), error: None }
    }
}

/// Returns the id of a process that is running the program, as the leader of a new group.
pub(crate) fn spawn(launch: &Launch<'_>) -> Result<i32> {
    let mut context = ChildContext::new(launch);
    let pid = process::vfork(0, child, (&raw mut context).cast())?;
    context.error.map_or(Ok(pid), |error| process::reap(pid).and(Err(error)))
}

/// Works like [`spawn`], for when `execve` waits for our answer, so that we must not be suspended.
/// The host has allowed this one already. Calls of other processes that arrive meanwhile are put
/// aside.
pub(crate) fn spawn_watched(
    launch: &Launch<'_>,
    listener: &Listener,
    aside: &mut Vec<Call>,
) -> Result<i32> {
    let context = ChildContext::new(launch);
    let (outcome, report) = pipe_with(PipeFlags::CLOEXEC)?;
    // SAFETY: the process has one thread, so the child's copy of memory is consistent.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) })? as i32;
    if pid == 0 {
        let Err(error) = exec(&context);
        // If the parent is gone, nobody waits for the report.
        rustix::io::write(report, &[error.raw_os_error() as u8]).ok();
        // SAFETY: it ends the child without running anything of the parent's.
        unsafe { libc::_exit(127) }
    }
    drop(report);
    loop {
        let mut waiting =
            [PollFd::new(&outcome, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        // A command may stop the child at any moment, and must not stop us with it.
        if poll(&mut waiting, Some(&Timespec { tv_sec: 0, tv_nsec: 100_000_000 })) == Ok(0) {
            exempt::kill(pid, libc::SIGCONT);
        } else if !waiting[0].revents().is_empty() {
            break;
        } else if let Some(call) =
            (!waiting[1].revents().is_empty()).then(|| listener.receive()).flatten()
        {
            if call.thread == pid && call.number == libc::SYS_execve {
                listener.answer(call, Answer::Continue);
                break;
            }
            aside.push(call);
        }
    }
    let mut error = [0];
    match rustix::io::read(&outcome, &mut error)? {
        0 => Ok(pid),
        _ => process::reap(pid).and(Err(Errno::from_raw_os_error(error[0].into()))),
    }
}

extern "C" fn child(context: *mut c_void) -> i32 {
    // SAFETY: `spawn` passed this pointer and is suspended until we exec or exit.
    let context = unsafe { &mut *context.cast::<ChildContext<'_>>() };
    context.error = exec(context).err();
    127
}

fn exec(ChildContext { launch, argv, env, .. }: &ChildContext<'_>) -> Result<Infallible> {
    if launch.on_terminal {
        setsid()?;
        ioctl_tiocsctty(launch.stdio[0])?;
    } else {
        setpgid(None, None)?;
    }
    dup2_stdin(launch.stdio[0])?;
    dup2_stdout(launch.stdio[1])?;
    dup2_stderr(launch.stdio[2])?;
    fchdir(launch.directory)?;
    exempt::set_own_tag(launch.tag)?;
    for (resource, limit) in launch.limits {
        setrlimit(*resource, *limit)?;
    }
    if let Some(ruleset) = launch.ruleset {
        // SAFETY: no memory is involved.
        check(unsafe {
            libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0usize)
        })?;
    }
    (launch.take_identity)()?;
    signals::set_mask(0);
    let program = launch.program.as_ptr();
    let argv = argv.as_ptr();
    let env = env.as_ptr();
    // SAFETY: the lists end in null and point to live strings. The zeros clear the registers that
    // held the pass, since /proc shows the arguments of a call in progress.
    check(unsafe { libc::syscall(libc::SYS_execve, program, argv, env, 0usize, 0usize, 0usize) })?;
    Err(Errno::NOEXEC)
}
