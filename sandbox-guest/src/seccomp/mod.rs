//! Which system calls commands may make.

mod bpf;
pub(crate) mod caller;
pub(crate) mod exec;
mod landlock_tier;
pub(crate) mod monitor;
pub(crate) mod rename;
pub(crate) mod set_id;
pub(crate) mod shells;
pub(crate) mod single_id;
mod sockets;
pub(crate) mod stop;

use bpf::Test::{AnyBit, Equals, NoBit, NullPointer};
use bpf::Verdict::{Allow, Fail, Notify};
use bpf::{Filter, Test, Verdict};
use libc::{EAFNOSUPPORT, ENOSYS, EPERM};

use crate::error::{Context, Result};
use crate::sys::exempt;
use crate::sys::seccomp::{self, Listener};

// Numbered alike on every architecture, and not all known to libc yet.
const SYS_FCHMODAT2: i64 = 452;
const SYS_OPEN_TREE_ATTR: i64 = 467;
/// libc lacks this number for musl on AArch64.
const SYS_KEXEC_FILE_LOAD: i64 = if cfg!(target_arch = "aarch64") { 294 } else { 320 };
/// Calls that Linux adds after this one fail until they have been reviewed.
const NEWEST_REVIEWED: u32 = 469;

const REFUSED: &[i64] = &[
    // Mounts and namespaces.
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_chroot,
    libc::SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
    libc::SYS_move_mount,
    libc::SYS_mount_setattr,
    libc::SYS_fsopen,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_setns,
    libc::SYS_open_by_handle_at,
    // Shared with the host, or a large attack surface.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    libc::SYS_bpf,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_fanotify_init,
    libc::SYS_syslog,
    // The machine's own affairs.
    libc::SYS_acct,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    SYS_KEXEC_FILE_LOAD,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    libc::SYS_reboot,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_modify_ldt,
];

/// Calls that set a file's mode, with the argument that holds it and, for `open`, its flags.
const MODE_SETTERS: &[(i64, u32, Option<u32>)] = &[
    (libc::SYS_fchmod, 1, None),
    (libc::SYS_fchmodat, 2, None),
    (SYS_FCHMODAT2, 2, None),
    (libc::SYS_mknodat, 2, None),
    (libc::SYS_openat, 3, Some(2)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2, Some(1)),
];

/// The flags with which `open` reads its mode.
const CREATES: u32 = (libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY)) as u32;

const INPUT_INJECTION_IOCTLS: [libc::Ioctl; 3] = [libc::TIOCSTI, libc::TIOCLINUX, libc::TIOCSETD];

const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

const NO_NEW_NAMESPACE: (Test, Verdict) = (AnyBit(0, NAMESPACES as u32), Fail(EPERM));

const OWNER_SETTERS: &[i64] = &[
    libc::SYS_fchown,
    libc::SYS_fchownat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];

/// What the plan adds to the filter.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// An overlay needs our help to rename directories.
    pub(crate) assist_renames: bool,
    /// Files land directly on the host, where a set-id bit would lend out the caller's identity.
    pub(crate) refuse_set_id: bool,
    /// Not even the guest is exempt here: the pass would show in the new program's `/proc`.
    pub(crate) watch_execs: bool,
    /// The same calls are trapped, but a kernel that cannot do that is no reason to fail.
    pub(crate) follow_shells: bool,
    /// Rules name addresses, which no interface here has.
    pub(crate) watch_connects: bool,
    /// With no capability, the guest could not look into a process that has made itself private.
    pub(crate) keep_inspectable: bool,
    /// The host's processes, sockets and files are all around.
    pub(crate) has_no_namespaces: bool,
    /// The network reaches further than commands may, so the guest makes and connects their sockets.
    pub(crate) confine_sockets: bool,
    /// Each user gets a user namespace from the guest, and root writes to a system layer.
    pub(crate) has_root_on_a_single_id: bool,
}

impl Options {
    pub(crate) fn notifies(self) -> bool {
        self.assist_renames || self.watch_execs || self.watch_connects || self.confine_sockets
    }
}

/// What nothing that we confine may do.
fn common_filter() -> Filter {
    let mut filter = Filter::default();
    filter.rules(REFUSED, &[], Fail(EPERM));
    // A filter cannot see the flags of clone3. The C library falls back to clone.
    filter.rule(libc::SYS_clone3, &[], Fail(ENOSYS));
    filter.rules(&[libc::SYS_clone, libc::SYS_unshare], &[NO_NEW_NAMESPACE], Allow);
    filter
}

/// Filters the guest and all that it starts.
pub(crate) fn install(options: Options) -> Result<Option<Listener>> {
    let guest = (Test::Pass(exempt::new_pass().cannot("draw a random number")?), Allow);
    let mut filter = common_filter();
    let injections = INPUT_INJECTION_IOCTLS.map(|code| (Equals(1, code as u32), Fail(EPERM)));
    filter.rule(libc::SYS_ioctl, &injections, Allow);
    // Other families, vsock above all, are not confined by a network namespace.
    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    let allowed = families.map(|family| (Equals(0, family as u32), Allow));
    filter.rules(&[libc::SYS_socket, libc::SYS_socketpair], &allowed, Fail(EAFNOSUPPORT));
    // Commands may change neither their tag nor the guest's limits.
    let tag = |argument| (Equals(argument, *exempt::TAG as _), Fail(EPERM));
    filter.rule(libc::SYS_setrlimit, &[tag(0)], Allow);
    let tests = [guest, (NullPointer(2), Allow), tag(1), (Equals(0, 1), Fail(EPERM))];
    filter.rule(libc::SYS_prlimit64, &tests, Allow);

    if options.has_root_on_a_single_id {
        filter.rule(libc::SYS_setns, &[guest], Fail(EPERM));
        filter.rule(libc::SYS_unshare, &[guest, NO_NEW_NAMESPACE], Allow);
    }
    if options.assist_renames {
        filter.rules(rename::CALLS, &[guest], Notify);
    }
    if options.watch_execs {
        filter.rules(&exec::CALLS, &[], Notify);
    }
    if options.keep_inspectable {
        filter.rule(libc::SYS_prctl, &[(Equals(0, libc::PR_SET_DUMPABLE as u32), Fail(0))], Allow);
    }
    if options.watch_connects {
        filter.rule(libc::SYS_connect, &[guest], Notify);
    }
    if options.refuse_set_id {
        for &(number, mode, flags) in MODE_SETTERS {
            let only_opens = flags.map(|flags| (NoBit(flags, CREATES), Allow));
            let set_id = (AnyBit(mode, libc::S_ISUID | libc::S_ISGID), Fail(EPERM));
            filter.rule(number, &only_opens.into_iter().chain([set_id]).collect::<Vec<_>>(), Allow);
        }
        for &(number, mode, _) in MODE_SETTERS {
            if options.has_root_on_a_single_id && set_id::CALLS.contains(&number) {
                let set_id = (AnyBit(mode, libc::S_ISUID | libc::S_ISGID), Notify);
                filter.rule(number, &[guest, set_id], Allow);
            }
        }
        filter.rule(libc::SYS_openat2, &[guest], Fail(ENOSYS));
    }
    if options.has_no_namespaces {
        landlock_tier::tighten(&mut filter, guest);
    }
    if options.confine_sockets {
        sockets::refer_to_the_guest(&mut filter, guest);
    }
    let without_listener = filter.clone();
    if options.follow_shells && !options.watch_execs {
        filter.rules(&exec::CALLS, &[], Notify);
    }
    let frees_room = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE) as u32;
    filter.rule(libc::SYS_fallocate, &[guest, (AnyBit(1, frees_room), Allow)], Notify);
    for (number, argument) in stop::CALLS {
        let tests = [&[guest][..], &stop::tests(argument), &[(Equals(0, 0), Allow)]].concat();
        // With no namespaces, every other signal is still checked for its target.
        filter.rule(number, &tests, if options.has_no_namespaces { Notify } else { Allow });
    }
    match seccomp::install_with_listener(&filter.compile(NEWEST_REVIEWED)) {
        // Some runtimes have no listener to give. Allocations are then only sampled, like all writes.
        Err(_) if !options.notifies() => {
            seccomp::install(&without_listener.compile(NEWEST_REVIEWED), 0).map(|_| None)
        }
        installed => installed.map(Some),
    }
    .cannot("install the seccomp filter")
}
