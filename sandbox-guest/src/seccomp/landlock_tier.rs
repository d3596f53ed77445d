//! What the filter must do that namespaces otherwise would.

use libc::{EACCES, ENOSYS, EOPNOTSUPP, EPERM};

use super::bpf::Filter;
use super::bpf::Test::{self, AnyBit, BitsOfBoth, Equals, NoBit, NullPointer};
use super::bpf::Verdict::{self, Allow, Fail, Notify};
use super::monitor::ATTRIBUTES;
use super::{CREATES, INPUT_INJECTION_IOCTLS, SYS_FCHMODAT2};
use crate::landlock_tier::{attributes, targets};
use crate::sys::exempt;

const F_SETOWN_EX: u32 = 15;
/// These requests name a process to signal, or change a file that is only open for reading.
const OTHER_IOCTLS: [u32; 4] = [0x8901, 0x8902, 0x4008_6602, 0x401c_5820];

/// Programs do without these where the kernel lacks them.
const ABSENT: &[i64] = &[
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_pidfd_send_signal,
    libc::SYS_ioprio_set,
    SYS_FCHMODAT2,
    // inotify would reveal the names in any directory.
    libc::SYS_inotify_init1,
    libc::SYS_inotify_add_watch,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_inotify_init,
];

/// The calls that open a file, each with the position of the argument that holds its flags.
const OPEN_CALLS: &[(i64, u32)] = &[
    (libc::SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
];

pub(super) fn tighten(filter: &mut Filter, guest: (Test, Verdict)) {
    filter.rules(ATTRIBUTES, &[], Fail(EOPNOTSUPP));
    // With one user and one group, there is no other owner to give a file to.
    filter.rules(super::OWNER_SETTERS, &[], Fail(0));
    filter.rules(attributes::CALLS, &[guest], Notify);
    filter.rules(ABSENT, &[], Fail(ENOSYS));
    // Before Linux 6.2, Landlock lets a file be emptied by opening it for reading.
    for &(number, flags) in OPEN_CALLS {
        let tests = [
            // A volume may be a host directory, where a set-id bit would lend out the user's identity.
            (BitsOfBoth((flags, CREATES), (flags + 1, libc::S_ISUID | libc::S_ISGID)), Fail(EPERM)),
            (NoBit(flags, libc::O_TRUNC as u32), Allow),
            (NoBit(flags, libc::O_ACCMODE as u32), Fail(EACCES)),
            (NoBit(flags, libc::O_WRONLY as u32), Allow),
            (NoBit(flags, libc::O_RDWR as u32), Allow),
        ];
        filter.rule(number, &tests, Fail(EACCES));
    }
    filter.rule(libc::SYS_openat2, &[guest], Fail(ENOSYS));

    // One of a pair of datagram sockets can still send to any path.
    let streams =
        [0, libc::SOCK_CLOEXEC, libc::SOCK_NONBLOCK, libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK]
            .into_iter()
            .flat_map(|flags| {
                [libc::SOCK_STREAM, libc::SOCK_SEQPACKET]
                    .map(|kind| (Equals(1, (kind | flags) as u32), Allow))
            });
    let other_family = (AnyBit(0, !libc::AF_UNIX as u32), Fail(EACCES));
    let pairs: Vec<_> = [other_family].into_iter().chain(streams).collect();
    filter.rule(libc::SYS_socketpair, &pairs, Fail(EACCES));

    filter.rules(&targets::CALLS, &[guest, (Equals(0, 0), Allow)], Notify);
    let tag = (Equals(1, *exempt::TAG as _), Fail(EPERM));
    let own_limits = [guest, (NullPointer(2), Allow), tag, (Equals(0, 0), Allow)];
    filter.rule(libc::SYS_prlimit64, &own_limits, Fail(EPERM));
    let own_priority = [(AnyBit(0, !0), Fail(EPERM)), (Equals(1, 0), Allow)];
    filter.rule(libc::SYS_setpriority, &own_priority, Fail(EPERM));
    let signals = [libc::F_SETOWN as u32, F_SETOWN_EX].map(|it| (Equals(1, it), Fail(EPERM)));
    filter.rule(libc::SYS_fcntl, &signals, Allow);
    let refused = INPUT_INJECTION_IOCTLS.iter().map(|code| *code as u32).chain(OTHER_IOCTLS);
    let mut requests: Vec<_> = refused.map(|code| (Equals(1, code), Fail(EPERM))).collect();
    // The guest's own request for a command's terminal has to pass, or it would wait for itself.
    requests.extend([guest, (Equals(1, libc::TIOCGPTPEER as u32), Notify)]);
    filter.rule(libc::SYS_ioctl, &requests, Allow);
}
