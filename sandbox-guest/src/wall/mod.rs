//! Builds the wall that the host has planned.
//!
//! The keeper and its child work side by side, because each has slow steps that the other need not
//! wait for: the keeper prepares what needs the caller's rights, and the child does the rest.

mod cgroup;
mod enter;
mod handover;
mod host_tree;
pub(crate) mod identity;
mod keeper;
mod landlock;
mod mounts;
mod network;
mod scratch;

pub(crate) use keeper::keep;
