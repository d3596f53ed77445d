//! Builds the isolation that the host has planned.
//!
//! The supervisor and its child work side by side, because each has slow steps that the other need not
//! wait for: the supervisor prepares what needs the caller's rights, and the child does the rest.

mod cgroup;
mod enter;
mod handover;
mod home;
mod host_tree;
pub(crate) mod identity;
mod image;
mod landlock;
mod mounts;
mod network;
mod scratch;
mod supervisor;

pub(crate) use supervisor::supervise;
