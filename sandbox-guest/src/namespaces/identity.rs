//! Who the sandbox is, inside and on the host, and which privileges it keeps.

use std::os::fd::OwnedFd;

use cofferdam_wire::Fault;
use cofferdam_wire::namespaces::{SANDBOX_ID, ShellPlan};
use cofferdam_wire::root::{IdRange, Ids};
use rustix::fs::{Gid, Mode, OFlags, Uid, open};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::{Context, Result, failure, with_fault};
use crate::sys;
use crate::users::{Users, WATCHING_RIGHTS};

/// Supervisor: root's supplementary groups must not follow it inside.
pub(super) fn prepare(shell: &ShellPlan) -> Result<()> {
    match shell.host_id {
        Some(_) => thread::set_thread_groups(&[]).cannot("drop root's groups"),
        None => Ok(()),
    }
}

/// Supervisor: ties the users and groups inside to those on the host.
pub(super) fn map(shell: &ShellPlan, pid: i32) -> Result<()> {
    if let Some(Ids::Range(range)) = &shell.root {
        return map_range(range, pid);
    }
    let own = || (process::geteuid().as_raw(), process::getegid().as_raw());
    let host = shell.host_id.map_or_else(own, |id| (id, id));
    write_proc(pid, "setgroups", "deny")
        .and_then(|()| write_maps(pid, (SANDBOX_ID, SANDBOX_ID), host))
        .map_err(with_fault(Fault::Namespaces))
}

/// Gives the new user namespace of a child a whole range of ids.
pub(crate) fn map_range(range: &IdRange, pid: i32) -> Result<()> {
    let users = range.extents(range.first_uid, process::geteuid().as_raw());
    let groups = range.extents(range.first_gid, process::getegid().as_raw());
    for (position, (file, extents)) in
        [("uid_map", users), ("gid_map", groups)].into_iter().enumerate()
    {
        let numbers: Vec<String> = extents.concat().iter().map(u32::to_string).collect();
        let Some(mappers) = &range.mappers else {
            write_proc(pid, file, &numbers.join(" "))?;
            continue;
        };
        let mapper = mappers[position].as_path();
        let mut command = std::process::Command::new(mapper);
        let output = command.arg(pid.to_string()).args(numbers).output();
        let output = output.cannot(format_args!("run {}", mapper.display()))?;
        if !output.status.success() {
            return Err(failure(Fault::Other, String::from_utf8_lossy(&output.stderr).trim()));
        }
    }
    Ok(())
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
    become_user_and_group(id, id)
}

pub(crate) fn become_user_and_group(uid: u32, gid: u32) -> Result<()> {
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    thread::set_thread_res_gid(gid, gid, gid)
        .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
        .cannot("become the sandbox's user")
}

/// No program that this process or its descendants run can gain any capability but these.
pub(crate) fn limit_bounding_set(kept: CapabilitySet) -> rustix::io::Result<()> {
    let all = (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !kept.contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    Ok(())
}

/// Ordinary commands get no capability. The guest keeps two, which reach only the sandbox's own files
/// and processes, so that a command cannot hide either from the limits. A gateway needs low ports too,
/// and root inside needs more.
pub(crate) fn drop_privileges(needs_low_ports: bool, users: Option<&Users>) -> Result<()> {
    let mut effective = match users {
        Some(Users::RealIds) => WATCHING_RIGHTS,
        _ => CapabilitySet::DAC_READ_SEARCH | CapabilitySet::SYS_PTRACE,
    };
    effective.set(CapabilitySet::NET_BIND_SERVICE, needs_low_ports);
    let permitted = effective | users.map_or(CapabilitySet::empty(), Users::reserved_rights);
    let sets = CapabilitySets { effective, permitted, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).cannot("drop capabilities")?;
    thread::set_no_new_privs(true).cannot("set no_new_privs")?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot("hide the guest's memory")
}
