//! Which host directories are mounted, and which are never.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cofferdam_core::backend::Spec;
use cofferdam_core::{Error, Result};
use cofferdam_host::container::readable;
use cofferdam_host::leftovers::temporary_directory;
use cofferdam_host::wire::wall::Node;
use cofferdam_host::{Covers, HostWorkspace, Load, leftovers};
use tempfile::TempDir;

use crate::container::Mount;
use crate::engine::{Address, Engine};

/// Through these, a mount would reach the engine or the kernel.
const NEVER: [&str; 5] = ["/dev", "/proc", "/sys", "/run", "/var/run"];

fn reaches_the_engine(engine: &Engine, path: &Path) -> bool {
    let socket = if let Address::Socket(socket) = &engine.address {
        socket.canonicalize().ok()
    } else {
        None
    };
    let own = NEVER
        .into_iter()
        .chain(engine.info.docker_root_dir.as_deref())
        .map(PathBuf::from)
        .chain(socket);
    own.into_iter().any(|own| own.starts_with(path) || path.starts_with(own))
}

/// Why a read-write workspace cannot be mounted.
pub(crate) fn obstacle(engine: &Engine, origin: &HostWorkspace) -> Option<&'static str> {
    let survey = origin.survey();
    Some(match () {
        () if !engine.shares_our_files() => "the engine is on another machine",
        () if engine.has("rootless") || engine.has("userns") => "the engine maps user ids",
        () if engine.has("selinux") => "SELinux would need it relabelled",
        () if survey.owner.0 == 0 => "it belongs to root, and the sandbox is never root",
        () if survey.mount_point.is_some() => "it has a mount inside",
        () if reaches_the_engine(engine, origin.root()) => "it is near the engine's own files",
        () => return None,
    })
}

/// The mounts of a read-write workspace, and what git must ignore in it.
///
/// The directory holds what is mounted over secrets. It is needed only until the container runs.
pub(crate) fn mount_directly(
    spec: &Spec,
    origin: &HostWorkspace,
    mounts: &mut Vec<(PathBuf, Mount)>,
) -> Result<(TempDir, Vec<u8>)> {
    let (parent, covers, workspace) =
        (temporary_directory(), Covers::of(origin, true), spec.workspace().path());
    let failed = |error| Error::io("prepare the workspace in", &parent, error);
    let name = format!("{}-covers", leftovers::name(spec.identity().sandbox()));
    let directory = tempfile::Builder::new()
        .prefix(&name)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(&parent)
        .map_err(failed)?;
    mounts
        .push((workspace.into(), Mount::Bind { source: origin.root().into(), is_writable: true }));
    for (number, (relative, node)) in covers.nodes.into_iter().enumerate() {
        let (real, stand_in) =
            (origin.root().join(&relative), directory.path().join(number.to_string()));
        let made = match &node {
            Node::Pin { read_only } => {
                mounts.push((
                    workspace.join(relative),
                    Mount::Bind { source: real, is_writable: !read_only },
                ));
                continue;
            }
            Node::Cover(content) => fs::write(&stand_in, content).map(|()| 0o444),
            _ if real.is_dir() => fs::create_dir(&stand_in).map(|()| 0),
            _ => fs::write(&stand_in, "").map(|()| 0),
        };
        made.and_then(|mode| fs::set_permissions(&stand_in, Permissions::from_mode(mode)))
            .map_err(failed)?;
        mounts
            .push((workspace.join(relative), Mount::Bind { source: stand_in, is_writable: false }));
    }
    Ok((directory, covers.git_ignore))
}

pub(crate) fn show_readable(
    engine: &Engine,
    spec: &Spec,
    named: &Path,
    origin: Option<&HostWorkspace>,
) -> Result<(PathBuf, Mount)> {
    let Load { source, target, .. } = readable(spec, named, origin)?;
    let cause = match () {
        () if reaches_the_engine(engine, &source) => "would give the sandbox the engine",
        () if !engine.shares_our_files() => "is not on the engine's machine; use copy_in",
        () => return Ok((target, Mount::Bind { source, is_writable: false })),
    };
    Err(Error::invalid("readable path", format!("{} {cause}", named.display())))
}
