//! Who the sandbox is, inside and on the host, and which privileges it keeps.

use std::os::fd::OwnedFd;

use cofferdam_wire::Fault;
use cofferdam_wire::namespaces::{NamespacePlan, SANDBOX_ID};
use rustix::fs::{Gid, Mode, OFlags, Uid, open};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::{Context, Result, with_fault};
use crate::sys;

/// Supervisor: root's supplementary groups must not follow it inside.
pub(super) fn prepare(plan: &NamespacePlan) -> Result<()> {
    match plan.host_id {
        Some(_) => thread::set_thread_groups(&[]).cannot("drop root's groups"),
        None => Ok(()),
    }
}

/// Supervisor: ties the one user and group inside to those on the host.
pub(super) fn map(plan: &NamespacePlan, pid: i32) -> Result<()> {
    let own = || (process::geteuid().as_raw(), process::getegid().as_raw());
    let host = plan.host_id.map_or_else(own, |id| (id, id));
    write_proc(pid, "setgroups", "deny")
        .and_then(|()| write_maps(pid, (SANDBOX_ID, SANDBOX_ID), host))
        .map_err(with_fault(Fault::Namespaces))
}

/// Supervisor: a mapping for mounts, under which `owner`'s files belong to `host_id`.
pub(super) fn owner_map(owner: (u32, u32), host_id: u32) -> Result<OwnedFd> {
    let (namespace, member) = sys::process::empty_user_namespace().cannot("map file owners")?;
    let written = write_maps(member, owner, (host_id, host_id));
    sys::process::reap(member).bare()?;
    written.map(|()| namespace)
}

fn write_maps(pid: i32, inside: (u32, u32), outside: (u32, u32)) -> Result<()> {
    write_proc(pid, "uid_map", &format!("{} {} 1", inside.0, outside.0))?;
    write_proc(pid, "gid_map", &format!("{} {} 1", inside.1, outside.1))
}

fn write_proc(pid: i32, file: &str, value: &str) -> Result<()> {
    open(format!("/proc/{pid}/{file}"), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
        .and_then(|opened| rustix::io::write(opened, value.as_bytes()))
        .map(drop)
        .cannot(format_args!("write {file} of a user namespace"))
}

/// Child: becomes the sandbox's user. Capabilities in the namespace stay until [`drop_privileges`].
pub(super) fn assume() -> Result<()> {
    become_user(SANDBOX_ID).map_err(with_fault(Fault::Namespaces))
}

pub(crate) fn become_user(id: u32) -> Result<()> {
    let uid = Uid::from_raw(id);
    let gid = Gid::from_raw(id);
    thread::set_thread_res_gid(gid, gid, gid)
        .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
        .cannot("become the sandbox's user")
}

/// Child: no program that it or its descendants run can gain a capability.
pub(crate) fn empty_bounding_set() -> Result<()> {
    for bit in 0..64 {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        {
            Err(Errno::INVAL) => break,
            other => other.cannot("empty the capability bounding set")?,
        }
    }
    Ok(())
}

/// Child: commands get no capability. The guest keeps two, which reach only the sandbox's own files
/// and processes, so that a command cannot hide either from the limits. A gateway needs low ports too.
pub(super) fn drop_privileges(has_gateway: bool) -> Result<()> {
    let mut kept = CapabilitySet::DAC_READ_SEARCH | CapabilitySet::SYS_PTRACE;
    kept.set(CapabilitySet::NET_BIND_SERVICE, has_gateway);
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).cannot("drop capabilities")?;
    thread::set_no_new_privs(true).cannot("set no_new_privs")?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot("hide the guest's memory")
}
