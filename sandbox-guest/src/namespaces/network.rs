//! The network namespace. It is the slowest to make, so the supervisor makes it while the child mounts.

use std::os::fd::{AsFd, OwnedFd};

use cofferdam_wire::Fault;
use cofferdam_wire::namespaces::{NamespacePlan, ShellPlan};
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::error::{Context, Result, with_fault};
use crate::sys::{net, process};

/// Supervisor: one with only loopback, which belongs to the sandbox's user namespace.
pub(super) fn create(shell: &ShellPlan, users: &OwnedFd) -> Result<OwnedFd> {
    let create = || {
        move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
        process::unshare(libc::CLONE_NEWNET)?;
        net::raise_loopback()?;
        if shell.root.is_some() {
            // Root has no capability over the network, and its servers want their usual ports.
            // Where the host's settings are read-only, they must do with higher ones.
            std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").ok();
        }
        process::own_namespace(c"/proc/self/ns/net")
    };
    process::open_in_a_child(0, create)
        .and_then(|(opened, helper)| process::reap(helper).and(opened))
        .cannot("create a network namespace")
        .map_err(with_fault(Fault::Namespaces))
}

/// Child: leaves the host's network.
pub(super) fn join(plan: &NamespacePlan, namespace: Option<OwnedFd>) -> Result<()> {
    let enter =
        |it: OwnedFd| move_into_link_name_space(it.as_fd(), Some(LinkNameSpaceType::Network));
    namespace.ok_or(Errno::BADF).and_then(enter).cannot("enter the network namespace")?;
    if plan.has_gateway {
        let added = net::add_second_address().cannot("set up the network namespace");
        added.map_err(with_fault(Fault::Namespaces))?;
    }
    Ok(())
}
