//! What a workspace needs to know about git, and the way home for commits.

pub(crate) mod branch;
mod catch_up;
pub(crate) mod change;
pub(crate) mod clone;
mod command;
pub(crate) mod commit;
pub(crate) mod config;
pub(crate) mod control;
pub(crate) mod enclosing;
pub(crate) mod export;
mod history;
pub(crate) mod hooks;
pub(crate) mod import;
pub(crate) mod index;
pub(crate) mod link;
pub(crate) mod quarantine;
pub(crate) mod remotes;
pub(crate) mod repository;
pub(crate) mod settings;
mod spool;
mod staged;
pub(crate) mod standing;
mod target;
pub(crate) mod view;

pub use command::host_git;
pub(crate) use command::{Git, is_installed};
pub(crate) use history::paths_between;

// The modes that git has for a link and for the two kinds of file.
pub(crate) const SYMLINK: u32 = 0o120_000;
pub(crate) const REGULAR: u32 = 0o100_644;
pub(crate) const EXECUTABLE: u32 = 0o100_755;

/// These are set if one of git's hooks has started us, and would name another repository.
const REPOSITORY_VARIABLES: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"];
