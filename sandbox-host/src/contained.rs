//! What backends share whose guest starts inside isolation that it did not build, such as a container
//! or a virtual machine.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use cofferdam_image::etc::HOME;
use cofferdam_runtime::backend::{Mount, Spec};
use cofferdam_runtime::{Access, Error, Result};
use cofferdam_wire::contained::Contained;
use cofferdam_wire::{Fault, OsBytes};
use cofferdam_workspace::LINKED_GIT;
use cofferdam_workspace::placement::{Placement, Purpose, overlaps};
use parking_lot::Mutex;

use crate::{Launch, LaunchError, Role, names_addresses};

/// The writable directories that every sandbox has, whatever the caller asks for.
const OWN_DIRECTORIES: [&str; 2] = ["/tmp", HOME];
const SYSTEM_DIRECTORIES: [&str; 5] = [LINKED_GIT, "/dev", "/proc", "/sys", "/etc"];

/// `PATH`, for an image that sets none.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const LONGEST_STDERR: usize = 500;

/// Gives the workspace its path on the host if that is free, and checks all paths.
pub fn settle_paths(spec: &Spec) -> Result<Spec> {
    // Only root can enter `/root`, and engines and clusters take paths as text.
    let is_free = |path: &Path| {
        check_path("", path).is_ok()
            && !path.starts_with("/root")
            && path.to_str().is_some_and(|text| !text.contains(':'))
    };
    let spec = spec.at_host_path(is_free);
    check_paths(&spec)?;
    Ok(spec)
}

/// Refuses a workspace or a volume where the sandbox has something of its own.
pub fn check_paths(spec: &Spec) -> Result<()> {
    check_path("workspace path", spec.workspace().path())?;
    check_volume_paths(spec)
}

/// Refuses a volume where the sandbox has something of its own.
pub fn check_volume_paths(spec: &Spec) -> Result<()> {
    for volume in spec.volumes().iter().filter(|volume| !is_home(volume)) {
        check_path("volume path", &volume.path)?;
    }
    Ok(())
}

/// A writable volume can take the place of the home directory.
fn is_home(volume: &Mount) -> bool {
    volume.path == Path::new(HOME) && volume.access == Access::Write
}

fn check_path(what: &'static str, path: &Path) -> Result<()> {
    for taken in OWN_DIRECTORIES.into_iter().chain(SYSTEM_DIRECTORIES) {
        if overlaps(path, taken.as_ref()) {
            return Err(Error::invalid(what, format!("{} would overlap {taken}", path.display())));
        }
    }
    Ok(())
}

/// The directories that the backend must provide empty and writable.
pub fn empty_directories(placement: &Placement) -> Vec<&Path> {
    let planned = placement.iter().filter(|placed| placed.method.starts_empty());
    let planned = planned.map(|placed| placed.target.as_path());
    let own = OWN_DIRECTORIES.into_iter().map(Path::new);
    own.filter(|own| placement.iter().all(|placed| placed.target != *own)).chain(planned).collect()
}

/// What the guest of the caller's sandbox is told.
pub fn sandbox_plan(spec: &Spec, placement: &Placement) -> Contained {
    // A volume has a limit of its own, so it does not count towards the sandbox's disk limit.
    let is_volume = |path: &Path| {
        placement.iter().any(|placed| placed.purpose == Purpose::Volume && placed.target == path)
    };
    let scratch = empty_directories(placement).into_iter().filter(|path| !is_volume(path));
    Contained {
        scratch: scratch.map(OsBytes::new).collect(),
        watch_execs: spec.watches_programs(),
        follow_shells: spec.has_steps(),
        ..helper_plan(spec)
    }
}

/// What a guest is told that runs none of the agent's commands.
pub fn helper_plan(spec: &Spec) -> Contained {
    Contained {
        cpus: (spec.limits().cpus().ceil() as u32, spec.identity().sandbox().as_u64()),
        threads: spec.limits().threads(),
        watch_connects: names_addresses(spec),
        ..Contained::default()
    }
}

/// A guest that only receives the placement's read-only copies, beneath `staging`.
pub fn loader(placement: &Placement, staging: &str, plan: Contained) -> Launch {
    let launch = Launch { role: Role::Loader, placement: placement.clone(), ..Launch::default() };
    Launch { staging: Some(staging.into()), contained: Some(plan), ..launch }
}

/// Adds those of the image's variables that are not set yet.
pub(crate) fn inherit_env(
    env: &mut BTreeMap<OsString, OsString>,
    of_image: impl Iterator<Item = (OsString, OsString)>,
) {
    // An image points these two to its root, where nothing can be written.
    let usable = of_image.filter(|(name, _)| name != "CARGO_HOME" && name != "GOPATH");
    let defaults = [("PATH".into(), USUAL_PATH.into()), ("LANG".into(), "C.UTF-8".into())];
    for (name, value) in usable.chain(defaults) {
        env.entry(name).or_insert(value);
    }
}

/// The start of what a guest, its runtime or its kernel has written to standard error.
#[derive(Debug, Clone, Default)]
pub struct StderrHead(Arc<Mutex<String>>);

impl StderrHead {
    /// Keeps as many of the bytes as there is room for.
    pub fn add(&self, bytes: &[u8]) {
        let mut text = self.0.lock();
        let room = LONGEST_STDERR.saturating_sub(text.len());
        text.push_str(&String::from_utf8_lossy(&bytes[..bytes.len().min(room)]));
    }

    /// The text so far, on one line.
    pub fn text(&self) -> String {
        let text = self.0.lock();
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

/// Names the fix for a guest that cannot work in its container.
pub fn explain(error: LaunchError) -> Error {
    match error {
        LaunchError::Other(error) => error,
        LaunchError::Isolation(failure) if failure.fault == Fault::Watching => Error::Unavailable {
            reason: format!("this runtime cannot let the guest decide on programs ({})", failure.message),
            fix: "use one with seccomp user notification, such as runc, or neither a policy nor an audit log".into(),
        },
        LaunchError::Isolation(failure) => Error::Unavailable {
            reason: format!("the guest cannot work in this container: {}", failure.message),
            fix: "check the runtime, and any custom seccomp or AppArmor profile".into(),
        },
    }
}
