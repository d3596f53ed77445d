//! Lets package managers work where the sandbox has a single id.
//!
//! There, changing a file's owner or a process's user fails, since no other id exists. So those calls
//! are answered with success, and do nothing.

use super::NEWEST_REVIEWED;
use super::bpf::{Filter, Verdict};

const CHANGES_OF_IDS: &[i64] = &[
    libc::SYS_setuid,
    libc::SYS_setgid,
    libc::SYS_setreuid,
    libc::SYS_setregid,
    libc::SYS_setresuid,
    libc::SYS_setresgid,
    libc::SYS_setgroups,
];

/// The filter that root's processes get on top of the usual one.
pub(crate) fn filter() -> Vec<libc::sock_filter> {
    let mut filter = Filter::default();
    filter.rules(&[CHANGES_OF_IDS, super::OWNER_SETTERS].concat(), &[], Verdict::Fail(0));
    filter.compile(NEWEST_REVIEWED)
}
