//! Keeps the calls that name a process from reaching one of the host's.

use rustix::io::Errno;
use rustix::process::{Pid, getpgid};

use crate::monitor::{is_ours, own_processes};
use crate::sys::exempt;
use crate::sys::seccomp::{Answer, Call};

/// The first argument of these calls is a process or a thread, or 0 for the caller. It is in a
/// register, so it cannot change once we have looked.
pub(crate) const CALLS: [i64; 9] = [
    libc::SYS_kill,
    libc::SYS_tkill,
    libc::SYS_tgkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
    libc::SYS_sched_setattr,
];

pub(crate) fn judge(call: &Call) -> Answer {
    let target = call.arguments[0] as i32;
    let is_kill = call.number == libc::SYS_kill;
    if is_kill && target == -1 {
        let others = own_processes().into_iter().filter(|pid| *pid != call.thread);
        for pid in others {
            exempt::kill(pid, call.arguments[1] as i32);
        }
        return Answer::Return(Ok(()));
    }
    // A group lies within a session, and none of the host's processes is in ours.
    let is_in_group =
        |pid: i32| getpgid(Pid::from_raw(pid)).is_ok_and(|group| -group.as_raw_pid() == target);
    let is_within = if target < 0 {
        is_kill && own_processes().into_iter().any(is_in_group)
    } else {
        is_ours(target)
    };
    if is_within { Answer::Continue } else { Answer::Return(Err(Errno::SRCH)) }
}
