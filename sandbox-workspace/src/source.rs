//! Finds and scans the host directory that a sandbox's workspace comes from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::backend::Spec;
use cofferdam_core::{Error, Result, WorkspaceSource};
use cofferdam_leftovers::{OwnedDirectory, temporary_directory};

use crate::blocking::run_blocking;
use crate::{HostWorkspace, WorkStore, clone_beneath};

/// The host's side of a workspace.
#[derive(Debug)]
pub struct WorkspaceFiles {
    /// The scanned directory, unless the workspace starts empty.
    pub scanned: Option<Arc<HostWorkspace>>,
    /// For a git URL, the clone that was scanned.
    pub clone: Option<OwnedDirectory>,
}

impl WorkspaceFiles {
    /// Clones the workspace if it is a git URL, and scans it.
    pub async fn open(spec: &Spec) -> Result<Self> {
        let clone = clone_beneath(spec, || Ok(temporary_directory())).await?;
        let clone_path = clone.as_ref().map(OwnedDirectory::path);
        let Some(directory) = host_directory(spec, clone_path)?.map(PathBuf::from) else {
            return Ok(Self { scanned: None, clone });
        };
        let spec = spec.clone();
        let scanned = run_blocking(move || {
            let store = work_store(&spec)?;
            HostWorkspace::open_with_store(&directory, spec.workspace(), store.as_deref())
        });
        Ok(Self { scanned: Some(Arc::new(scanned.await?)), clone })
    }
}

/// The host directory behind the workspace, if it has one. For a git URL, that is `clone`.
pub fn host_directory<'a>(spec: &'a Spec, clone: Option<&'a Path>) -> Result<Option<&'a Path>> {
    match spec.workspace().source() {
        WorkspaceSource::Empty => Ok(None),
        WorkspaceSource::Git(_) => Ok(clone),
        WorkspaceSource::CopyOnWrite(path)
        | WorkspaceSource::ReadOnly(path)
        | WorkspaceSource::ReadWrite(path) => Ok(Some(path)),
        _ => Err(Error::invalid("workspace", "the backend does not know this kind")),
    }
}

/// Opens the store that the caller asked for, and returns its path with links resolved. This call blocks.
///
/// A sandbox has its user's own id, so file modes would not keep it out of a store that it can see.
pub fn work_store(spec: &Spec) -> Result<Option<PathBuf>> {
    let Some(named) = spec.work_store() else { return Ok(None) };
    let store = WorkStore::open(named)?.path().to_owned();
    let mut shown: Vec<(&'static str, &Path)> = Vec::new();
    if let WorkspaceSource::CopyOnWrite(path)
    | WorkspaceSource::ReadOnly(path)
    | WorkspaceSource::ReadWrite(path) = spec.workspace().source()
    {
        shown.push(("workspace", path));
    }
    shown.extend(spec.readable().iter().map(|path| ("readable path", path.as_path())));
    shown.extend(spec.volumes().iter().map(|volume| ("volume", volume.directory.as_path())));
    let homes = crate::homes();
    for (what, named) in shown {
        // A path that does not exist, or that holds the home directory, is refused with a better reason.
        let Ok(path) = named.canonicalize() else { continue };
        let holds_home = homes.iter().any(|home| home.starts_with(&path)) && what != "volume";
        let is_private_part = ["work", "journals", "sandboxes", "cache"]
            .iter()
            .any(|part| path.starts_with(store.join(part)));
        if !holds_home && (store.starts_with(&path) || is_private_part) {
            let reason = format!(
                "{} would show the sandbox the saved work in {}; keep the two apart",
                named.display(),
                store.display()
            );
            return Err(Error::invalid(what, reason));
        }
    }
    Ok(Some(store))
}
