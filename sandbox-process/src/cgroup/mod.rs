//! Finds control groups beneath our own to put a sandbox in.

mod dbus;
mod systemd;
mod v1;
mod v2;

use std::fs;
use std::path::{Path, PathBuf};

use cofferdam_host::wire::namespaces::Cgroup;
use cofferdam_runtime::Limits;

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
    fn none(reason: impl Into<String>) -> Self {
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

/// Where the groups of one sandbox go, whatever its limits will be.
pub(crate) enum Location {
    /// There can be no groups, for this reason.
    Nowhere(String),
    V1 {
        memberships: String,
        name: String,
    },
    V2(v2::Location),
}

impl Location {
    pub(crate) fn find(name: String, supervisor: u32) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        if CONTROLLERS.iter().any(|controller| membership(&memberships, controller).is_some()) {
            return Self::V1 { memberships, name };
        }
        v2::Location::find(&name, supervisor).map_or_else(Self::Nowhere, Self::V2)
    }

    /// The group that the sandbox's first process must be born in.
    pub(crate) fn unified_group(&self) -> Option<PathBuf> {
        match self {
            Self::V2(location) => Some(location.group()),
            _ => None,
        }
    }

    pub(crate) fn plan(&self, limits: &Limits) -> Cgroups {
        match self {
            Self::Nowhere(reason) => Cgroups::none(reason),
            Self::V1 { memberships, name } => v1::plan(memberships, name, limits),
            Self::V2(location) => v2::plan(location, limits),
        }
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
