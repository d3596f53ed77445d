//! The tools on files. They use the sandbox's API, so they need no shell and obey `[files]` rules.

mod list;
mod read;
mod search;
mod write;

use std::path::Path;

use cofferdam_core::text::printable;
use cofferdam_core::{Access, Action, Sandbox, Verdict};
pub(crate) use list::ListFiles;
pub(crate) use read::ReadFile;
pub(crate) use search::SearchFiles;
pub(crate) use write::{EditFile, WriteFile};

fn workspace() -> String {
    ".".into()
}

fn one() -> u32 {
    1
}

/// Shows a path relative to the workspace, if it is in there.
fn show(sandbox: &dyn Sandbox, path: &Path) -> String {
    printable(path.strip_prefix(sandbox.workspace()).unwrap_or(path))
}

/// A walk passes over the rest, so that nobody is asked about a file that the agent did not name.
fn is_freely_read(sandbox: &dyn Sandbox, path: &Path) -> bool {
    let action = Action::file(Access::Read, path, sandbox.workspace());
    sandbox.gate().decide(&action).verdict() == Verdict::Allow
}

fn is_binary(content: &[u8]) -> bool {
    content[..content.len().min(8000)].contains(&0)
}
