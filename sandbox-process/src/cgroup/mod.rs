//! Finds control groups beneath our own to put a sandbox in.

mod dbus;
mod systemd;
mod v1;
mod v2;

use std::fs;
use std::path::{Path, PathBuf};

use cofferdam_core::Limits;
use cofferdam_host::wire::namespaces::Cgroup;

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
const PERIOD_MICROS: f64 = 100_000.0;

#[derive(Default)]
pub(crate) struct Cgroups {
    pub(crate) groups: Vec<Cgroup>,
    /// Each controller that is in use, and where.
    controllers: Vec<(&'static str, &'static str)>,
    /// Why the others are not.
    pub(crate) lack: String,
}

impl Cgroups {
    pub(crate) fn none(reason: impl Into<String>) -> Self {
        Self { lack: reason.into(), ..Self::default() }
    }

    pub(crate) fn limits(&self, controller: &str) -> bool {
        self.mechanism(controller).is_some()
    }

    pub(crate) fn mechanism(&self, controller: &str) -> Option<String> {
        let (_, place) = self.controllers.iter().find(|(used, _)| *used == controller)?;
        Some(format!("{controller} controller of {place}"))
    }
}

pub(crate) fn plan(name: &str, limits: &Limits, supervisor: u32) -> Cgroups {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    if CONTROLLERS.iter().any(|controller| membership(&memberships, controller).is_some()) {
        v1::plan(&memberships, name, limits)
    } else {
        v2::plan(name, limits, supervisor).unwrap_or_else(Cgroups::none)
    }
}

/// The hierarchy that has this controller, or version 2 for an empty name, and our path in it.
fn membership<'a>(memberships: &'a str, controller: &str) -> Option<(&'a str, &'a str)> {
    let mut lines = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    lines.find(|(controllers, _)| controllers.split(',').any(|listed| listed == controller))
}

/// Our group's directory, if it is where distributions mount it.
fn directory(memberships: &str, controller: &str) -> Option<PathBuf> {
    let (hierarchy, path) = membership(memberships, controller)?;
    let directory = PathBuf::from_iter(
        Path::new("/sys/fs/cgroup").join(hierarchy).join(path.trim_start_matches('/')).iter(),
    );
    (!path.contains("/..")).then_some(directory)
}

fn is_writable(path: &Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Swap would let a sandbox exceed its memory limit, unless the kernel accounts for it.
fn has_swap() -> bool {
    fs::read_to_string("/proc/swaps").is_ok_and(|swaps| swaps.lines().count() > 1)
}
