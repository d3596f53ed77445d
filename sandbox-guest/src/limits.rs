//! The limits that the guest puts on itself, and so on every command.

use std::fs::File;

use rustix::io::Result;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::error::Context;

pub(crate) fn set(resource: Resource, value: u64) -> Result<()> {
    setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) })
}

/// A core dump could be piped to a collector on the host.
pub(crate) fn forbid_core_dumps() -> crate::error::Result<()> {
    set(Resource::Core, 0).cannot("forbid core dumps")
}

pub(crate) fn pin_to(processors: &[u32]) -> Result<CpuSet> {
    let mut set = CpuSet::new();
    for &processor in processors {
        set.set(processor as usize);
    }
    sched_setaffinity(None, &set).map(|()| set)
}

/// Once our memory is hidden, this file is no longer ours to open.
pub(crate) fn open_oom_score() -> Option<File> {
    File::options().read(true).write(true).open("/proc/self/oom_score_adj").ok()
}
