//! Where the command line keeps saved work, and how it names a piece of it.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use cofferdam::storage::WorkStore;
use cofferdam::{Error, Result};

/// The label under which saved work has the command that did it.
pub(crate) const COMMAND_LABEL: &str = "command";

/// The label under which the work of a named sandbox has that name.
pub(crate) const SANDBOX_LABEL: &str = "sandbox";

/// This much of an id is enough to tell it from thousands of others.
const SHORT_ID: usize = 8;

/// `$XDG_STATE_HOME/cofferdam`, unless there is no home directory.
pub(crate) fn state_directory() -> Option<PathBuf> {
    let named =
        std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|state| state.is_absolute());
    let state = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    Some(state.join("cofferdam"))
}

/// A user with no home that can be written, as in many containers, has a store in `/var/tmp` or `/tmp`.
pub(crate) fn open_store() -> Result<WorkStore> {
    let usual = state_directory()
        .ok_or_else(|| Error::invalid("usage", "there is no home directory to save work in"));
    let usual = usual.and_then(WorkStore::open);
    if usual.is_ok() {
        return usual;
    }
    let uid = rustix::process::geteuid().as_raw();
    for parent in ["/var/tmp", "/tmp"] {
        let directory = PathBuf::from(format!("{parent}/cofferdam.state.{uid}"));
        // The directory exists already from the second time on. Either way, what is there is
        // checked next.
        DirBuilder::new().mode(0o700).create(&directory).ok();
        let found = directory.symlink_metadata();
        if found
            .is_ok_and(|found| found.is_dir() && found.uid() == uid && found.mode() & 0o077 == 0)
        {
            return WorkStore::open(directory);
        }
    }
    usual
}

pub(crate) fn short_id(id: &str) -> &str {
    id.get(..SHORT_ID).unwrap_or(id)
}

/// The command that applies a piece of work, for a message.
pub(crate) fn apply_command(id: &str, has_directory: bool) -> String {
    format!("cofferdam apply {}{}", short_id(id), if has_directory { "" } else { " --to DIR" })
}
