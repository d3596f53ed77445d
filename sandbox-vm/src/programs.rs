//! Finds the host's programs.

use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Result};

/// An ordinary user's `PATH` may lack the last two.
pub(crate) fn find(name: &Path, fix: &str) -> Result<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    let places = std::env::split_paths(&search)
        .filter(|place| place.is_absolute())
        .chain(["/usr/sbin".into(), "/sbin".into()]);
    let mut candidates = if name.components().count() > 1 {
        vec![name.into()]
    } else {
        places.map(|place| place.join(name)).collect::<Vec<_>>()
    }
    .into_iter();
    let found = candidates
        .find(|path: &PathBuf| path.is_file())
        .and_then(|path| std::path::absolute(path).ok());
    found.ok_or_else(|| Error::Unavailable {
        reason: format!("cannot find {}", name.display()),
        fix: fix.into(),
    })
}
