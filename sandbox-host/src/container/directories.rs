//! What of the host's goes where.

use std::path::{Path, PathBuf};

use cofferdam_core::backend::Spec;
use cofferdam_core::{Access, Error, Result, WorkspaceSource};
use cofferdam_wire::OsBytes;
use cofferdam_wire::contained::Contained;

use super::{HOME, contained};
use crate::{HostWorkspace, LINKED_GIT, Launch, Load, Supply, homes};

/// Refuses a workspace or a volume where the sandbox has something of its own.
pub fn check_paths(spec: &Spec) -> Result<()> {
    let check = |what, path: &Path, own: &[&str]| {
        let mut taken =
            own.iter().chain(&[LINKED_GIT, "/dev", "/proc", "/sys", "/etc"]).map(Path::new);
        match taken.find(|other| other.starts_with(path) || path.starts_with(other)) {
            Some(other) => Err(Error::invalid(
                what,
                format!("{} would overlap {}", path.display(), other.display()),
            )),
            None => Ok(()),
        }
    };
    check("workspace path", spec.workspace().path(), &["/tmp", HOME])?;
    spec.volumes().iter().try_for_each(|volume| check("volume path", &volume.path, &["/tmp", HOME]))
}

/// Where the writable volumes appear.
pub fn written_volumes(spec: &Spec) -> impl Iterator<Item = &Path> {
    spec.volumes()
        .iter()
        .filter(|volume| volume.access == Access::Write)
        .map(|volume| volume.path.as_path())
}

/// The read-only volumes, and the workspace if that is read-only.
pub fn read_only(spec: &Spec, origin: Option<&HostWorkspace>) -> Vec<Load> {
    let volumes = spec.volumes().iter().filter(|volume| volume.access != Access::Write);
    let mut loads =
        Vec::from_iter(volumes.map(|volume| Load::whole(&volume.directory, &volume.path)));
    let origin =
        origin.filter(|_| matches!(spec.workspace().source(), WorkspaceSource::ReadOnly(_)));
    let trees = [
        (origin, spec.workspace().path()),
        (origin.and_then(HostWorkspace::linked_git), LINKED_GIT.as_ref()),
    ];
    for (origin, path) in trees {
        loads.extend(origin.map(|origin| Load {
            edits: origin.edits().clone(),
            ..Load::whole(origin.root(), path)
        }));
    }
    loads
}

/// Checks a host path that the caller wants shown.
pub fn readable(spec: &Spec, named: &Path, origin: Option<&HostWorkspace>) -> Result<Load> {
    let failed = |error| Error::io("show", named, error);
    let (source, target) =
        (named.canonicalize().map_err(failed)?, std::path::absolute(named).map_err(failed)?);
    let target = if target.components().any(|part| part.as_os_str() == "..") {
        source.clone()
    } else {
        target
    };
    let volumes = spec.volumes().iter().map(|volume| volume.path.as_path());
    let mut shown = volumes.chain([spec.workspace().path()]);
    let cause = match () {
        () if ["/dev", "/proc", "/sys", "/run", "/var/run"]
            .iter()
            .any(|own| source.starts_with(own) || Path::new(own).starts_with(&source)) =>
        {
            "would give the sandbox the host's root, its kernel or the engine"
        }
        () if homes().iter().any(|home| home.starts_with(&source)) => {
            "is or holds your home directory"
        }
        () if !source.is_dir() && !source.is_file() => "is neither a file nor a directory",
        () if origin.is_some_and(|origin| origin.root().starts_with(&source)) => {
            "holds the workspace, with the secrets that it hides"
        }
        () if ["/tmp", HOME, LINKED_GIT].iter().any(|own| Path::new(own).starts_with(&target))
            || shown.any(|own| own.starts_with(&target) || target.starts_with(own)) =>
        {
            "would overlap a directory of the sandbox's own"
        }
        () => return Ok(Load::whole(&source, &target)),
    };
    Err(Error::invalid("readable path", format!("{} {cause}", named.display())))
}

/// The directories of a sandbox that cannot mount anything of the host's.
#[derive(Debug)]
pub struct Remote {
    /// Empty and writable at the start.
    pub writable: Vec<PathBuf>,
    /// To be copied in, and then made read-only.
    pub read_only: Vec<Load>,
}

impl Remote {
    /// Plans them, and prepares the launch to fill the writable ones.
    pub fn plan(spec: &Spec, launch: &mut Launch) -> Result<Self> {
        let (origin, mut writable) =
            (launch.origin.as_deref(), vec![PathBuf::from("/tmp"), HOME.into()]);
        let mut read_only = read_only(spec, origin);
        for named in spec.readable() {
            let load = readable(spec, named, origin)?;
            if read_only.iter().all(|other| !load.target.starts_with(&other.target)) {
                read_only.retain(|other| !other.target.starts_with(&load.target));
                read_only.push(load);
            }
        }
        launch.supply = match spec.workspace().source() {
            WorkspaceSource::ReadOnly(_) => Supply::Shown,
            WorkspaceSource::ReadWrite(_) => Supply::Mirrored,
            _ => Supply::Copied,
        };
        if launch.supply != Supply::Shown {
            writable.push(spec.workspace().path().into());
            writable.extend(origin.and_then(HostWorkspace::linked_git).map(|_| LINKED_GIT.into()));
        }
        let scratch = writable.iter().map(OsBytes::new).collect();
        launch.contained =
            Some(Contained { scratch, ..contained(spec, spec.gate().is_watching()) });
        writable.extend(written_volumes(spec).map(Into::into));
        Ok(Self { writable, read_only })
    }

    /// The room that all of it may need. It blocks.
    pub fn size(&self, spec: &Spec) -> u64 {
        let volumes = spec.volumes().iter().filter(|volume| volume.access == Access::Write);
        // One that has overshot its limit must still fit.
        let volumes =
            volumes.map(|volume| volume.size_limit.as_u64().max(size_of_tree(&volume.directory)));
        let loads = self.read_only.iter().map(|load| size_of_tree(&load.source));
        spec.limits().disk().as_u64() + volumes.chain(loads).sum::<u64>()
    }
}

/// Counts each entry in whole blocks, and as at least two. It blocks.
pub fn size_of_tree(root: &Path) -> u64 {
    let (mut pending, mut total) = (vec![root.to_owned()], 0);
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        total += metadata.len().next_multiple_of(4096).max(8192);
        if metadata.is_dir() {
            pending
                .extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
    total
}
