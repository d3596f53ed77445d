//! Checks the further host paths that a caller wants a sandbox to read.

use std::path::{Component, Path, PathBuf};

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result};

use super::Abilities;
use crate::source::shown_live;
use crate::{LINKED_GIT, homes};

/// Through these, a sandbox would reach the host's kernel.
const KERNEL_PATHS: [&str; 3] = ["/dev", "/proc", "/sys"];
/// The sockets of container engines are here, and only a backend that can mask may show a part.
const RUNTIME_PATHS: [&str; 2] = ["/run", "/var/run"];
/// Every sandbox has directories of its own at these paths.
const OWN_PATHS: [&str; 3] = ["/tmp", "/home/sandbox", LINKED_GIT];

/// Whether either path is, or lies within, the other.
pub fn overlaps(first: &Path, second: &Path) -> bool {
    first.starts_with(second) || second.starts_with(first)
}

/// The error for a readable path that is refused.
pub fn refuse_readable(named: &Path, cause: &str) -> Error {
    Error::invalid("readable path", format!("{} {cause}", named.display()))
}

/// Returns the path on the host, with links resolved, and the path inside.
pub(super) fn check(
    named: &Path,
    spec: &Spec,
    workspace: Option<&Path>,
    abilities: &Abilities,
) -> Result<(PathBuf, PathBuf)> {
    let failed = |error| Error::io("show", named, error);
    let refuse = |cause: &str| Err(refuse_readable(named, cause));
    let source = named.canonicalize().map_err(failed)?;
    let mut target = std::path::absolute(named).map_err(failed)?;
    if target.components().any(|part| part == Component::ParentDir) {
        target.clone_from(&source);
    }

    let touches = |paths: &[&str]| paths.iter().any(|path| overlaps(path.as_ref(), &source));
    if touches(&KERNEL_PATHS) || (touches(&RUNTIME_PATHS) && !abilities.mask_within_readable) {
        return refuse("would give the sandbox the host's root, its kernel or the engine");
    }
    if homes().iter().any(|home| home.starts_with(&source)) {
        return refuse("is or holds your home directory");
    }
    if !source.is_dir() && !source.is_file() {
        return refuse("is neither a file nor a directory");
    }
    let holds_workspace = workspace.is_some_and(|root| root.starts_with(&source));
    if holds_workspace && !abilities.mask_within_readable {
        return refuse("holds the workspace, with the secrets that it hides");
    }

    // The freeze has left such a directory empty, to be mounted over.
    if let Some(within) = workspace.and_then(|root| source.strip_prefix(root).ok())
        && shown_live(spec).iter().any(|live| live.0 == within)
    {
        let target = spec.workspace().path().join(within);
        return Ok((source, target));
    }
    let covered = OWN_PATHS.into_iter().map(Path::new).filter(|own| own.starts_with(&target));
    let volumes = spec.volumes().iter().map(|volume| volume.path.as_path());
    let mounted = volumes.chain([spec.workspace().path()]).filter(|own| overlaps(own, &target));
    if let Some(own) = covered.chain(mounted).next() {
        return refuse(&format!("would overlap the sandbox's own {}", own.display()));
    }
    Ok((source, target))
}
