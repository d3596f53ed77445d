//! Root inside: how a command becomes its user, in a sandbox that has more than one.
//!
//! Where there are real ids, the guest keeps the right to change to them, and files have real owners.
//! With a single id, all users are one to the kernel. Each then gets a user namespace of its own, so
//! that none can trace another or the guest, and only the others get mounts with a writable root.

pub(crate) mod accounts;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use accounts::Account;
use cofferdam_wire::namespaces::SANDBOX_ID;
use rustix::fs::{Gid, Mode, OFlags, Uid, open};
use rustix::io;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::{Context, Result};
use crate::namespaces::identity::limit_bounding_set;
use crate::seccomp::single_id;
use crate::sys::{exempt, process, seccomp};

/// What it takes to write any file, and to give it any owner and mode.
pub(crate) const FILE_RIGHTS: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID);

/// All that root inside has. It is what a package manager needs, to own files and to run its scripts.
pub(crate) const ROOT_RIGHTS: CapabilitySet = FILE_RIGHTS
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

/// What the guest needs to watch, limit and end the processes of other users.
pub(crate) const WATCHING_RIGHTS: CapabilitySet = CapabilitySet::DAC_READ_SEARCH
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SYS_NICE);

pub(crate) enum Users {
    RealIds,
    SingleId(SingleId),
}

pub(crate) struct SingleId {
    /// The mount namespace in which the root is writable.
    writable_mounts: OwnedFd,
    /// The user namespace of each user and group. That of ordinary commands has no key.
    namespaces: BTreeMap<Option<(u32, u32)>, OwnedFd>,
    filter: Vec<libc::sock_filter>,
}

impl Users {
    pub(crate) fn with_single_id(writable_mounts: OwnedFd) -> Self {
        let filter = single_id::filter();
        Self::SingleId(SingleId { writable_mounts, namespaces: BTreeMap::new(), filter })
    }

    /// What the guest keeps in reserve, for its children and for the system layer.
    pub(crate) fn reserved_rights(&self) -> CapabilitySet {
        match self {
            Self::RealIds => ROOT_RIGHTS | CapabilitySet::SETPCAP,
            Self::SingleId(_) => FILE_RIGHTS | CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_CHROOT,
        }
    }

    /// Guest: makes what [`assume`](Self::assume) needs. With no account, the sandbox's user is meant.
    pub(crate) fn prepare(&mut self, account: Option<&Account>) -> Result<()> {
        let Self::SingleId(single) = self else { return Ok(()) };
        let key = account.map(|account| (account.uid, account.gid));
        if let std::collections::btree_map::Entry::Vacant(vacant) = single.namespaces.entry(key) {
            let namespace = nested_namespace(key.unwrap_or((SANDBOX_ID, SANDBOX_ID)));
            vacant.insert(namespace.cannot("create a user namespace for the command")?);
        }
        Ok(())
    }

    /// Child: becomes the user, and can never gain more than that user has. The workspace is not that user's,
    /// so one who `does_the_work` may write any file, as every other user can with a single id.
    pub(crate) fn assume(&self, account: Option<&Account>, does_the_work: bool) -> io::Result<()> {
        let own = thread::capabilities(None)?;
        thread::set_capabilities(None, CapabilitySets { effective: own.permitted, ..own })?;
        match (self, account) {
            (Self::RealIds, None) => {}
            (Self::RealIds, Some(account)) => take_ids(account)?,
            (Self::SingleId(single), _) => single.enter(account)?,
        }
        match (self, account) {
            (_, Some(account)) if account.uid == 0 => limit_bounding_set(ROOT_RIGHTS),
            (Self::RealIds, Some(_)) if does_the_work => pass_on_right_to_write(),
            _ => limit_bounding_set(CapabilitySet::empty()),
        }
    }
}

fn pass_on_right_to_write() -> io::Result<()> {
    let rights = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    thread::set_capabilities(
        None,
        CapabilitySets { inheritable: rights, ..thread::capabilities(None)? },
    )?;
    rights.iter().try_for_each(|right| thread::configure_capability_in_ambient_set(right, true))?;
    limit_bounding_set(rights)
}

fn take_ids(account: &Account) -> io::Result<()> {
    let uid = Uid::from_raw(account.uid);
    let gid = Gid::from_raw(account.gid);
    let groups: Vec<Gid> = account.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
    thread::set_thread_groups(&groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)
}

impl SingleId {
    fn enter(&self, account: Option<&Account>) -> io::Result<()> {
        if account.is_some() {
            exempt::enter_namespace(self.writable_mounts.as_fd(), libc::CLONE_NEWNS)?;
            seccomp::install(&self.filter, 0)?;
        }
        let key = account.map(|account| (account.uid, account.gid));
        let namespace = self.namespaces.get(&key).ok_or(io::Errno::NOENT)?;
        exempt::enter_namespace(namespace.as_fd(), libc::CLONE_NEWUSER)
    }
}

/// A user namespace in which the sandbox's one id goes by this user and group.
fn nested_namespace((uid, gid): (u32, u32)) -> io::Result<OwnedFd> {
    let maps = [(c"/proc/self/uid_map", uid), (c"/proc/self/gid_map", gid)]
        .map(|(file, id)| (file, format!("{id} {SANDBOX_ID} 1")));
    let create = || {
        exempt::unshare(libc::CLONE_NEWUSER)?;
        for (file, line) in &maps {
            io::write(
                open(*file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?,
                line.as_bytes(),
            )?;
        }
        process::own_namespace(c"/proc/self/ns/user")
    };
    // While our memory is hidden, those files are not ours to write. No command can trace us meanwhile,
    // because each is in a user namespace beneath ours.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    let created = process::open_in_a_child(0, create)
        .and_then(|(opened, helper)| process::reap(helper).and(opened));
    set_dumpable_behavior(DumpableBehavior::NotDumpable).and(created)
}
