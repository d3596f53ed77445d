//! Keeps the store of saved work out of every sandbox's sight.

use std::path::{Path, PathBuf};

use cofferdam_core::backend::Spec;
use cofferdam_core::{Error, Result, WorkspaceSource};
use cofferdam_workspace::WorkStore;

/// Opens the store that the caller asked for, and returns its path with links resolved. It blocks.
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
        let is_private_part =
            ["work", "journals"].iter().any(|part| path.starts_with(store.join(part)));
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
