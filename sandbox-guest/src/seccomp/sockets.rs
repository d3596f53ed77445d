//! What the filter must do where no network namespace confines commands.

use libc::EOPNOTSUPP;

use super::bpf::Filter;
use super::bpf::Test::{self, AnyBit, Equals, NullPointer};
use super::bpf::Verdict::{self, Allow, Fail, Notify};
use crate::network::sockets;

/// Refers each call that can name an address to the guest, which has the sandbox's network.
pub(super) fn refer_to_the_guest(filter: &mut Filter, guest: (Test, Verdict)) {
    filter.rules(&sockets::ADDRESS_CALLS, &[guest], Notify);
    // With this flag, a call that sends also connects.
    let fast_open = |flags| (AnyBit(flags, libc::MSG_FASTOPEN as u32), Fail(EOPNOTSUPP));
    filter.rule(libc::SYS_sendto, &[fast_open(3), (NullPointer(4), Allow)], Notify);
    filter.rule(libc::SYS_sendmsg, &[fast_open(2)], Notify);
    filter.rule(libc::SYS_sendmmsg, &[fast_open(3)], Notify);
    filter.rule(libc::SYS_recvfrom, &[(NullPointer(4), Allow)], Notify);
    filter.rule(libc::SYS_recvmsg, &[], Notify);
    filter.rule(libc::SYS_recvmmsg, &[], Notify);
    let options = [
        guest,
        (Equals(1, libc::IPPROTO_IP as u32), Notify),
        (Equals(1, libc::IPPROTO_IPV6 as u32), Notify),
        (Equals(2, libc::TCP_FASTOPEN_CONNECT as u32), Notify),
        (Equals(2, libc::SO_REUSEPORT as u32), Notify),
        (Equals(2, libc::TCP_MD5SIG as u32), Notify),
        (Equals(2, libc::TCP_MD5SIG_EXT as u32), Notify),
    ];
    filter.rule(libc::SYS_setsockopt, &options, Allow);
}
