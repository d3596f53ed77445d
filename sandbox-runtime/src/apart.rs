//! Keeps a sandbox apart from the files that govern it.

use std::path::Path;

use crate::backend::Spec;
use crate::{Access, Error, Result, WorkspaceSource};

/// Whether whoever writes a directory decides what a path leads to. That is so if the path ends in the
/// directory, or if any name on its way is looked up there. The path need not exist yet.
pub fn passes_through(path: &Path, directory: &Path) -> bool {
    let (Ok(path), Ok(directory)) = (std::path::absolute(path), directory.canonicalize()) else {
        return false;
    };
    let is_inside =
        |place: &Path| place.canonicalize().is_ok_and(|real| real.starts_with(&directory));
    let named = path.ancestors().filter(|above| above.file_name().is_some());
    is_inside(&path) || named.filter_map(Path::parent).any(is_inside)
}

/// Refuses a sandbox that could rewrite its own rules, its log, or what later sandboxes are made of.
pub(crate) fn check(spec: &Spec) -> Result<()> {
    let volumes = spec.volumes().iter().filter(|volume| volume.access == Access::Write);
    let mut writable: Vec<&Path> = volumes.map(|volume| &*volume.directory).collect();
    // A workspace that holds the home is refused later, for a reason that says more.
    let holds_home = |directory: &Path| {
        std::env::home_dir()
            .is_some_and(|home| directory.canonicalize().is_ok_and(|real| home.starts_with(real)))
    };
    if let WorkspaceSource::ReadWrite(directory) = spec.workspace().source()
        && !holds_home(directory)
    {
        writable.push(directory);
    }
    if writable.is_empty() {
        return Ok(());
    }
    let mut guarded = spec.gate().files();
    guarded.extend(spec.cache().map(|cache| ("cache", cache.to_owned())));
    for (what, file) in guarded {
        if let Some(directory) = writable.iter().find(|it| passes_through(&file, it)) {
            let reason = format!(
                "the sandbox could write {}; keep it outside {}",
                file.display(),
                directory.display()
            );
            return Err(Error::invalid(what, reason));
        }
    }
    Ok(())
}
