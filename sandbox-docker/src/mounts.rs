//! Says what an engine can mount, and turns a placement into a container's mounts.

use std::path::{Path, PathBuf};

use cofferdam_host::contained::empty_directories;
use cofferdam_runtime::Result;
use cofferdam_workspace::HostWorkspace;
use cofferdam_workspace::placement::{
    Abilities, Ability, Bind, Method, Placed, Placement, overlaps, refuse_readable,
};

use crate::container::Mount;
use crate::engine::{Address, Engine};

/// Through these, a mount would reach the engine or the kernel.
const FORBIDDEN_PATHS: [&str; 5] = ["/dev", "/proc", "/sys", "/run", "/var/run"];

pub(crate) fn abilities(
    engine: &Engine,
    workspace: Option<&HostWorkspace>,
    has_root: bool,
) -> Abilities {
    let bind_workspace = match workspace.and_then(|workspace| bind_obstacle(engine, workspace)) {
        _ if has_root => {
            Ability::Blocked("root inside never gets a writable mount of the host".into())
        }
        Some(reason) => Ability::Blocked(reason.into()),
        None => Ability::Yes,
    };
    Abilities { bind_workspace, bind_readable: true, ..Abilities::default() }
}

/// Why a read-write workspace cannot be mounted.
fn bind_obstacle(engine: &Engine, workspace: &HostWorkspace) -> Option<&'static str> {
    let survey = workspace.survey();
    if !engine.shares_our_files() {
        Some("the engine is on another machine")
    } else if engine.has("rootless") || engine.has("userns") {
        Some("the engine maps user ids")
    } else if engine.has("selinux") {
        Some("SELinux would need it relabelled")
    } else if survey.owner.0 == 0 {
        Some("it belongs to root, and the sandbox is never root")
    } else if survey.mount_point.is_some() {
        Some("it has a mount inside")
    } else if reaches_the_engine(engine, workspace.root()) {
        Some("it is near the engine's own files")
    } else {
        None
    }
}

fn reaches_the_engine(engine: &Engine, path: &Path) -> bool {
    let mut forbidden = Vec::from(FORBIDDEN_PATHS.map(PathBuf::from));
    forbidden.extend(engine.info.docker_root_dir.as_deref().map(PathBuf::from));
    if let Address::Socket(socket) = &engine.address {
        forbidden.extend(socket.canonicalize());
    }
    forbidden.iter().any(|forbidden| overlaps(forbidden, path))
}

/// The mounts of a placement, apart from its read-only copies, which come from another container.
pub(crate) fn plan(engine: &Engine, placement: &Placement) -> Result<Vec<Mount>> {
    let empty = empty_directories(placement).into_iter();
    let mut mounts: Vec<_> = empty.map(|target| Mount::Volume(target.into())).collect();
    for placed in placement.with_method(Method::Bind) {
        mounts.push(bind(placed, true));
    }
    for placed in placement.with_method(Method::ReadOnlyBind) {
        if reaches_the_engine(engine, &placed.source) {
            return Err(refuse_readable(&placed.target, "would give the sandbox the engine"));
        }
        if !engine.shares_our_files() {
            let cause = "is not on the engine's machine; use copy_in";
            return Err(refuse_readable(&placed.target, cause));
        }
        mounts.push(bind(placed, false));
    }
    Ok(mounts)
}

fn bind(placed: &Placed, is_writable: bool) -> Mount {
    Mount::Bind(Bind { source: placed.source.clone(), target: placed.target.clone(), is_writable })
}
