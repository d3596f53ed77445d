//! Where the user has cofferdam's own files. Each is absent for a user with no home.

use std::path::PathBuf;

use etcetera::base_strategy::{BaseStrategy, Xdg};

const OURS: &str = "cofferdam";

/// What can be removed whenever no sandbox runs.
pub fn cache() -> Option<PathBuf> {
    Some(Xdg::new().ok()?.cache_dir().join(OURS))
}

/// The user's configuration and profiles.
pub fn configuration() -> Option<PathBuf> {
    Some(all_configuration()?.join(OURS))
}

/// The directory that holds the user's configuration of each program.
pub fn all_configuration() -> Option<PathBuf> {
    Some(Xdg::new().ok()?.config_dir())
}

/// The user's own store.
pub fn store() -> Option<PathBuf> {
    Some(Xdg::new().ok()?.state_dir()?.join(OURS))
}
