//! Finds the host's programs.

use std::path::{Path, PathBuf};

use cofferdam_runtime::{Error, Result};

/// An ordinary user's `PATH` may lack the last two.
pub(crate) fn find(name: &Path, fix: &str) -> Result<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    let places = std::env::split_paths(&search).chain(["/usr/sbin".into(), "/sbin".into()]);
    let mut on_path = places.filter(|place| place.is_absolute()).map(|place| place.join(name));
    let found = match name.components().count() {
        1 => on_path.find(|path| path.is_file()),
        _ => std::path::absolute(name).ok().filter(|path| path.is_file()),
    };
    found.ok_or_else(|| Error::Unavailable {
        reason: format!("cannot find {}", name.display()),
        fix: fix.into(),
    })
}
