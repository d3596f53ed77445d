//! What a virtual machine's monitor may not do, on top of its own filter: all that Landlock leaves open.

use libc::EPERM;

use super::bpf::{Test, Verdict};
use super::{NEWEST_REVIEWED, SYS_FCHMODAT2};
use crate::error::{Context, Result};
use crate::sys::seccomp;

const SYS_SETXATTRAT: i64 = 463;
const SYS_REMOVEXATTRAT: i64 = 466;
const SYS_FILE_SETATTR: i64 = 469;

/// Calls that change a file without opening it for writing.
pub(super) const ATTRIBUTES: &[i64] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_utimensat,
    libc::SYS_truncate,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    SYS_SETXATTRAT,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    SYS_REMOVEXATTRAT,
    SYS_FILE_SETATTR,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utimes,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_futimesat,
];

/// Calls that reach the network or another process.
const NETWORK_AND_PROCESS_CALLS: &[i64] = &[
    libc::SYS_socket,
    libc::SYS_connect,
    libc::SYS_socketpair,
    libc::SYS_tkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_pidfd_open,
    libc::SYS_ptrace,
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_msgget,
    libc::SYS_semget,
    libc::SYS_mq_open,
];

pub(crate) fn install() -> Result<()> {
    let mut filter = super::common_filter();
    let own = rustix::process::getpid().as_raw_pid() as u32;
    let refused = [ATTRIBUTES, super::OWNER_SETTERS, NETWORK_AND_PROCESS_CALLS].concat();
    filter.rules(&refused, &[], Verdict::Fail(EPERM));
    let to_itself = [(Test::Equals(0, own), Verdict::Allow)];
    filter.rules(&[libc::SYS_kill, libc::SYS_tgkill], &to_itself, Verdict::Fail(EPERM));
    seccomp::install(&filter.compile(NEWEST_REVIEWED), 0)
        .map(drop)
        .cannot("install the seccomp filter")
}
